"""`--check`: a command that must succeed on this host before each join."""

from __future__ import annotations

import asyncio
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import rdzv
from rdzv.aio.timeouts import within
from rdzv.session.masking import masked
from rendezvous.agent.plan.environment import with_access
from rendezvous.agent.session import AgentSession
from rendezvous.agent.watch.failures import describe_exit
from rendezvous.agent.workers.supervisor_client import SupervisorClient, WorkerSpec

_OUTPUT_LENGTH_MAX = 1500
_RETRY_SECONDS_MIN, _RETRY_SECONDS_MAX = 1.0, 10.0


class HostCheck:
    """The command has a supervisor of its own, so nothing that it starts outlives it or the agent."""

    def __init__(self, command: str, seconds: float, folder: Path | None, say: Callable[[str], None]) -> None:
        self._command, self._seconds, self._folder, self._say = command, seconds, folder, say
        self._supervisor = SupervisorClient()
        self._variables: dict[str, str] = {}

    async def wait_until_passed(self, session: AgentSession) -> None:
        """Like a spare, a host that fails has no limit while the job runs. Raises the job's outcome, or `Timeout`."""
        self._variables = with_access(os.environ, session.options)
        if (problem := await self._run()) is None:
            return
        limit, pause, told = session.options.session.timeout, _RETRY_SECONDS_MIN, ""
        give_up_at = time.monotonic() + limit
        while problem is not None:
            headline, *output = problem.splitlines()
            if headline != told:
                self._say("\n  | ".join([f"this host takes no seat, and tries again: {headline}", *output]))
            told = headline
            if await session.report_check(problem):
                give_up_at = time.monotonic() + limit
            elif time.monotonic() >= give_up_at:
                raise rdzv.Timeout(f"timed out after {limit:g} s (--join-timeout), as {headline}")
            await asyncio.sleep(min(pause, max(give_up_at - time.monotonic(), 0)))
            problem, pause = await self._run(), min(2 * pause, _RETRY_SECONDS_MAX)
        await session.report_check(None)  # The job may have closed meanwhile.
        self._say("this host's check has passed")

    async def close(self) -> None:
        await self._supervisor.close()

    async def _run(self) -> str | None:
        """Returns what went wrong in one line, and under it the end of the output."""
        try:
            with TemporaryFile(dir=self._folder) as output, open(os.devnull) as nothing:
                ending = await self._run_with([nothing.fileno(), output.fileno(), output.fileno()])
                output.seek(max(output.seek(0, os.SEEK_END) - 2 * _OUTPUT_LENGTH_MAX, 0))  # No token is cut in two.
                text = masked(output.read().decode(errors="replace"))[-_OUTPUT_LENGTH_MAX:].strip()
        except OSError as error:
            ending, text = f"could not be started: {error}", ""
        return None if ending is None else f"its check {ending}\n{text}".strip()

    async def _run_with(self, streams: list[int]) -> str | None:
        endings: asyncio.Queue[str | None] = asyncio.Queue()

        def on_message(message: list[Any]) -> None:
            match message:
                case ["exited", _, code]:
                    endings.put_nowait(describe_exit(code) if code else None)
                case ["unstartable" | "died", _, reason]:
                    endings.put_nowait(f"could not be run: {reason}")

        # A process that is stuck in a driver outlasts KILL, and the host is unfit for as long as it does.
        try:
            await within(_RETRY_SECONDS_MAX, self._supervisor.wait_stopped())
        except TimeoutError:
            return "has left a process that KILL cannot end"
        shell = WorkerSpec(["/bin/sh", "-c", self._command], {}, None, streams, {})
        await self._supervisor.start(self._variables, [shell], [], on_message, are_workers=False)
        try:
            return await within(self._seconds, endings.get())
        except TimeoutError:
            return f"took over {self._seconds:g} s (--check-timeout)"
        finally:
            self._supervisor.stop(signal.SIGKILL, 0)
