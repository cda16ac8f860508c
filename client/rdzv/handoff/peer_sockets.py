"""Finds the connections that a library has made between the members, so that they can be reset when the group fails.

A reset ends every wait on them. The library does not expose its sockets. So each member lists the sockets that were
opened while the library connected, and keeps those whose other end is in some member's list too.

These connections only ever end in a reset, never in an orderly close. XGBoost 3.2 learns of a reset from `poll`, and
handles that well. It learns of a close from `recv`, and then wakes its caller before it has stored the error. So that
collective may return without its data, and the next one waits for a thread that has stopped, past every timeout.
"""

from __future__ import annotations

import ctypes
import os
import socket
import stat
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import rdzv
from rdzv.handoff.lifetime import on_group_failed
from rdzv.threads import run_in_thread

Ports = tuple[int, int]  # a connection's own, and its peer's

_CHECK_SECONDS = 0.25
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # SO_LINGER, with no time to linger
_SO_PEERNAME = 28  # unlike getpeername, it also answers while the connection is being made
_libc = ctypes.CDLL(None)


class PeerSockets:
    """Make it just before the library connects, and call `find` just after, on every member.

    `tracker` is the address of the library's own server, to which it connects again when it shuts down.
    """

    def __init__(self, group: rdzv.Group, tracker: tuple[str, int]) -> None:
        self._group = group
        self._tracker = tracker
        self._older = set(_sockets_by_inode())
        self._sockets: list[tuple[int, int]] = []  # inodes and descriptors
        self._closed = threading.Event()
        on_group_failed(group, self._release_library)

    def find(self, timeout: float) -> None:
        opened: dict[tuple[int, int], Ports] = {}
        for each in self._opened():
            with suppress(OSError), _copy_of(*each) as copy:
                opened[each] = copy.getsockname()[1], copy.getpeername()[1]
        gathered = self._group.all_gather(list(opened.values()), timeout=timeout)
        other_ends = {(peer, own) for of_member in gathered for own, peer in of_member}
        self._sockets = [each for each, ports in opened.items() if ports in other_ends]
        # With this option the kernel resets them if the process is killed. The barrier waits until all have set it.
        _apply(lambda copy: copy.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE), self._sockets)
        self._group.barrier("rdzv.handoff.peer_sockets", timeout=timeout)

    @contextmanager
    def on_unread_data(self, callback: Callable[[], object]) -> Iterator[None]:
        """Inside, `callback` is called once, on another thread, if a peer has sent what the library has not read."""
        left = threading.Event()

        def watch() -> None:
            while not left.wait(_CHECK_SECONDS):
                if any(_apply(lambda copy: copy.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT), self._sockets)):
                    callback()
                    return

        run_in_thread("rdzv-unread", watch)
        try:
            yield
        finally:
            left.set()

    def close(self) -> None:
        self._sockets = []
        self._closed.set()

    def _opened(self) -> list[tuple[int, int]]:
        return [(inode, descriptor) for inode, descriptor in _sockets_by_inode().items() if inode not in self._older]

    def _release_library(self, failure: rdzv.GroupFailed) -> None:
        _apply(_reset, self._sockets)
        while not self._closed.wait(_CHECK_SECONDS):  # the tracker may be frozen, or its host cut off
            _apply(self._shut_if_to_tracker, self._opened())

    def _shut_if_to_tracker(self, connection: socket.socket) -> None:
        size, host = (16, slice(4, 8)) if connection.family == socket.AF_INET else (28, slice(8, 24))
        peer = connection.getsockopt(socket.SOL_SOCKET, _SO_PEERNAME, size)
        if (socket.inet_ntop(connection.family, peer[host]), int.from_bytes(peer[2:4], "big")) == self._tracker:
            connection.shutdown(socket.SHUT_RDWR)


def _reset(connection: socket.socket) -> None:
    """On Linux, connecting to no address resets both ends and leaves the descriptor open. Python has no call for it."""
    no_address = bytes(16)
    if _libc.connect(connection.fileno(), no_address, len(no_address)) != 0:
        connection.shutdown(socket.SHUT_RDWR)


def _apply(action: Callable[[socket.socket], object], sockets: Iterable[tuple[int, int]]) -> list[object]:
    """Run `action` on each socket. Returns the results, skipping sockets that are closed or that raise."""
    results = []
    for each in sockets:
        with suppress(OSError), _copy_of(*each) as copy:
            results.append(action(copy))
    return results


def _sockets_by_inode() -> dict[int, int]:
    found = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # it has been closed since
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found[status.st_ino] = descriptor
    return found


def _copy_of(inode: int, descriptor: int) -> socket.socket:
    """A duplicate of the socket, so that its descriptor cannot be closed and reused while we work on it."""
    duplicate = os.dup(descriptor)
    if os.fstat(duplicate).st_ino != inode:
        os.close(duplicate)
        raise OSError("it has been closed")
    blocks = os.get_blocking(duplicate)
    copy = socket.socket(fileno=duplicate)
    if socket.getdefaulttimeout() is not None:  # a default timeout has just made the shared socket non-blocking
        os.set_blocking(duplicate, blocks)
    if copy.family not in (socket.AF_INET, socket.AF_INET6) or copy.type != socket.SOCK_STREAM:
        copy.close()
        raise OSError("it is no TCP socket")
    return copy
