"""What each of a host's workers is started with. A mistake raises `ValueError`, before the gang forms."""

from __future__ import annotations

import os
import shutil
import sys
from string import Template
from typing import NamedTuple

from rdzv.session.arguments import given_or_environment
from rendezvous.agent.plan import numa
from rendezvous.agent.plan.devices import one_gpu_for_each_slot
from rendezvous.agent.plan.flags import RunFlags


class Slot(NamedTuple):
    command: list[str]
    variables: dict[str, str]
    cpus: list[int] | None


def plan_slots(flags: RunFlags) -> tuple[Slot, ...]:
    command, count = _resolve_command(flags), flags.slots
    cpus = numa.cpus_by_slot(flags.numa_binding, count) if flags.numa_binding else None
    gpus = one_gpu_for_each_slot(count, flags.sources["virtual_local_rank"]) if flags.virtual_local_rank else None
    return tuple(
        Slot(
            [command[0], *(Template(each).safe_substitute(local_rank=slot) for each in command[1:])],
            {"LOCAL_RANK": "0", **gpus[slot]} if gpus else {},
            cpus[slot] if cpus else None,
        )
        for slot in range(count)
    )


def _resolve_command(flags: RunFlags) -> tuple[str, ...]:
    command, sources = flags.command, flags.sources
    if flags.module and (flags.no_python or flags.run_path):
        other = sources["no_python" if flags.no_python else "run_path"]
        raise ValueError(f"{sources['module']} and {other} are two ways to run the command: drop one")
    if flags.run_path and not os.path.exists(command[0]):
        raise ValueError(f"cannot run {command[0]!r}: there is no such file")
    if flags.run_path:
        return sys.executable, *command
    if not flags.module and (flags.no_python or not _is_script(command[0])):
        _check_program(command[0])
        return command
    python = given_or_environment(None, "PYTHON_EXEC") or sys.executable
    if python != sys.executable and not shutil.which(python):
        raise ValueError(f"the variable PYTHON_EXEC is {python!r}, and there is no such program")
    return python, "-u", *["-m"] * flags.module, *command


def _is_script(program: str) -> bool:
    """torchrun gives any file to Python. One that is plainly another kind of program is run as that."""
    if program.lower().endswith(".py") and os.path.isfile(program):
        return True
    if not os.path.exists(program):
        return False
    if os.path.isdir(program):
        return os.path.exists(os.path.join(program, "__main__.py"))
    try:
        with open(program, "rb") as file:
            first_line = file.readline(256)
    except OSError:
        return False
    return not first_line.startswith((b"#!", b"\x7fELF")) or (first_line.startswith(b"#!") and b"python" in first_line)


def _check_program(program: str) -> None:
    if shutil.which(program):
        return
    if not os.path.isfile(program):
        raise ValueError(f"cannot run {program!r}: there is no such file, and no such program on PATH")
    if os.access(program, os.X_OK):
        raise ValueError(f"cannot run {program!r}: it is not on PATH, so write ./{program}")
    raise ValueError(f"cannot run {program!r}: make it executable, or put its interpreter first")
