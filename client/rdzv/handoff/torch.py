"""PyTorch's process groups over a group's store."""

from __future__ import annotations

import atexit
import math
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

import rdzv
from rdzv.session.arguments import Duration, Value, seconds

try:
    import torch
    import torch.distributed as dist
except ModuleNotFoundError as missing:
    raise ModuleNotFoundError(
        "rdzv.handoff.torch needs PyTorch: pip install torch, or install rdzv with its [torch] extra", name="torch"
    ) from missing

__all__ = ["TorchStore", "init_process_group"]

_UNUSED_TAG = 2**31 - 1
_FOREVER = timedelta(days=3650)  # PyTorch has no infinite timeout

# C++ does not keep a store's Python half alive, and may call it for as long as any process group lives.
_stores_in_use: list[TorchStore] = []
_hand_offs: WeakKeyDictionary[rdzv.Group, Iterator[int]] = WeakKeyDictionary()
_excepthooks: dict[object, Any] = {}  # PyTorch's hook, and the one it wraps


def init_process_group(
    group: rdzv.Group, backend: str | None = None, *, timeout: Duration | None = None, **options: Any
) -> None:
    """Make `group` PyTorch's default process group, in place of any earlier one. Every member must call it.

    `timeout` bounds this call (default: the group's) and the collectives that follow (default: PyTorch's own).
    `options` go to `torch.distributed.init_process_group`.
    """
    if not isinstance(group, rdzv.Group):
        raise TypeError(f"group must come from the blocking rdzv.join(), not be a {type(group).__qualname__}")
    if group.world_size != group.size:
        raise ValueError(
            f"this group's {group.size} members stand for {group.world_size} workers: "
            "join with slots=1, or start each worker with group.env(slot)"
        )
    limit = None if timeout is None else _as_timedelta(timeout)
    # Without this, gloo fetches its peers' addresses one request at a time.
    os.environ.setdefault("GLOO_ENABLE_STORE_V2_API", "1")

    _interrupter.stand_down()
    _forget_last_process_group()
    store = TorchStore(group.store, f"torch/{next(_hand_offs.setdefault(group, count()))}/")
    store.set_timeout(_as_timedelta(group.timeout) if limit is None else limit)
    excepthook = sys.excepthook
    dist.init_process_group(backend, store=store, rank=group.rank, world_size=group.size, timeout=limit, **options)
    _excepthooks[sys.excepthook] = excepthook
    _interrupter.watch(group)


class _Interrupter:
    """Makes gloo's collectives raise when the group fails.

    gloo tells only the ranks that were exchanging with a dead peer, and nobody of a frozen one. It has no abort,
    but any operation that times out closes all connections of its process group.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._watched: object = None

    def watch(self, group: rdzv.Group) -> None:
        self._watched = hand_off = object()
        group.on_failure(partial(self._interrupt, hand_off))

    def stand_down(self) -> None:
        with self._lock:
            self._watched = None

    def _interrupt(self, hand_off: object, error: rdzv.Error) -> None:
        if not isinstance(error, rdzv.GroupFailed):  # losing the server is no reason to stop training
            return
        with self._lock:
            if self._watched is hand_off:
                for process_group in list(dist.distributed_c10d._world.pg_map):
                    _close_gloo_connections(process_group)


def _close_gloo_connections(process_group: Any) -> None:
    try:
        backend = process_group._get_backend(torch.device("cpu"))
    except RuntimeError:  # it has no CPU backend
        return
    for peer in range(process_group.size()):  # a peer whose connection is closed fails at once, with no timeout
        if peer != process_group.rank():
            with suppress(RuntimeError):
                backend.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))


_interrupter = _Interrupter()
atexit.register(_interrupter.stand_down)  # a thread that is inside PyTorch at exit aborts the process


def _forget_last_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    # Keys hold this count. A start that failed leaves it raised, and a newcomer would look under other keys.
    dist.distributed_c10d._world.group_count = 0
    # Each start wraps the hook in another "[rank0]:" prefix.
    sys.excepthook = _excepthooks.pop(sys.excepthook, sys.excepthook)


def _as_timedelta(timeout: Duration) -> timedelta:
    return timedelta(seconds=min(seconds("timeout", timeout), _FOREVER.total_seconds()))


class TorchStore(dist.Store):  # type: ignore[name-defined,misc]
    """An `rdzv.Store` as a `torch.distributed.Store`, with its keys under `prefix`."""

    def __init__(self, store: rdzv.Store, prefix: str = "") -> None:
        super().__init__()
        self._store = store
        self._prefix = prefix
        _stores_in_use.append(self)

    def set(self, key: str, value: Value) -> None:
        with self._limit() as timeout:
            self._store.set(self._prefix + key, value, timeout=timeout)

    def get(self, key: str) -> bytes:
        with self._limit() as timeout:
            return self._store.get(self._prefix + key, timeout=timeout)

    def add(self, key: str, value: int) -> int:
        with self._limit() as timeout:
            return self._store.add(self._prefix + key, value, timeout=timeout)

    def append(self, key: str, value: Value) -> None:
        with self._limit() as timeout:
            self._store.append(self._prefix + key, value, timeout=timeout)

    def compare_set(self, key: str, expected_value: Value, desired_value: Value) -> bytes:
        """As in PyTorch, an empty `expected_value` also matches an absent key."""
        key = self._prefix + key
        expected = expected_value.encode() if isinstance(expected_value, str) else bytes(expected_value)
        with self._limit() as timeout:
            swapped, current = self._store.compare_set(key, expected or None, desired_value, timeout=timeout)
            while not swapped and not expected and not current:
                swapped, current = self._store.compare_set(key, current, desired_value, timeout=timeout)
        return expected if current is None else current

    def check(self, keys: Sequence[str]) -> bool:
        with self._limit() as timeout:
            return self._store.check(self._prefixed(keys), timeout=timeout)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        with self._limit(timeout) as limit:
            self._store.wait(self._prefixed(keys), timeout=limit)

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        with self._limit() as timeout:
            return self._store.multi_get(self._prefixed(keys), timeout=timeout)

    def multi_set(self, keys: Sequence[str], values: Sequence[Value]) -> None:
        with self._limit() as timeout:
            self._store.multi_set(self._prefixed(keys), values, timeout=timeout)

    def delete_key(self, key: str) -> bool:
        with self._limit() as timeout:
            return self._store.delete(self._prefix + key, timeout=timeout)

    def list_keys(self) -> list[str]:
        with self._limit() as timeout:
            return [key.removeprefix(self._prefix) for key in self._store.keys(self._prefix, timeout=timeout)]

    def num_keys(self) -> int:
        return len(self.list_keys())

    def has_extended_api(self) -> bool:
        return True

    def clone(self) -> TorchStore:
        twin = TorchStore(self._store, self._prefix)
        twin.set_timeout(self.timeout)
        return twin

    # The names under which C++ looks for these two.
    deleteKey = delete_key
    getNumKeys = num_keys

    def _prefixed(self, keys: Sequence[str]) -> list[str]:
        return [self._prefix + key for key in keys]

    @contextmanager
    def _limit(self, timeout: timedelta | None = None) -> Iterator[float]:
        """PyTorch's own code catches only `DistStoreError`, and reads a store's timeout of zero as none."""
        try:
            yield (self.timeout.total_seconds() or math.inf) if timeout is None else timeout.total_seconds()
        except rdzv.Timeout as error:
            raise dist.DistStoreError(str(error)) from error
