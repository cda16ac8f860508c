"""Bounded read-ahead: a sliding window of partitions that are loaded or loading."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from distributed import Future, get_client, get_worker, secede
from distributed.client import FutureCancelledError

import rdzv
from rdzv.dask.partitions import CHECK_SECONDS, Divisible, Partition, Share, as_item, partitions_of
from rdzv.session.arguments import integer


def read_ahead(*collections: Any, window: int = 2) -> ReadAhead:
    """A replayable iterable over the partitions, in order, that keeps at most `window` of them loaded or loading.

    A collection is a Dask array, a dataframe or a list of delayed values. Several are read together, as tuples.
    Iterate it in a task or on the client, or pass it to `run_gang`, where each member gets a share with its own window.
    """
    window = integer("window", window)
    if window < 1:
        raise ValueError(f"window counts the partition in use too, so it must be at least 1, not {window}")
    for collection in collections:
        if isinstance(collection, (list, tuple)) and any(isinstance(piece, Future) for piece in collection):
            raise TypeError("futures are loading already: pass delayed values, or use local_partitions()")
    return ReadAhead(partitions_of(collections), window, collections)


class ReadAhead(Share, Divisible):
    def __init__(self, partitions: list[Partition], window: int, collections: Sequence[Any] = ()) -> None:
        self._partitions = partitions
        self._window = window
        self._collections = collections  # they keep alive the futures that their graphs start from
        self._open_windows: dict[int, deque[list[Any]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadAhead, (self._partitions, self._window)

    def __len__(self) -> int:
        return len(self._partitions)

    def divide(self, workers: Sequence[str]) -> list[ReadAhead]:
        return [ReadAhead(self._partitions[rank :: len(workers)], self._window) for rank in range(len(workers))]

    def detach(self) -> None:
        for window in list(self._open_windows.values()):  # a traceback can keep a pass alive for long
            _release(chain.from_iterable(window))

    def __iter__(self) -> Iterator[Any]:
        worker = self._worker or _worker_of_this_task()
        client = get_client() if worker is None else worker.client
        # Only a preference, so that no load is left waiting for a worker that has died.
        nearby = {} if worker is None else {"workers": [worker.address], "allow_other_workers": True}
        loads = (client.get(each.graph, each.keys, sync=False, **nearby) for each in self._partitions)
        window: deque[list[Any]] = deque()
        self._open_windows[id(window)] = window
        try:
            window.extend(islice(loads, self._window))
            while window:
                yield as_item(self._fetch(client, window[0]))
                _release(window.popleft())
                client.sync(asyncio.sleep, 0)  # a release takes one more turn of the loop, and must not be overtaken
                window.extend(islice(loads, 1))
        finally:
            _release(chain.from_iterable(self._open_windows.pop(id(window))))

    def _fetch(self, client: Any, futures: list[Any]) -> list[Any]:
        try:
            self._wait_for(futures)
            return list(client.gather(futures))
        except FutureCancelledError as error:
            if error.reason not in ("lost dependencies", "unknown"):  # an older Dask gives no reason for these
                raise
            raise rdzv.Error(
                f"partition {error.key!r} needs persisted or scattered data that the cluster no longer holds: "
                "a task does not keep that alive, so keep the result of read_ahead() on the client until the task ends"
            ) from error

    def _wait_for(self, futures: list[Any]) -> None:
        self._check()
        for future in futures:
            while not future.done():
                with suppress(asyncio.TimeoutError):
                    future.exception(CHECK_SECONDS)
                self._check()


def _worker_of_this_task() -> Any:
    """None outside a task. A task gives up its thread, which may be the only one that the loads could run on."""
    try:
        worker = get_worker()
    except ValueError:
        return None
    with suppress(KeyError):  # it has already seceded
        secede()
    return worker


def _release(futures: Iterable[Any]) -> None:
    for future in futures:
        future.release()
