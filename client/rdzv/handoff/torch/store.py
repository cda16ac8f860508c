"""An rdzv store in the shape of PyTorch's."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch.distributed as dist

import rdzv
from rdzv.session.arguments import Duration, Value, seconds
from rdzv.session.calls import T

_FOREVER = timedelta(days=3650)  # PyTorch has no infinite timeout

# C++ does not keep a store's Python half alive, and may call it for as long as any process group lives.
_stores_in_use: list[TorchStore] = []


def prefer_batched_reads() -> None:
    """Without this, gloo fetches its peers' addresses one request at a time."""
    os.environ.setdefault("GLOO_ENABLE_STORE_V2_API", "1")


def as_timedelta(timeout: Duration) -> timedelta:
    return timedelta(seconds=min(seconds("timeout", timeout), _FOREVER.total_seconds()))


class TorchStore(dist.Store):  # type: ignore[name-defined,misc]
    """An `rdzv.Store` as a `torch.distributed.Store`, with its keys under `prefix`."""

    def __init__(self, store: rdzv.Store, prefix: str = "") -> None:
        super().__init__()
        self._store = store
        self._prefix = prefix
        _stores_in_use.append(self)

    def set(self, key: str, value: Value) -> None:
        self._call(self._store.set, self._prefix + key, value)

    def get(self, key: str) -> bytes:
        return self._call(self._store.get, self._prefix + key)

    def add(self, key: str, value: int) -> int:
        return self._call(self._store.add, self._prefix + key, value)

    def append(self, key: str, value: Value) -> None:
        self._call(self._store.append, self._prefix + key, value)

    def compare_set(self, key: str, expected_value: Value, desired_value: Value) -> bytes:
        """As in PyTorch, an empty `expected_value` also matches an absent key."""
        key = self._prefix + key
        expected = expected_value.encode() if isinstance(expected_value, str) else bytes(expected_value)
        swapped, current = self._call(self._store.compare_set, key, expected or None, desired_value)
        while not swapped and not expected and not current:
            swapped, current = self._call(self._store.compare_set, key, current, desired_value)
        return expected if current is None else current

    def check(self, keys: Sequence[str]) -> bool:
        return self._call(self._store.check, self._prefixed(keys))

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        self._call(self._store.wait, self._prefixed(keys), timeout=timeout)

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        return self._call(self._store.multi_get, self._prefixed(keys))

    def multi_set(self, keys: Sequence[str], values: Sequence[Value]) -> None:
        self._call(self._store.multi_set, self._prefixed(keys), values)

    def delete_key(self, key: str) -> bool:
        return self._call(self._store.delete, self._prefix + key)

    def list_keys(self) -> list[str]:
        return [key.removeprefix(self._prefix) for key in self._call(self._store.keys, self._prefix)]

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

    def _call(self, method: Callable[..., T], *arguments: object, timeout: timedelta | None = None) -> T:
        """PyTorch's own code catches only `DistStoreError`, and reads a store's timeout of zero as none."""
        limit = (self.timeout.total_seconds() or math.inf) if timeout is None else timeout.total_seconds()
        try:
            return method(*arguments, timeout=limit)
        except rdzv.Timeout as error:
            raise dist.DistStoreError(str(error)) from error
