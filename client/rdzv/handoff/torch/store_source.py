"""Where a hand-off's store comes from: a part of the generation's store that no earlier process group has used."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import suppress
from datetime import timedelta
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from torch._C._distributed_c10d import PrefixStore, TCPStore

import rdzv
from rdzv.handoff.helper_process import start_helper
from rdzv.handoff.torch.store import TorchStore
from rdzv.host import FAREWELL_SECONDS

_hand_offs: WeakKeyDictionary[rdzv.Group, Iterator[int]] = WeakKeyDictionary()


def open_source(group: rdzv.Group, timeout: timedelta, *, warn: bool) -> RelaySource | PythonSource:
    prefix = f"torch/{next(_hand_offs.setdefault(group, count()))}/"
    if "relay_session" in group._session.features:
        return RelaySource(group, prefix, timeout)
    if warn:
        message = "the server lacks the feature relay_session, so NCCL gets a store that needs the GIL: upgrade it"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return PythonSource(group, prefix, timeout)


class RelaySource:
    """PyTorch's own client, on a relay in another process: `handoff/relay/program.py`."""

    def __init__(self, group: rdzv.Group, prefix: str, timeout: timedelta) -> None:
        arguments = timeout.total_seconds(), prefix.encode()
        self._process, self._control = start_helper("rdzv.handoff.relay.program", group, *arguments)
        with self._control.makefile() as lines:
            address = lines.readline().split()
        if not address:
            raise RuntimeError(f"the relay for PyTorch's store exited with {self._process.wait()}: see stderr")
        self._host, self._port = address[0], int(address[1])
        self.store: Any = TCPStore(self._host, self._port, timeout=timeout)

    def owns(self, store: Any) -> bool:
        """By address, since a group that is split from another gets a clone of its store."""
        root = _root_of(store)
        return isinstance(root, TCPStore) and (root.host, root.port) == (self._host, self._port)

    def flush(self) -> None:
        """Waits a moment for writes, which the client does not. The relay may die with this process's container."""
        with suppress(OSError):
            self._control.settimeout(FAREWELL_SECONDS)
            self._control.sendall(b"\n")
            self._control.recv(1)

    def release(self) -> None:
        """The relay ends when its last client has gone."""
        self._control.close()
        self.store = None

    def cut_off(self) -> None:
        """Makes every call of the store raise, also one that waits."""
        self._process.kill()
        self._process.wait()


class PythonSource:
    """For an older server, where only the member's own session may use the generation's store."""

    def __init__(self, group: rdzv.Group, prefix: str, timeout: timedelta) -> None:
        self.store = TorchStore(group.store, prefix)
        self.store.set_timeout(timeout)

    def owns(self, store: Any) -> bool:
        root = _root_of(store)
        return isinstance(root, TorchStore) and (root._store, root._prefix) == (self.store._store, self.store._prefix)

    def flush(self) -> None:
        """Each write has waited for its reply."""

    def release(self) -> None:
        """It holds nothing but the member's session."""

    def cut_off(self) -> None:
        """A wait ends with its timeout, or with the session."""


def _root_of(store: Any) -> Any:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store
