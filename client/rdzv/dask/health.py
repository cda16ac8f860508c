"""Which workers can take part: their health, members that still run on them, and the restart of one that is stuck."""

from __future__ import annotations

import asyncio
import inspect
import time
import uuid
from collections.abc import Collection, Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any

from distributed.scheduler import Scheduler, heartbeat_interval

from rdzv.dask.partitions import CHECK_SECONDS

_MISSED_HEARTBEATS = 10  # Dask's own floor for calling a worker dead
_RESTART_SECONDS = 10
MemberKey = tuple[str, int]


class Health(Enum):
    RUNNING = "running"
    PAUSED = "paused"
    LEAVING = "retiring"
    SILENT = "silent"


_BY_STATUS = {"running": Health.RUNNING, "paused": Health.PAUSED, "init": Health.PAUSED}


def health_by_worker(client: Any, ttl: float) -> dict[str, Health]:
    # An older Dask always lists all workers, and refuses this argument.
    all_workers = {"n_workers": -1} if "n_workers" in inspect.signature(Scheduler.identity).parameters else {}
    workers = client.sync(client.scheduler.identity, **all_workers)["workers"]
    # Against the latest heartbeat, so that neither the driver's clock nor a stalled scheduler makes a worker silent.
    latest = max((worker["last_seen"] for worker in workers.values()), default=0)
    silent_before = latest - max(ttl, _MISSED_HEARTBEATS * heartbeat_interval(len(workers)))
    return {
        address: Health.SILENT if info["last_seen"] < silent_before else _BY_STATUS.get(info["status"], Health.LEAVING)
        for address, info in workers.items()
    }


def restart_if_replaceable(client: Any, worker: str) -> bool:
    """Restart it now, not minutes later at Dask's `worker-ttl`. Returns whether the worker is gone."""
    client.run_on_scheduler(_restart_if_replaceable, worker)
    return worker not in client.nthreads()


async def _restart_if_replaceable(address: str, dask_scheduler: Any) -> None:
    worker = dask_scheduler.workers.get(address)
    if worker is None or not worker.nanny or worker.actors:
        return
    if any(len(task.who_has) == 1 and not _can_be_computed_again(task, worker) for task in worker.has_what):
        return
    with suppress(OSError, asyncio.TimeoutError):  # its nanny may be out of reach too
        await dask_scheduler.restart_workers(
            [address], timeout=_RESTART_SECONDS, on_error="return", stimulus_id=f"rdzv-{uuid.uuid4().hex}"
        )


def _can_be_computed_again(task: Any, without: Any) -> bool:
    """False if the task's data, or an input that no other worker holds, was scattered and so has no recipe."""
    needed, seen = [task], {task}
    while needed:
        task = needed.pop()
        if any(holder is not without for holder in task.who_has or ()):
            continue
        if task.run_spec is None or task.has_lost_dependencies:
            return False
        needed.extend(task.dependencies - seen)
        seen |= task.dependencies
    return True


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
