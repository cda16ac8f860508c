"""What an agent tells the server during one generation: its workers' failures, and when it is time to grow."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

import rdzv
import rdzv.aio
from rdzv.protocol.messages import JobSpec
from rendezvous.agent.diagnosis.failures import Failure


class Watch:
    """`outcome` is set when all of this host's workers have succeeded, or raises why the generation is over."""

    def __init__(self, group: rdzv.aio.Group, terms: JobSpec) -> None:
        self._group = group
        self._terms = terms
        self._successes = 0
        self._any_exited = False
        self._tasks: list[asyncio.Task[None]] = []
        self._growth: asyncio.Task[None] | None = None
        self.outcome: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        group.on_failure(self._fail)
        group.on_waiting(self._consider_growing)
        self._consider_growing(group.waiting)

    def worker_exited(self, failure: Failure | None) -> None:
        if self.outcome.done():
            return
        self._any_exited = True
        if failure is not None:
            self._start(self._report(failure))
            return
        self._successes += 1
        if self._successes == len(self._group.worker_ranks):
            self.outcome.set_result(None)

    def end(self) -> None:
        """Report nothing more."""
        self.outcome.cancel()
        for task in self._tasks:
            task.cancel()

    def _fail(self, error: rdzv.Error) -> None:
        if not self.outcome.done():
            self.outcome.set_exception(error)

    def _consider_growing(self, waiting: int) -> None:
        """The workers carry on through the last call, in which more newcomers may come."""
        if self.outcome.done():
            return
        delay = self._terms.last_call_to_grow(self._group.size, waiting)
        if self._growth is not None and not (delay and waiting):
            self._growth.cancel()
            self._growth = None
        if waiting and self._growth is None:
            self._growth = self._start(self._grow(delay))

    async def _grow(self, delay: float) -> None:
        await asyncio.sleep(delay)
        if self._group.waiting and not self._any_exited:
            await self._report(Failure("resize", f"{self._group.waiting} more can join"))

    async def _report(self, failure: Failure) -> None:
        await asyncio.sleep(failure.hold_seconds)
        with suppress(rdzv.Error):  # whatever ends the session reaches `_fail` too
            await self._group.abort(
                failure.reason, failure.final, kind=failure.kind, detail=failure.detail, timeout=math.inf
            )

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.append(asyncio.create_task(work))
        return self._tasks[-1]
