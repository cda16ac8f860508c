"""Ends a running generation when it is time to admit newcomers."""

from __future__ import annotations

import asyncio
import math
import time

from rdzv.protocol.messages import JobSpec
from rendezvous.agent.session import AgentSession


class GrowthRule:
    """Newcomers wait for the last call, in case more come, unless they fill the job. The workers run on meanwhile."""

    def __init__(self, job_spec: JobSpec, size: int) -> None:
        self._job_spec = job_spec
        self._size = size
        self._waiting_since = math.inf

    def seconds_left(self, waiting: int, now: float) -> float:
        """0 once it is time to grow. Call it whenever the number of newcomers may have changed."""
        self._waiting_since = min(self._waiting_since, now) if waiting else math.inf
        return max(self._waiting_since + self._job_spec.last_call_to_grow(self._size, waiting) - now, 0)


async def grow_when_due(session: AgentSession) -> None:
    group, wakeup = session.group, asyncio.Event()
    rule = GrowthRule(session.options.config.job_spec, group.size)
    group.on_waiting(lambda _: wakeup.set())
    while seconds := rule.seconds_left(group.waiting, time.monotonic()):
        wakeup.clear()
        timer = asyncio.get_running_loop().call_later(seconds, wakeup.set)
        try:
            await wakeup.wait()
        finally:
            timer.cancel()
    await session.plan_stop("resize", f"{group.waiting} more can join")
