"""Counts a host's devices, for `--nproc-per-node cpu` and `gpu`."""

from __future__ import annotations

import os
import subprocess
from itertools import takewhile

_VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_QUERY_SECONDS = 60


def count_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_gpus() -> int:
    """Raises `LookupError`, saying where it looked, if there are none."""
    for variable in _VISIBLE_DEVICES:
        if variable in os.environ:
            entries = (entry.strip() for entry in os.environ[variable].split(","))
            # The drivers read up to the first entry that is no device, such as -1.
            if count := len(list(takewhile(lambda entry: entry.isdigit() or entry[:4] in ("GPU-", "MIG-"), entries))):
                return count
            raise LookupError(f"{variable} is {os.environ[variable]!r}, which names no GPU")
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=_QUERY_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        listing = ""
    if count := sum(line.startswith("GPU ") for line in listing.splitlines()):
        return count
    raise LookupError(f"no GPU was found through nvidia-smi or {_VISIBLE_DEVICES[0]}")
