"""Choosing the workers of an attempt."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import rdzv
from rdzv.dask.local import HeldPartitions
from rdzv.dask.shares import CHECK_SECONDS
from rdzv.session.arguments import integer


class Size(NamedTuple):
    least: int
    most: int | None

    @classmethod
    def parse(cls, size: int | tuple[int, int] | None) -> Size:
        if size is None:
            return cls(1, None)
        bounds = size if isinstance(size, (tuple, list)) else (size, size)
        if len(bounds) != 2:
            raise ValueError(f"size must be a number of workers, (min, max) or None for all, not {size!r}")
        least, most = (integer("size", bound) for bound in bounds)
        if not 1 <= least <= most:
            raise ValueError(f"size must be at least 1, or (min, max) with 1 <= min <= max, not {size!r}")
        return cls(least, most)


def choose_workers(
    client: Any, size: Size, held: Sequence[HeldPartitions], stuck: Collection[str], timeout: float
) -> list[str]:
    """By rank. Those that hold the most partitions are preferred, and then those with the fewest tasks."""
    _wait_for_workers(client, size.least, stuck, timeout)  # with none, the wait for the data would never end
    holdings: Counter[str] = Counter()
    for partitions in held:
        partitions.wait()
        holdings += partitions.count_by_worker()
    live = _wait_for_workers(client, size.least, stuck, timeout)
    tasks = client.processing()
    live.sort(key=lambda worker: (-holdings[worker], len(tasks.get(worker, ()))))
    return sorted(live[: size.most])  # so that the ranks of a host are contiguous


def _wait_for_workers(client: Any, count: int, stuck: Collection[str], timeout: float) -> list[str]:
    give_up_at = time.monotonic() + timeout
    while len(live := [worker for worker in client.nthreads() if worker not in stuck]) < count:
        if time.monotonic() >= give_up_at:
            aside = f", not counting {', '.join(sorted(stuck))}, where a member would not stop" if stuck else ""
            raise rdzv.Timeout(
                f"timed out after {timeout:g} s waiting for Dask workers: "
                f"the gang needs {count}, and the cluster has {len(live)}{aside}"
            )
        time.sleep(CHECK_SECONDS)
    return live
