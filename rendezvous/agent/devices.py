"""What is checked on the host once, so that a mistake shows before the gang forms. Each raises `ValueError`."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

_VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES")
_QUERY_SECONDS = 60


def count_cpus() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def count_gpus() -> int:
    for variable in _VISIBLE_DEVICES:
        if variable in os.environ:
            entries = (entry.strip() for entry in os.environ[variable].split(","))
            # The drivers read up to the first entry that is no device, such as -1.
            if count := len(list(takewhile(lambda entry: entry.isdigit() or entry[:4] in ("GPU-", "MIG-"), entries))):
                return count
            raise ValueError(f"{variable} is {os.environ[variable]!r}, which names no GPU: give a number")
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, timeout=_QUERY_SECONDS).stdout
    except (OSError, subprocess.TimeoutExpired):
        listing = ""
    if count := sum(line.startswith("GPU ") for line in listing.splitlines()):
        return count
    raise ValueError(f"no GPU was found through nvidia-smi or {_VISIBLE_DEVICES[0]}: give a number")


def resolve_command(command: tuple[str, ...]) -> tuple[str, ...]:
    """A Python file runs under this interpreter, as with torchrun."""
    program = command[0]
    if program.lower().endswith(".py") and os.path.isfile(program):
        return sys.executable, *command
    if shutil.which(program):
        return command
    if not os.path.isfile(program):
        raise ValueError(f"cannot run {program!r}: there is no such file, and no such program on PATH")
    if os.access(program, os.X_OK):
        raise ValueError(f"cannot run {program!r}: it is not on PATH, so write ./{program}")
    raise ValueError(f"cannot run {program!r}: make it executable, or put its interpreter first")


def make_log_dir(log_dir: Path) -> None:
    try:
        log_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"cannot make --log-dir {log_dir}: {error.strerror}") from None
