"""Finds the connections that a library has made between the members, so that they can be cut when the group fails.

That ends every wait on them. The library does not say which they are. So each member notes the sockets that were opened
meanwhile, by any thread, and keeps those whose other end is among some member's too.
"""

from __future__ import annotations

import os
import socket
import stat
from contextlib import suppress

import rdzv
from rdzv.handoff.lifetime import on_group_failed

Ports = tuple[int, int]  # a connection's own, and its peer's


class PeerSockets:
    """Make it just before the library connects, and call `find` just after, on every member."""

    def __init__(self) -> None:
        self._older = set(_sockets_by_inode())
        self._theirs: list[tuple[int, int]] = []  # inodes and descriptors

    def find(self, group: rdzv.Group, timeout: float) -> None:
        opened: dict[tuple[int, int], Ports] = {}
        for inode, descriptor in _sockets_by_inode().items():
            if inode not in self._older:
                with suppress(OSError), _copy_of(inode, descriptor) as copy:
                    opened[inode, descriptor] = copy.getsockname()[1], copy.getpeername()[1]
        gathered = group.all_gather(list(opened.values()), timeout=timeout)
        other_ends = {(peer, own) for of_member in gathered for own, peer in of_member}
        self._theirs = [each for each, ports in opened.items() if ports in other_ends]
        on_group_failed(group, self._cut)

    def close(self) -> None:
        self._theirs = []

    def _cut(self, failure: rdzv.GroupFailed) -> None:
        for inode, descriptor in self._theirs:
            with suppress(OSError), _copy_of(inode, descriptor) as copy:
                copy.shutdown(socket.SHUT_RDWR)


def _sockets_by_inode() -> dict[int, int]:
    found = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with suppress(OSError):  # it has been closed since
            if stat.S_ISSOCK((status := os.fstat(descriptor)).st_mode):
                found[status.st_ino] = descriptor
    return found


def _copy_of(inode: int, descriptor: int) -> socket.socket:
    """With a descriptor of its own, so that no other socket can take its place meanwhile."""
    duplicate = os.dup(descriptor)
    if os.fstat(duplicate).st_ino != inode:
        os.close(duplicate)
        raise OSError("it has been closed")
    blocks = os.get_blocking(duplicate)
    copy = socket.socket(fileno=duplicate)
    if socket.getdefaulttimeout() is not None:  # that has changed the mode, which all descriptors of a socket share
        os.set_blocking(duplicate, blocks)
    if copy.family not in (socket.AF_INET, socket.AF_INET6) or copy.type != socket.SOCK_STREAM:
        copy.close()
        raise OSError("it is no TCP socket")
    return copy
