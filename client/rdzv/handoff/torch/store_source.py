"""Where a hand-off's store comes from: a part of the generation's store that no earlier process group has used."""

from __future__ import annotations

import os
import socket
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from torch._C._distributed_c10d import PrefixStore, TCPStore

import rdzv
from rdzv.handoff.helpers import start_helper
from rdzv.handoff.torch.store import TorchStore
from rdzv.process_hooks import CLOSE_WAIT_SECONDS
from rdzv.threads import run_in_thread

_hand_off_counters: WeakKeyDictionary[rdzv.Group, Iterator[int]] = WeakKeyDictionary()


def open_source(group: rdzv.Group, timeout: timedelta, *, warn: bool) -> RelaySource | PythonSource:
    prefix = f"torch/{next(_hand_off_counters.setdefault(group, count()))}/"
    if sys.executable and not getattr(sys, "frozen", False):
        return RelaySource(group, prefix, timeout)
    if warn:
        problem = "this program has no Python to run a relay with"
        warnings.warn(f"{problem}, so NCCL gets a store that needs the GIL", RuntimeWarning, stacklevel=4)
    return PythonSource(group, prefix, timeout)


class RelaySource:
    """PyTorch's own client, on a relay in another process: `handoff/relay/program.py`."""

    def __init__(self, group: rdzv.Group, prefix: str, timeout: timedelta) -> None:
        arguments = timeout.total_seconds(), prefix.encode(), os.getpid()
        self._process, self._control = start_helper("rdzv.handoff.relay.program", group, *arguments)
        with self._control.makefile() as lines:
            address = lines.readline().split()
        if not address:
            raise RuntimeError(f"the relay for PyTorch's store exited with {self._process.wait()}: see stderr")
        self._host, self._port = address[0], int(address[1])
        self.store: Any = TCPStore(self._host, self._port, timeout=timeout)
        self._flushed = threading.Event()
        self._is_guarded: Callable[[], bool] = lambda: False
        run_in_thread("rdzv-torch-relay", self._answer_relay)

    def guard(self, grace: float, is_wanted: Callable[[], bool]) -> None:
        """Has the relay end this process if, after a failure, no Python runs here for `grace` seconds."""
        self._is_guarded = is_wanted
        self._send(f"guard {grace}")

    def owns(self, store: Any) -> bool:
        """By address, since a group that is split from another gets a clone of its store."""
        root = _root_of(store)
        return isinstance(root, TCPStore) and (root.host, root.port) == (self._host, self._port)

    def flush(self) -> None:
        """Wait briefly for pending writes. PyTorch's client does not, and the relay may die with this container."""
        self._send("flush")
        self._flushed.wait(CLOSE_WAIT_SECONDS)

    def release(self) -> None:
        """The relay ends when its last client has gone."""
        with suppress(OSError):
            self._control.shutdown(socket.SHUT_RDWR)
        self.store = None

    def cut_off(self) -> None:
        """Makes every call of the store raise, also one that waits."""
        self._process.kill()
        self._process.wait()

    def _send(self, line: str) -> None:
        with suppress(OSError):  # it has been cut off or released
            self._control.sendall(f"{line}\n".encode())

    def _answer_relay(self) -> None:
        with suppress(OSError), self._control, self._control.makefile() as lines:
            for line in lines:
                if line == "flushed\n":
                    self._flushed.set()
                else:
                    self._send("running" if self._is_guarded() else "unguard")
        self._flushed.set()


class PythonSource:
    """For a program that cannot start a relay."""

    def __init__(self, group: rdzv.Group, prefix: str, timeout: timedelta) -> None:
        self.store = TorchStore(group.store, prefix)
        self.store.set_timeout(timeout)

    def owns(self, store: Any) -> bool:
        root = _root_of(store)
        return isinstance(root, TorchStore) and (root._store, root._prefix) == (self.store._store, self.store._prefix)

    def guard(self, grace: float, is_wanted: Callable[[], bool]) -> None:
        """Does nothing: it would take another process to end one that holds the GIL."""

    def flush(self) -> None:
        """Does nothing: each write has waited for its reply."""

    def release(self) -> None:
        """Does nothing: the store uses the member's own session."""

    def cut_off(self) -> None:
        """Does nothing: a wait ends with its timeout, or with the session."""


def _root_of(store: Any) -> Any:
    while isinstance(store, PrefixStore):
        store = store.underlying_store
    return store
