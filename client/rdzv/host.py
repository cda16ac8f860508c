"""What the client needs from its host: addresses, a free port, and a part in the process's forks and exit."""

from __future__ import annotations

import atexit
import os
import socket
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Protocol

from rdzv.protocol.endpoints import Endpoint
from rdzv.threads import run_in_thread

if TYPE_CHECKING:
    from concurrent.futures import Future

Address = tuple[socket.AddressFamily, tuple[Any, ...]]

CLOSE_WAIT_SECONDS = 0.5  # the most that saying goodbye may hold up a caller, or the exit of the process


def literal_address(endpoint: Endpoint) -> list[Address]:
    """The endpoint's address if it is written as one. No resolver is asked."""
    family = socket.AF_INET6 if ":" in endpoint.host else socket.AF_INET
    try:
        socket.inet_pton(family, endpoint.host)
    except OSError:
        return []
    return [(family, tuple(endpoint))]


def look_up(endpoint: Endpoint) -> Future[list[Address]]:
    """A resolver cannot be interrupted. On a daemon thread it can be abandoned, and holds up no exit."""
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


def free_port(other_than: int = 0) -> int:
    """A port that nothing on this host uses now, in either family."""
    try:
        probe = socket.socket(socket.AF_INET6)
        probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, False)
    except OSError:
        probe = socket.socket(socket.AF_INET)
    with probe:
        probe.bind(("", 0))
        port: int = probe.getsockname()[1]
        return port if port != other_than else free_port()


class OpenLink(Protocol):
    def detach(self) -> list[int]:
        """In a forked child: refuse all use from now on, and return the descriptors shared with the parent."""

    def close_at_exit(self, uncaught: BaseException | None) -> None:
        """Start saying goodbye."""

    def wait_closed(self, seconds: float) -> None: ...


open_links: set[OpenLink] = set()


def _after_fork_in_child() -> None:
    if not open_links:
        return
    # Each descriptor is replaced, not closed: its object will close that number some day.
    null = os.open(os.devnull, os.O_RDWR)
    for link in open_links:
        for descriptor in link.detach():
            with suppress(OSError):
                os.dup2(null, descriptor, inheritable=False)
    os.close(null)
    open_links.clear()


def _at_exit() -> None:
    links = list(open_links)
    for link in links:
        link.close_at_exit(getattr(sys, "last_value", None))
    give_up_at = time.monotonic() + CLOSE_WAIT_SECONDS
    for link in links:
        link.wait_closed(max(give_up_at - time.monotonic(), 0))


os.register_at_fork(after_in_child=_after_fork_in_child)
atexit.register(_at_exit)
