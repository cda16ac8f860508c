"""This host's CPUs and accelerators, found without importing PyTorch here. A mistake raises `ValueError`."""

from __future__ import annotations

import os
import subprocess
import sys
from itertools import takewhile

_VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
# Where one of these exists, there may be an accelerator that only PyTorch can count: AMD's, Intel's or Huawei's.
_OTHER_ACCELERATORS = ("/dev/kfd", "/dev/dri/renderD128", "/dev/accel", "/dev/davinci_manager")
_ASK_TORCH = "import sys, torch; print(getattr(torch, sys.argv[1]).device_count())"
_QUERY_SECONDS = 120


def count_workers(word: str) -> int:
    """For `cpu`, `gpu`, `auto`, or the name of one of PyTorch's devices, such as `xpu`."""
    if word == "cpu":
        return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if word == "auto":
        return _count_gpus("accelerator") or count_workers("cpu")
    if word != "gpu":
        if count := word.isidentifier() and _ask_torch(word):
            return count
        raise ValueError(f"{word!r} is not a number above 0, 'gpu', 'cpu', 'auto' or a device that PyTorch has here")
    if count := _count_gpus("cuda"):
        return count
    if variable := _visible_variable():
        raise ValueError(f"{variable} is {os.environ[variable]!r}, which names no GPU: give a number")
    raise ValueError(f"no GPU was found through nvidia-smi or {_VISIBLE_DEVICES[0]}: give a number")


def visible_gpus(variable: str = _VISIBLE_DEVICES[0]) -> list[str] | None:
    """None if all are visible. The drivers read up to the first entry that is no device, such as -1."""
    if variable not in os.environ:
        return None
    entries = (entry.strip() for entry in os.environ[variable].split(","))
    return list(takewhile(lambda entry: entry.isdigit() or entry[:4] in ("GPU-", "MIG-"), entries))


def gpu_for_each_slot(slots: int, flag: str) -> list[str]:
    gpus = visible_gpus()
    if gpus is not None and len(gpus) < slots:
        raise ValueError(f"{flag} needs a GPU for each of {slots} workers, and {_VISIBLE_DEVICES[0]} has {len(gpus)}")
    return list(map(str, range(slots))) if gpus is None else gpus[:slots]


def output_of(*command: str, timeout: float = _QUERY_SECONDS) -> str:
    """Empty if the program is missing or hangs."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _visible_variable() -> str | None:
    return next((variable for variable in _VISIBLE_DEVICES if variable in os.environ), None)


def _count_gpus(torch_module: str) -> int:
    if variable := _visible_variable():
        return len(visible_gpus(variable) or ())
    count = sum(line.startswith("GPU ") for line in output_of("nvidia-smi", "-L").splitlines())
    return count or (_ask_torch(torch_module) if any(map(os.path.exists, _OTHER_ACCELERATORS)) else 0)


def _ask_torch(module: str) -> int:
    *_, last = "", *output_of(os.environ.get("PYTHON_EXEC") or sys.executable, "-c", _ASK_TORCH, module).split()
    return int(last) if last.isdecimal() else 0
