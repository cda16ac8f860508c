"""Real clients at work on a real service, recording all that they are told."""

import asyncio
import random
import time
from collections import Counter, defaultdict
from contextlib import asynccontextmanager

import rdzv.aio
from tests.proof import linearizability
from tests.support.waiting import join_all_aio

KEYS, USERS_A_KEY = 4, 3


class Load:
    """Any error fails the test: no call may time out, and nobody may be evicted."""

    def __init__(self, endpoint, members):
        self._endpoint, self._members = endpoint, members
        self._stopping = False
        self._tasks = []
        self._arrivals, self._progress = Counter(), Counter()
        self._histories = defaultdict(list)
        self._sums = []

    @asynccontextmanager
    async def running(self):
        groups = await join_all_aio(self._members, endpoint=self._endpoint)
        async with rdzv.aio.Store("keys", endpoint=self._endpoint) as store:
            await store.multi_set({f"key{index}": "0" for index in range(KEYS)})
        work = [*map(self._train, groups), *(self._use(index) for index in range(KEYS * USERS_A_KEY))]
        self._tasks = [asyncio.create_task(each) for each in work]
        try:
            yield self
            self._stopping = True
            await asyncio.gather(*self._tasks)
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
        assert sorted(self._sums) == list(range(1, len(self._sums) + 1)), "an add was lost, or counted twice"
        for history in self._histories.values():
            linearizability.check(history)

    async def everyone_progresses(self):
        before = self._progress.copy()
        while any(self._progress[task] < before[task] + 2 for task in self._tasks):
            for task in filter(asyncio.Task.done, self._tasks):
                task.result()
            await asyncio.sleep(0.005)

    def summary(self):
        return (
            f"{len(self._arrivals)} barriers, {len(self._sums)} adds, {sum(map(len, self._histories.values()))} calls"
        )

    async def _train(self, group):
        async with group:
            step = 0
            while not await group.broadcast(self._stopping):
                step += 1
                self._sums.append(await group.store.add("steps"))
                await asyncio.sleep(random.Random(step * group.size + group.rank).uniform(0, 0.01))
                self._arrivals[step] += 1
                await group.barrier()
                assert self._arrivals[step] == group.size, "a barrier was released early"
                self._progress[asyncio.current_task()] += 1

    async def _use(self, index):
        key, chance = f"key{index % KEYS}", random.Random(index)
        async with rdzv.aio.Store("keys", endpoint=self._endpoint, timeout=60) as store:
            while not self._stopping:
                assert await linearizability.make_random_call(store, key, self._histories[key], chance, time.monotonic)
                self._progress[asyncio.current_task()] += 1
