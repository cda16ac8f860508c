"""What the client needs from its host: the server's addresses, its own address, and a free port."""

from __future__ import annotations

import socket
from typing import TYPE_CHECKING, Any

from rdzv.protocol.endpoints import Endpoint
from rdzv.threads import run_in_thread

if TYPE_CHECKING:
    from concurrent.futures import Future

Address = tuple[socket.AddressFamily, tuple[Any, ...]]


def literal_address(endpoint: Endpoint) -> list[Address]:
    """The endpoint's address if it is written as one. No resolver is asked."""
    family = socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
    try:
        socket.inet_pton(family, endpoint.host)
    except OSError:
        return []
    return [(family, tuple(endpoint))]


def as_endpoint(address: Address) -> Endpoint:
    """A link-local address keeps its scope."""
    host, port, *more = address[1]
    return Endpoint(f"{host}%{more[1]}" if more and more[1] else host, port)


def look_up(endpoint: Endpoint) -> Future[list[Address]]:
    """Runs on a daemon thread, because a DNS look-up cannot be interrupted and must not hold up a caller or exit."""
    from concurrent.futures import Future  # slow to import, and a literal address needs none

    future: Future[list[Address]] = Future()
    future.set_running_or_notify_cancel()

    def resolve() -> None:
        try:
            found = socket.getaddrinfo(endpoint.host, endpoint.port, type=socket.SOCK_STREAM)
            future.set_result([(family, address) for family, _, _, _, address in found])
        except OSError as error:
            future.set_exception(error)
        except UnicodeError as error:
            future.set_exception(socket.gaierror(socket.EAI_NONAME, str(error)))

    try:
        run_in_thread("rdzv-look-up", resolve)
    except RuntimeError as error:  # the process is at its limit of threads, which may pass
        future.set_exception(OSError(str(error)))
    return future


def local_address(own: tuple[Any, ...], peer: tuple[Any, ...]) -> str:
    if own[:2] == peer[:2]:  # TCP can connect a socket to itself when nothing listens on a local port
        raise ConnectionRefusedError("Connection refused")
    return str(own[0])


def hold_port(other_than: int = 0) -> socket.socket:
    """A socket on a port that nothing else on this host uses, in either family."""
    try:
        holder = socket.socket(socket.AF_INET6)
        holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
    except OSError:
        holder = socket.socket(socket.AF_INET)
    holder.bind(("", 0))
    if holder.getsockname()[1] != other_than:
        return holder
    with holder:
        return hold_port()


def free_port(other_than: int = 0) -> int:
    with hold_port(other_than) as holder:
        return int(holder.getsockname()[1])
