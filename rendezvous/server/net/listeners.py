"""The listening sockets."""

from __future__ import annotations

import asyncio
import errno
import ipaddress
import select
import socket
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from rdzv.protocol.endpoints import Endpoint
from rendezvous.server.net.epoll import EpollSockets

_ABSENT_FAMILY = (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT)
# Plain asyncio makes as many accepts a turn as the backlog that it is given, even while each fails for want of a
# descriptor. So it is given a small one, and the socket the real one afterwards.
_ACCEPTS_A_TURN = 32


class CannotListen(OSError):
    """The server could not start. The message is one line that says what to change."""


class LoopSockets:
    """In place of `EpollSockets`, on a system without epoll."""

    def __init__(self, backlog: int) -> None:
        self._backlog = backlog
        self._servers: list[asyncio.Server] = []

    async def listen(self, listener: socket.socket, factory: Callable[[], asyncio.Protocol]) -> None:
        loop = asyncio.get_running_loop()
        self._servers.append(await loop.create_server(factory, sock=listener, backlog=_ACCEPTS_A_TURN))
        listener.listen(self._backlog)

    def stop_listening(self) -> None:
        for server in self._servers:
            server.close()

    close = stop_listening


def new_sockets(
    backlog: int, note_queue: Callable[[float], None], log_drop: Callable[[str], object]
) -> EpollSockets | LoopSockets:
    return EpollSockets(note_queue, log_drop) if hasattr(select, "epoll") else LoopSockets(backlog)


def bind(host: str, port: int, backlog: int, *, loopback_only: str | None) -> list[socket.socket]:
    """A socket for each address of `host`, all on one port. `loopback_only` says how to lift that restriction."""
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, UnicodeError) as error:
        raise CannotListen(f"cannot listen on {host!r}: it is no address or known name ({error})") from None
    addresses = dict.fromkeys(_unmapped(family, address) for family, _, _, _, address in found)
    if loopback_only and not all(ipaddress.ip_address(address[0]).is_loopback for _, address in addresses):
        raise CannotListen(f"listening on {host} would let in anyone who can reach it: {loopback_only}")

    listeners: list[socket.socket] = []
    with ExitStack() as on_failure:
        for position, (family, address) in enumerate(addresses, 1):
            try:
                listener = _bind_one(family, (address[0], port, *address[2:]), backlog)
            except OSError as error:
                # `localhost` may name ::1 on a machine without IPv6.
                if error.errno in _ABSENT_FAMILY and (listeners or position < len(addresses)):
                    continue
                advice = "; stop what uses it, or choose another port" if error.errno == errno.EADDRINUSE else ""
                raise CannotListen(f"cannot listen on {Endpoint(host, port)}: {error.strerror}{advice}") from None
            listeners.append(on_failure.enter_context(listener))
            port = listener.getsockname()[1]
        on_failure.pop_all()
    return listeners


def _unmapped(family: socket.AddressFamily, address: tuple[Any, ...]) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
    """A hosts file may list an IPv4 address again in IPv6's form, and it can be bound only once."""
    plain = family == socket.AF_INET6 and ipaddress.IPv6Address(address[0]).ipv4_mapped
    return (socket.AF_INET, (str(plain), address[1])) if plain else (family, address)


def _bind_one(family: socket.AddressFamily, address: tuple[Any, ...], backlog: int) -> socket.socket:
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        if family == socket.AF_INET6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
        listener.bind(address)
        listener.listen(backlog)  # two sockets may share a port until one listens
    except OSError:
        listener.close()
        raise
    return listener
