"""What Dask knows of its workers' health, and the restart of one that is frozen or stuck."""

from __future__ import annotations

import asyncio
import inspect
import uuid
from contextlib import suppress
from enum import Enum
from typing import Any

from distributed.scheduler import Scheduler, heartbeat_interval

_MISSED_HEARTBEATS = 10  # Dask's own floor for calling a worker dead
_RESTART_SECONDS = 10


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
