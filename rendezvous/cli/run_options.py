"""The values of `rdzv run`'s options, as people type them."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence

import click

from rendezvous.agent.devices import count_cpus, count_gpus


def node_range(text: str) -> tuple[int, int]:
    bounds = [bound.strip() for bound in text.split(":")]
    if len(bounds) > 2 or not all(bound.isdecimal() for bound in bounds):
        raise ValueError(f"{text!r} is not a number of hosts, or MIN:MAX")
    least, most = int(bounds[0]), int(bounds[-1])
    if not 1 <= least <= most:
        raise ValueError(f"{text!r} must have 1 <= MIN <= MAX")
    return least, most


def worker_count(text: str) -> int:
    word = text.strip().lower()
    if word == "cpu":
        return count_cpus()
    if word == "gpu":
        try:
            return count_gpus()
        except LookupError as none:
            raise ValueError(f"{none}: give a number") from None
    if not word.isdecimal() or int(word) < 1:
        raise ValueError(f"{text!r} is not a number above 0, 'gpu' or 'cpu'")
    return int(word)


def runnable(command: Sequence[str]) -> list[str]:
    """A Python file runs under this interpreter, as with torchrun. A typo is caught before the gang forms."""
    program = command[0]
    if program.lower().endswith(".py") and os.path.isfile(program):
        return [sys.executable, *command]
    if shutil.which(program):
        return list(command)
    if not os.path.isfile(program):
        raise click.UsageError(f"cannot run {program!r}: there is no such file, and no such program on PATH")
    if os.access(program, os.X_OK):
        raise click.UsageError(f"cannot run {program!r}: it is not on PATH, so write ./{program}")
    raise click.UsageError(f"cannot run {program!r}: make it executable, or put its interpreter first")
