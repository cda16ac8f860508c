"""Members whose tasks were cancelled but still run. Their workers cannot take part in the next attempt."""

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
class _Member:
    key: MemberKey
    cancelled_at: float
    gone: Future[Any]


class LingeringMembers:
    """Tracks each such worker from the cancellation until the worker reports that the task is gone."""

    def __init__(self, client: Any) -> None:
        self._client = client
        self._by_worker: dict[str, _Member] = {}

    def wait_for(self, members: Mapping[str, MemberKey], timeout: float) -> set[str]:
        """Returns the workers whose member outlasts `timeout`. They remain tracked."""
        now = time.monotonic()
        self._by_worker |= {worker: _Member(key, now, self._watch(worker, key)) for worker, key in members.items()}
        running = set(members)
        while running and time.monotonic() < now + timeout:
            wait([self._by_worker[worker].gone for worker in running], CHECK_SECONDS)
            running &= self.ages(self._client.nthreads()).keys()
        return running

    def ages(self, live: Collection[str]) -> dict[str, float]:
        """For each of the `live` workers that still has one, the seconds since its member was cancelled."""
        for worker, member in list(self._by_worker.items()):
            answered = member.gone.done()
            if worker not in live or (answered and member.gone.exception() is None):
                self._by_worker.pop(worker).gone.cancel()
            elif answered:  # a call to a frozen worker times out
                member.gone = self._watch(worker, member.key)
        return {worker: time.monotonic() - each.cancelled_at for worker, each in self._by_worker.items()}

    def close(self) -> None:
        self.ages(live=())

    def _watch(self, worker: str, key: MemberKey) -> Future[Any]:
        asking = self._client.run(_wait_until_gone, key, workers=[worker], asynchronous=True)
        return asyncio.run_coroutine_threadsafe(asking, self._client.loop.asyncio_loop)


async def _wait_until_gone(key: MemberKey, dask_worker: Any) -> None:
    while key in dask_worker.state.tasks:
        await asyncio.sleep(CHECK_SECONDS)
