"""A Dask worker with a memory limit, and what it held, spilled and used."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import dask
from distributed import Client, LocalCluster, WorkerPlugin

# Spilling keeps Dask's defaults. A worker is never paused or killed, so that the costly way can finish and be measured.
_CONFIG = {"distributed.worker.memory.pause": False, "distributed.worker.memory.terminate": False}


class Reading(NamedTuple):
    result: Any
    seconds: float
    most_held: int
    spilled_bytes: float
    peak_bytes: int


def measure(work: Callable[[Client], Any], memory_limit: int, partition_prefix: str) -> Reading:
    """Measure on a new worker with two threads, so that one can load while the other computes."""
    with (
        dask.config.set(_CONFIG),
        LocalCluster(
            n_workers=1,
            threads_per_worker=2,
            memory_limit=memory_limit,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            worker_dashboard_address="127.0.0.1:0",
            silence_logs=logging.ERROR,
        ) as cluster,
        Client(cluster) as client,
    ):
        client.register_plugin(_PartitionCounter(partition_prefix))
        began = time.perf_counter()
        result = work(client)
        seconds = time.perf_counter() - began
        (gauges,) = client.run(_read_gauges).values()
        return Reading(result, seconds, *gauges)


class _PartitionCounter(WorkerPlugin):  # type: ignore[misc]
    """The most partitions that were loading, in memory or on disk at one time."""

    name = "partition-counter"

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._held: set[Any] = set()
        self.most_held = 0

    def transition(self, key: Any, start: str, finish: str, **details: Any) -> None:
        if finish in ("executing", "memory") and str(key).startswith(self._prefix):
            self._held.add(key)
        else:
            self._held.discard(key)
        self.most_held = max(self.most_held, len(self._held))


def _read_gauges(dask_worker: Any) -> tuple[int, float, int]:
    peak = re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert peak is not None
    return (
        dask_worker.plugins[_PartitionCounter.name].most_held,
        dask_worker.data.cumulative_metrics.get(("disk-write", "bytes"), 0),
        int(peak[1]) * 1024,
    )
