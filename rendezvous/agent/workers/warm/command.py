"""Whether a worker's command can wait as a standby."""

from __future__ import annotations

import asyncio
import re
from contextlib import suppress
from typing import NamedTuple

from rendezvous.agent.watch.probe import is_python, path_variables

_OPTION = re.compile(r"-([bBdEiIOPqRsSuvx]*)(?:([cmWX])(.*))?", re.DOTALL)
_TRIAL_SECONDS = 30.0


class PythonCommand(NamedTuple):
    interpreter: list[str]  # with its options
    package: str | None  # of the module that -m runs, which counts as the user's own even if it is installed


def parse_python(command: list[str]) -> PythonCommand | None:
    """None for any other program."""
    if not is_python(command):
        return None
    interpreter, arguments = command[:1], iter(command[1:])
    for argument in arguments:
        if not (option := _OPTION.fullmatch(argument)) or argument == "-":
            return None if argument.startswith("-") else PythonCommand(interpreter, None)
        switches, letter, value = option.groups()
        interpreter += [f"-{switches}"] * bool(switches)
        value = value or (next(arguments, "") if letter else "")
        if letter in ("c", "m"):
            return PythonCommand(interpreter, value.partition(".")[0] if letter == "m" else None)
        interpreter += [f"-{letter}", value] * bool(letter)
    return None


async def is_held_by_probe(python: PythonCommand, environment: dict[str, str]) -> bool:
    """A trial with an empty program, since a Python that skips the probe would run the real one too early."""
    with suppress(OSError, asyncio.TimeoutError):
        process = await asyncio.create_subprocess_exec(
            *python.interpreter,
            *("-c", ""),
            env=environment | path_variables(environment.get("PYTHONPATH")) | {"RDZV_STANDBY_SOCKET": ""},
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.DEVNULL,
        )
        try:
            output, _ = await asyncio.wait_for(process.communicate(), _TRIAL_SECONDS)
        finally:
            if process.returncode is None:
                process.kill()
                await process.wait()
        return output.endswith(b"standby %d\n" % process.pid)
    return False
