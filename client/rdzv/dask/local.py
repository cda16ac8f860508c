"""Local partitions: data that the cluster holds, read by each member from its own worker where possible."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, wait
from contextlib import suppress
from typing import Any, NoReturn

from distributed.utils_comm import gather_from_workers

import rdzv
from rdzv.dask.partitions import CHECK_SECONDS, Divisible, Key, Share, as_item, assign_partitions, partitions_of


def local_partitions(*collections: Any) -> LocalPartitions:
    """An argument for `run_gang`: each member gets a replayable iterable over its share, local partitions first.

    A collection is a Dask array, a dataframe or a list of futures. Several are read together, as tuples.
    """
    return LocalPartitions(collections)


class LocalPartitions:
    def __init__(self, collections: Sequence[Any]) -> None:
        self._collections = collections  # they keep their futures alive
        self._partitions = partitions_of(collections)

    def __iter__(self) -> NoReturn:
        raise TypeError("local_partitions() must be an argument of run_gang() itself, which gives each member a share")

    def hold(self, client: Any) -> HeldPartitions:
        graph = {key: task for partition in self._partitions for key, task in partition.graph.items()}
        keys = [partition.keys for partition in self._partitions]
        return HeldPartitions(client, client.get(graph, keys, sync=False) if keys else [])


class HeldPartitions(Divisible):
    """The driver holds the futures, and members get only keys. Dask would load futures in arguments all at once."""

    def __init__(self, client: Any, rows: list[list[Any]]) -> None:
        self._client = client
        self._keys = [[future.key for future in row] for row in rows]
        self._futures = [future for row in rows for future in row]

    def release(self) -> None:
        for future in self._futures:
            future.release()

    def wait(self, timeout: float) -> bool:
        """Whether all are computed, or computed again, within `timeout`."""
        give_up_at = time.monotonic() + timeout
        with suppress(asyncio.TimeoutError, CancelledError):
            for future in self._futures:
                if not future.done():
                    future.exception(max(give_up_at - time.monotonic(), CHECK_SECONDS))
        self.check()
        return all(future.done() for future in self._futures)

    def check(self) -> None:
        for future in self._futures:
            if future.status == "error":
                future.result()
            elif future.cancelled():
                raise rdzv.Error(
                    f"partition {future.key!r} is gone, and Dask cannot compute it again: "
                    "it was cancelled, or was scattered to a worker that is lost"
                )

    def count_by_worker(self) -> Counter[str]:
        return Counter(worker for workers in self._holders().values() for worker in workers)

    def sole_holders(self, workers: set[str]) -> set[str]:
        """Those of `workers` with a partition that nobody else holds."""
        if not workers:
            return set()
        return {worker for holders in self._holders().values() if workers.issuperset(holders) for worker in holders}

    def divide(self, workers: Sequence[str]) -> list[LocalShare]:
        holders = self._holders()
        shares = assign_partitions([holders[keys[0]] for keys in self._keys], workers)
        return [LocalShare([self._keys[index] for index in share]) for share in shares]

    def _holders(self) -> dict[Key, list[str]]:
        return dict(self._client.who_has(self._futures)) if self._futures else {}


class LocalShare(Share):
    def __init__(self, partitions: list[list[Key]]) -> None:
        self._partitions = partitions

    def __len__(self) -> int:
        return len(self._partitions)

    def __iter__(self) -> Iterator[Any]:
        for keys in self._partitions:
            yield as_item([self._load(key) for key in keys])

    def _load(self, key: Key) -> Any:
        while True:
            self._check()
            reading = asyncio.run_coroutine_threadsafe(_read(self._worker, key), self._worker.loop.asyncio_loop)
            try:
                while not wait([reading], CHECK_SECONDS).done:
                    self._check()
            finally:
                reading.cancel()
            if found := reading.result():
                return found.pop()
            time.sleep(CHECK_SECONDS)  # its holder is lost, and Dask computes it again


async def _read(worker: Any, key: Key) -> list[Any]:
    """The value in a list, or nothing. It runs on the worker's loop, so that it cannot race with spilling."""
    if key in worker.data:
        return [worker.data[key]]
    holders = await worker.scheduler.who_has(keys=[key])
    fetched, _, unreadable, _ = await gather_from_workers(holders, rpc=worker.rpc)
    if unreadable:
        raise rdzv.Error(
            f"partition {key!r} cannot be fetched from {holders[key]}: the log of {worker.address} says why"
        )
    return [fetched.pop(key)] if fetched else []
