"""Reports a group's failure to the driver through Dask's events, since every member may be stuck in native code."""

from __future__ import annotations

from queue import SimpleQueue
from typing import Any, cast
from weakref import WeakValueDictionary

import rdzv
from rdzv.protocol.errors import error_from_wire

_TOPIC = "rdzv-gang-failures"  # one for all gangs, since Dask never forgets a topic

_queues: WeakValueDictionary[str, SimpleQueue[rdzv.GroupFailed]] = WeakValueDictionary()


def report_failure(worker: Any, job: str, cause: rdzv.GroupFailed) -> None:
    worker.log_event(_TOPIC, {"job": job, "cause": cause.to_wire()})


def subscribe_to_failures(client: Any, job: str) -> SimpleQueue[rdzv.GroupFailed]:
    """The queue receives what the members of `job` report, for as long as the caller holds it."""
    queue = _queues[job] = SimpleQueue()
    client.subscribe_topic(_TOPIC, _deliver)  # a client has one handler for a topic, so its gangs share this one
    return queue


def _deliver(event: tuple[float, dict[str, Any]]) -> None:
    _, report = event
    if (queue := _queues.get(report["job"])) is not None:
        queue.put(cast(rdzv.GroupFailed, error_from_wire(report["cause"])))
