"""A user's shell command, as for `--check` and `--on-event`."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

from rdzv.aio.timeouts import within
from rdzv.session.masking import masked
from rendezvous.agent.watch.failures import describe_exit
from rendezvous.agent.workers.supervisor_client import SupervisorClient, WorkerSpec

_OUTPUT_LENGTH_MAX = 1500
_KILL_SECONDS = 10.0


class ShellCommand:
    """It has a supervisor of its own, so nothing that it starts outlives it or the agent. `flag` sets `seconds`."""

    def __init__(self, command: str, seconds: float, flag: str, folder: Path | None) -> None:
        self._command, self._seconds, self._flag, self._folder = command, seconds, flag, folder
        self._supervisor = SupervisorClient()

    async def run(self, variables: Mapping[str, str], stdin: bytes = b"") -> str | None:
        """Returns what went wrong, to continue a sentence, and under it the end of the output."""
        try:
            with TemporaryFile(dir=self._folder) as output, TemporaryFile(dir=self._folder) as given:
                os.pwrite(given.fileno(), stdin, 0)
                ending = await self._run_with(dict(variables), [given.fileno(), output.fileno(), output.fileno()])
                output.seek(max(output.seek(0, os.SEEK_END) - 2 * _OUTPUT_LENGTH_MAX, 0))  # No token is cut in two.
                text = masked(output.read().decode(errors="replace"))[-_OUTPUT_LENGTH_MAX:].strip()
        except OSError as error:
            ending, text = f"could not be started: {error}", ""
        return None if ending is None else f"{ending}\n{text}".strip()

    async def close(self) -> None:
        await self._supervisor.close()

    async def _run_with(self, variables: dict[str, str], streams: list[int]) -> str | None:
        endings: asyncio.Queue[str | None] = asyncio.Queue()

        def on_message(message: list[Any]) -> None:
            match message:
                case ["exited", _, code]:
                    endings.put_nowait(describe_exit(code) if code else None)
                case ["unstartable" | "died", _, reason]:
                    endings.put_nowait(f"could not be run: {reason}")

        try:  # A process that is stuck in a driver outlasts KILL.
            await within(_KILL_SECONDS, self._supervisor.wait_stopped())
        except TimeoutError:
            return "has left a process that KILL cannot end"
        shell = WorkerSpec(["/bin/sh", "-c", self._command], {}, None, streams, {})
        await self._supervisor.start(variables, [shell], on_message, are_workers=False)
        try:
            return await within(self._seconds, endings.get())
        except TimeoutError:
            return f"took over {self._seconds:g} s ({self._flag})"
        finally:
            self._supervisor.stop(signal.SIGKILL, 0)
