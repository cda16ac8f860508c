"""Many simulated hosts in one process, each a real client with a connection and a session of its own."""

from __future__ import annotations

import asyncio
import os
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import rdzv.aio
from loadtest.progress import Progress
from loadtest.report import Phase

_HOSTS_PER_RACK = 32
_HOSTS_STARTED_PER_TURN = 128  # so that the server works while the driver does


class CheckFailed(Exception):
    """The server gave a wrong answer."""


@dataclass(frozen=True)
class Plan:
    hosts: int
    slots: int = 8
    barriers: int = 1
    timeout: float = 120
    quiet: bool = False


class Hosts:
    def __init__(self, plan: Plan, endpoint: str) -> None:
        self._plan = plan
        self._endpoint = endpoint
        self._job = f"loadtest-{os.urandom(4).hex()}"
        self._order = random.Random(0).sample(range(plan.hosts), plan.hosts)
        self.groups: dict[int, rdzv.aio.Group] = {}

    async def run(self) -> list[Phase]:
        phases = [await self._phase("join", self._join)]
        for number in range(1, self._plan.barriers + 1):
            name = "barrier" if self._plan.barriers == 1 else f"barrier {number}"
            phases.append(await self._barrier(name, rdzv.aio.Group.barrier))
        phases.append(await self._barrier("exit barrier", rdzv.aio.Group.close))
        return phases

    async def _join(self, index: int) -> None:
        plan = self._plan
        group = self.groups[index] = await rdzv.aio.join(
            self._job,
            size=plan.hosts,
            endpoint=self._endpoint,
            host=f"node{index}",
            topology=(f"rack{index // _HOSTS_PER_RACK}",),
            slots=plan.slots,
            timeout=plan.timeout,
            exit_timeout=plan.timeout,
        )
        workers = range(index * plan.slots, (index + 1) * plan.slots)
        expected = {
            "rank": index,
            "size": plan.hosts,
            "node_rank": index,
            "local_rank": 0,
            "worker_ranks": workers,
            "role_worker_ranks": workers,
            "world_size": plan.hosts * plan.slots,
        }
        for name, value in expected.items():
            if getattr(group, name) != value:
                raise CheckFailed(f"node{index} got {name} {getattr(group, name)}, not {value}")

    async def _barrier(self, name: str, enter: Callable[[rdzv.aio.Group], Awaitable[None]]) -> Phase:
        arrived = 0

        async def pass_barrier(index: int) -> None:
            nonlocal arrived
            if index == self._order[-1]:
                # The last host first makes round trips, which give a faulty server time to release the others.
                for _ in range(2):
                    await self.groups[index].store.check([])
            arrived += 1
            await enter(self.groups[index])
            if arrived < self._plan.hosts:
                raise CheckFailed(f"node{index} left the {name} when {arrived} of {self._plan.hosts} had arrived")

        return await self._phase(name, pass_barrier)

    async def _phase(self, name: str, work: Callable[[int], Awaitable[None]]) -> Phase:
        progress = Progress(name, self._plan.hosts, self._plan.quiet)
        latencies: list[float] = []

        async def timed(index: int) -> None:
            began = time.perf_counter()
            await work(index)
            latencies.append(time.perf_counter() - began)
            progress.advance()

        began = time.perf_counter()
        tasks = []
        for started, index in enumerate(self._order, 1):
            tasks.append(asyncio.create_task(timed(index)))
            if started % _HOSTS_STARTED_PER_TURN == 0:
                await asyncio.sleep(0)
        await asyncio.gather(*tasks)
        return Phase.of(name, time.perf_counter() - began, latencies)
