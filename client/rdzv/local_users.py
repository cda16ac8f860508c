"""Which user is at the other end of a local connection. PyTorch's store client has no token, so this stands in.

Linux tells the owner of any socket, through sock_diag(7).
"""

from __future__ import annotations

import ipaddress
import os
import socket
import struct
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

SocketAddress = tuple[Any, ...]

_SOCK_DIAG, _BY_FAMILY, _REQUEST, _ANY_STATE, _LISTENING = 4, 20, 1, 2**32 - 1, 10
_QUESTION = struct.Struct("=IHH8xBB2xI4s16s16sI8s")
_ANSWER = struct.Struct("=4xH11xB62xII")
_NO_COOKIE = b"\xff" * 8


def plain_host(address: SocketAddress) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    """A socket that takes both families shows an IPv4 peer in IPv6's form."""
    return _parsed(address[0])


@lru_cache(1024)
def _parsed(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    host = ipaddress.ip_address(text.partition("%")[0])
    return getattr(host, "ipv4_mapped", None) or host


def owner_of(peer: SocketAddress, own: SocketAddress) -> int | None:
    """The uid of the peer's socket. None if it is on another host, or is closed already."""
    source, target = plain_host(peer), plain_host(own)
    family, interface = (socket.AF_INET, 0) if source.version == 4 else (socket.AF_INET6, peer[3])
    ends = struct.pack("!HH", peer[1], own[1]), source.packed, target.packed, interface, _NO_COOKIE
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _SOCK_DIAG) as kernel:
        kernel.send(_QUESTION.pack(_QUESTION.size, _BY_FAMILY, _REQUEST, family, socket.IPPROTO_TCP, _ANY_STATE, *ends))
        kind, state, user, inode = _ANSWER.unpack_from(kernel.recv(4096, socket.MSG_DONTWAIT).ljust(_ANSWER.size))
    return user if kind == _BY_FAMILY and state != _LISTENING and inode else None


@cache
def can_tell_users() -> bool:
    """Other systems cannot, and neither can some sandboxes."""
    with (
        suppress(OSError, AttributeError),
        socket.create_server(("127.0.0.1", 0)) as listener,
        socket.create_connection(listener.getsockname()) as client,
    ):
        return owner_of(client.getsockname(), client.getpeername()) == os.geteuid()
    return False


def user_of(transport: Any) -> int | None:
    """As `owner_of`, for a connection that has just been accepted."""
    with suppress(OSError, TypeError):  # The peer may have reset it.
        return owner_of(transport.get_extra_info("peername"), transport.get_extra_info("sockname"))
    return None


def is_own(user: int | None) -> bool:
    """Root can read the token anyway."""
    return user in (os.geteuid(), 0)


def describe_stranger(user: int | None) -> str:
    if user is None:
        return "a connection that closed before its user was known"
    return f"a connection of user {user}: only --insecure lets other users in"
