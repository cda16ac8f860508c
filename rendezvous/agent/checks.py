"""What `rdzv run` checks once, so that a typo is caught before the gang forms. Each check raises `ValueError`."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path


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
