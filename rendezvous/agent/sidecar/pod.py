"""A pod's part in a gang, through the comings and goings of its containers."""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial

import rdzv.aio
from rdzv.protocol.messages import JobSpec
from rendezvous.agent.diagnosis.failures import Failure
from rendezvous.agent.lifecycle import Agent, Interrupted
from rendezvous.agent.process.console import Console
from rendezvous.agent.sidecar.volume import Volume, until
from rendezvous.agent.sidecar.workers import Launch, end_command


class Pod:
    def __init__(
        self,
        join: Callable[[], Awaitable[rdzv.aio.Group]],
        volume: Volume,
        console: Console,
        terms: JobSpec,
        stop_timeout: float,
        linger_timeout: float,
        finish_timeout: float,
        joins_at_once: bool,
    ) -> None:
        self._join = join
        self._volume = volume
        self._console = console
        self._terms = terms
        self._stop_timeout = stop_timeout
        self._linger_timeout = linger_timeout
        self._finish_timeout = finish_timeout
        self._joins_at_once = joins_at_once
        self._is_joining = False
        self._agent: Agent | None = None
        self._leaving: asyncio.Task[None] | None = None
        self.group: rdzv.aio.Group | None = None
        self.stopped = asyncio.Event()

    def stop(self, number: signal.Signals) -> None:
        self.stopped.set()
        if self._agent is not None:
            self._agent.interrupt(number)

    def kill_command(self) -> None:
        if self._agent is not None:
            self._agent.kill_workers()

    async def run(self, variables: dict[str, str]) -> None:
        """Ends like `Agent.run`. The command gets `variables` besides those of its generation."""
        launch = partial(self._launch, variables)
        while not self.stopped.is_set():
            self._agent = Agent(
                self._join_when_ready, launch, self._console, self._terms, self._finish_timeout, self._get_ready
            )
            try:
                with suppress(Interrupted):
                    return await self._agent.run()
            finally:
                self._agent = self.group = None
                if self._leaving is not None:
                    self._leaving.cancel()
        raise Interrupted(signal.SIGTERM)

    def _launch(
        self, variables: dict[str, str], group: rdzv.aio.Group, on_exit: Callable[[Failure | None], None]
    ) -> Launch:
        self.group, self._is_joining = group, False
        return Launch(self._volume, variables, self._stop_timeout, self._linger_timeout, self._console, group, on_exit)

    async def _join_when_ready(self) -> rdzv.aio.Group:
        await self._get_ready()
        self._leaving = asyncio.create_task(self._leave_with_wrapper())
        return await self._join()

    async def _get_ready(self) -> None:
        """A pod with no main container must not take a seat: its image may never come, or it may be on its way out."""
        volume, self.group, self._is_joining = self._volume, None, False
        await end_command(volume, self._stop_timeout, self._console)
        volume.withdraw()
        if volume.report() is None and not self._joins_at_once:
            self._console.say(f"this pod joins once its main container has started {volume.wrapper}")
            await until(self._has_wrapper)
        elif volume.wrapper_is_gone() or volume.wrapper_is_leaving():
            self._console.say("the main container has ended: this pod stays out of the job until it is back")
            await until(self._has_wrapper)
        self._is_joining = True

    def _has_wrapper(self) -> bool:
        return self._volume.wrapper_is_alive() and not self._volume.wrapper_is_leaving()

    async def _leave_with_wrapper(self) -> None:
        """The kubelet stops a sidecar only after the main container, so the wrapper is the first to know.

        While there is a launch, it reports a wrapper that is killed.
        """
        volume = self._volume
        await until(lambda: volume.wrapper_is_leaving() or (self._is_joining and volume.wrapper_is_gone()))
        if self._agent is not None and not self.stopped.is_set():
            self._agent.interrupt(signal.SIGTERM)
