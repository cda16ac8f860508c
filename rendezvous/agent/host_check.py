"""`--check`: a command that must succeed on this host before each join."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable
from pathlib import Path

import rdzv
from rendezvous.agent.plan.environment import with_access
from rendezvous.agent.session import AgentSession
from rendezvous.agent.shell_command import ShellCommand

_RETRY_SECONDS_MIN, _RETRY_SECONDS_MAX = 1.0, 10.0


class HostCheck:
    def __init__(self, command: str, seconds: float, folder: Path | None, say: Callable[[str], None]) -> None:
        self._command, self._say = ShellCommand(command, seconds, "--check-timeout", folder), say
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
        await self._command.close()

    async def _run(self) -> str | None:
        problem = await self._command.run(self._variables)
        return problem and f"its check {problem}"
