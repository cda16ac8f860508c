"""This host's CPUs and accelerators, found without importing PyTorch here. A mistake raises `ValueError`."""

from __future__ import annotations

import os
import re
import subprocess
import sys
from itertools import takewhile

_CUDA, _HIP, _ROCR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"
# Where one of these exists, there may be an accelerator that only PyTorch can count: AMD's, Intel's or Huawei's.
_OTHER_ACCELERATORS = ("/dev/kfd", "/dev/dri/renderD128", "/dev/accel", "/dev/davinci_manager")
_ASK_TORCH = "import sys, torch; print(getattr(torch, sys.argv[1]).device_count())"
_ASK_ADDRESSES = """
import torch
for gpu in map(torch.cuda.get_device_properties, range(torch.cuda.device_count())):
    print(f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0")
"""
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
    if variable := _visible_variable(bool(_nvidia_gpus())):
        raise ValueError(f"{variable} is {os.environ[variable]!r}, which names no GPU: give a number")
    raise ValueError(f"no GPU was found through nvidia-smi or {_CUDA}: give a number")


def visible_gpus(variable: str = _CUDA) -> list[str] | None:
    """None if all are visible. The drivers read up to the first entry that is no device, such as -1."""
    if variable not in os.environ:
        return None
    entries = (entry.strip() for entry in os.environ[variable].split(","))
    return list(takewhile(lambda entry: entry.isdigit() or entry[:4] in ("GPU-", "MIG-"), entries))


def one_gpu_for_each_slot(slots: int, flag: str) -> list[dict[str, str]]:
    """The variables that show each worker its own. On ROCm, HIP's outranks CUDA's, so both are narrowed."""
    variable = _HIP if os.environ.get(_HIP) else _CUDA
    gpus = visible_gpus(variable)
    if gpus is not None and len(gpus) < slots:
        raise ValueError(f"{flag} needs a GPU for each of {slots} workers, and {variable} has {len(gpus)}")
    return [dict.fromkeys((_CUDA, variable), gpu) for gpu in (gpus or map(str, range(slots)))][:slots]


def pci_addresses() -> list[str]:
    """Of the visible GPUs, in the workers' order, as PyTorch sees them. Empty if it cannot tell."""
    return re.findall(r"(?m)^\w{4,}:\w\w:\w\w\.0$", output_of(_python(), "-c", _ASK_ADDRESSES))


def output_of(*command: str, timeout: float = _QUERY_SECONDS) -> str:
    """Empty if the program is missing or hangs."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=timeout).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def _python() -> str:
    return os.environ.get("PYTHON_EXEC") or sys.executable


def _nvidia_gpus() -> int:
    return sum(line.startswith("GPU ") for line in output_of("nvidia-smi", "-L").splitlines())


def _visible_variable(is_nvidia: bool) -> str | None:
    """Slurm sets all three, whatever the GPUs are."""
    return next(
        (variable for variable in ([_CUDA] if is_nvidia else [_HIP, _ROCR, _CUDA]) if variable in os.environ), None
    )


def _count_gpus(torch_module: str) -> int:
    present = _nvidia_gpus()
    if not present and any(map(os.path.exists, _OTHER_ACCELERATORS)) and (count := _ask_torch(torch_module)):
        return count
    if (variable := _visible_variable(bool(present))) is None:
        return present
    named = visible_gpus(variable) or []
    real = list(takewhile(lambda each: not (present and each.isdigit() and int(each) >= present), named))
    return len(real) if len(set(real)) == len(real) else 0  # A driver that is given one twice shows none.


def _ask_torch(module: str) -> int:
    *_, last = "", *output_of(_python(), "-c", _ASK_TORCH, module).split()
    return int(last) if last.isdecimal() else 0
