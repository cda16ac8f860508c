"""Members that have been called off and still run."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Collection, Mapping
from concurrent.futures import Future, wait
from dataclasses import dataclass
from typing import Any

from rdzv.dask.shares import CHECK_SECONDS

MemberKey = tuple[str, int]


@dataclass
class _Straggler:
    key: MemberKey
    called_off_at: float
    ending: Future[Any]


class Stragglers:
    """A worker counts from when its member is called off, until it says that the task is gone."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._by_worker: dict[str, _Straggler] = {}

    def wait_for(self, members: Mapping[str, MemberKey], patience: float) -> set[str]:
        """Returns the workers whose member outlasts `patience`. Those stay under watch."""
        now = time.monotonic()
        self._by_worker |= {worker: _Straggler(key, now, self._ask(worker, key)) for worker, key in members.items()}
        running = set(members)
        while running and time.monotonic() < now + patience:
            wait([self._by_worker[worker].ending for worker in running], CHECK_SECONDS)
            running &= self.ages(self._client.nthreads()).keys()
        return running

    def ages(self, live: Collection[str]) -> dict[str, float]:
        """For each of the `live` workers that still has one, the seconds since its member was called off."""
        for worker, straggler in list(self._by_worker.items()):
            answered = straggler.ending.done()
            if worker not in live or (answered and straggler.ending.exception() is None):
                self._by_worker.pop(worker).ending.cancel()
            elif answered:  # a call to a frozen worker times out
                straggler.ending = self._ask(worker, straggler.key)
        return {worker: time.monotonic() - each.called_off_at for worker, each in self._by_worker.items()}

    def close(self) -> None:
        self.ages(live=())

    def _ask(self, worker: str, key: MemberKey) -> Future[Any]:
        asking = self._client.run(_wait_until_gone, key, workers=[worker], asynchronous=True)
        return asyncio.run_coroutine_threadsafe(asking, self._client.loop.asyncio_loop)


async def _wait_until_gone(key: MemberKey, dask_worker: Any) -> None:
    while key in dask_worker.state.tasks:
        await asyncio.sleep(CHECK_SECONDS)
