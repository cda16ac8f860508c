"""Finds the connections that a library has made between the members, so that they can be cut when the group fails.

That ends every wait on them. The library does not say which they are. So each member notes the sockets that were opened
meanwhile, by any thread, and keeps those whose other end is among some member's too.
"""

from __future__ import annotations

import os
import socket
import stat
import threading
from contextlib import suppress

import rdzv
from rdzv.handoff.lifetime import on_group_failed

Ports = tuple[int, int]  # a connection's own, and its peer's


class PeerSockets:
    """Make it just before the library connects, and call `find` just after, on every member."""

    def __init__(self) -> None:
        self._older = set(_sockets_by_inode())
        self._copies: list[socket.socket] = []
        self._closing = threading.Lock()

    def find(self, group: rdzv.Group, timeout: float) -> None:
        opened: list[tuple[Ports, socket.socket]] = []
        for inode, descriptor in _sockets_by_inode().items():
            if inode not in self._older and (copy := _copy_of(descriptor, inode)):
                self._copies.append(copy)
                with suppress(OSError):  # it listens
                    opened.append(((copy.getsockname()[1], copy.getpeername()[1]), copy))
        gathered = group.all_gather([ports for ports, _ in opened], timeout=timeout)
        other_ends = {(peer, own) for of_member in gathered for own, peer in of_member}
        theirs = [copy for ports, copy in opened if ports in other_ends]
        for copy in set(self._copies) - set(theirs):
            copy.close()
        self._copies = theirs
        on_group_failed(group, self._cut)

    def close(self) -> None:
        with self._closing:
            while self._copies:
                self._copies.pop().close()

    def _cut(self, failure: rdzv.GroupFailed) -> None:
        with self._closing:
            for copy in self._copies:
                with suppress(OSError):
                    copy.shutdown(socket.SHUT_RDWR)


def _sockets_by_inode() -> dict[int, int]:
    found = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # it has been closed since
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found[status.st_ino] = descriptor
    return found


def _copy_of(descriptor: int, inode: int) -> socket.socket | None:
    """If it is still that socket, and one of TCP. With a descriptor of its own, no other can take its place."""
    try:
        duplicate = os.dup(descriptor)
    except OSError:
        return None
    if os.fstat(duplicate).st_ino != inode:
        os.close(duplicate)
        return None
    blocks = os.get_blocking(duplicate)
    copy = socket.socket(fileno=duplicate)
    if socket.getdefaulttimeout() is not None:  # that has changed the mode, which all descriptors of a socket share
        os.set_blocking(duplicate, blocks)
    if copy.family in (socket.AF_INET, socket.AF_INET6) and copy.type == socket.SOCK_STREAM:
        return copy
    copy.close()
    return None
