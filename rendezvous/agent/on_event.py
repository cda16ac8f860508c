"""`--on-event`: runs the user's command for those events of the job that the server gives to this agent."""

from __future__ import annotations

import asyncio
import json
import os
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

from rdzv.protocol.messages import JobEvent
from rdzv.session.masking import masked
from rendezvous.agent.console import Console
from rendezvous.agent.plan.environment import client_variables, with_access
from rendezvous.agent.session import AgentSession
from rendezvous.agent.shell_command import ShellCommand

_ORDER_SECONDS = 2.0  # A command waits this long for the one before it.
_RUNNING_MAX, _KEYS_KEPT = 8, 64


class OnEvent:
    def __init__(
        self,
        command: str,
        seconds: float,
        folder: Path | None,
        session: AgentSession,
        runs_server: Callable[[], bool],
        console: Console,
    ) -> None:
        self._new_command = partial(ShellCommand, command, seconds, "--on-event-timeout", folder)
        self._session, self._runs_server, self._console = session, runs_server, console
        self._had: deque[str] = deque(maxlen=_KEYS_KEPT)
        self._running: list[asyncio.Task[None]] = []
        rank, size = session.options.config.member_spec.rank, session.options.size[1]
        self._is_deputy = size == 1 or rank == size - 1  # until a server says otherwise
        self._has_had_end = False
        session.on_connection(self._subscribe)
        session.on_job_event(self._take, self._set_deputy)

    def tell_without_server(self, event: str, text: str, detail: str = "", host: str = "") -> None:
        """Every agent calls it, and only the deputy acts."""
        number = self._session.generation_number
        if self._is_deputy:
            self._take(JobEvent(event, f"{event} {number} ", number, text, detail, host))

    async def finish(self) -> None:
        """A scheduler would end the commands together with this agent."""
        await asyncio.sleep(0)
        try:
            await asyncio.gather(*self._running, return_exceptions=True)
        finally:
            self._running.clear()

    def _subscribe(self) -> None:
        self._session.subscribe(self._runs_server(), list(self._had))

    def _set_deputy(self, is_deputy: bool) -> None:
        self._is_deputy = is_deputy

    def _take(self, event: JobEvent) -> None:
        if event.key not in self._had and not self._has_had_end:
            self._had.append(event.key)
            self._has_had_end = event.is_end
            self._running = [each for each in self._running if not each.done()]
            if len(self._running) < _RUNNING_MAX or event.is_end:
                self._running.append(self._console.in_background(self._run(event, self._running[-1:]), "--on-event"))
            else:
                self._console.say(f"--on-event is not run for {event.event}, since {_RUNNING_MAX} are running already")
        if not event.is_end:
            self._subscribe()

    async def _run(self, event: JobEvent, before: list[asyncio.Task[None]]) -> None:
        options = self._session.options
        facts = {
            "event": event.event,
            "job": options.job,
            "generation": event.generation,
            "time": round(time.time(), 3),
        }
        texts = {"text": masked(event.text), "detail": masked(event.detail), "host": event.host or None}
        if before:
            await asyncio.wait(before, timeout=_ORDER_SECONDS)
        variables = with_access(os.environ, options) | client_variables(options, ["endpoint"])
        command = self._new_command()
        try:
            problem = await command.run(variables, f"{json.dumps(facts | texts)}\n".encode())
        finally:
            await command.close()
        if problem is not None:
            self._console.say("\n  | ".join(f"--on-event for {event.event} {problem}".splitlines()))
