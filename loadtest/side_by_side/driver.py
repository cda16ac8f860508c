"""Many connections on one epoll, each following a script.

The real clients would spend more time than either server. A script sends the same bytes that they would, and all of it
is made before the clock starts.
"""

from __future__ import annotations

import os
import select
import socket
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import islice

from loadtest.hosts import CheckFailed
from rendezvous.server.system import raise_descriptor_limit

# A step is a request and its expected reply. The request is bytes, or a function of the previous reply. The reply is
# either the exact bytes, or a minimum length, in which case the bytes received are kept.
Step = tuple[bytes | Callable[[bytes], bytes], bytes | int]
Script = Iterable[Step]

_END: Step = b"", b""
_STARTS_PER_TURN = 64
_READ_BYTES = 2**16
TIMEOUT_SECONDS = 120
_SOURCE_PORTS = range(2**15, 2**16)
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # so that no port stays taken for the next run


class ScriptedHost:
    __slots__ = ("expected", "kept", "position", "steps")

    steps: Iterator[Step]

    def __init__(self) -> None:
        self.expected: bytes | int = b""
        self.position = 0
        self.kept = b""

    def next_request(self) -> bytes:
        """It is empty at the end of the script."""
        self.position = 0
        request, self.expected = next(self.steps, _END)
        return request if isinstance(request, bytes) else request(self.kept)

    def receive(self, data: bytes) -> bool:
        """Returns whether the reply is whole."""
        expected = self.expected
        if isinstance(expected, int):
            self.kept = self.kept + data if self.position else data
            length = expected
        elif expected.startswith(data, self.position):
            length = len(expected)
        else:
            raise CheckFailed(f"the server answered {data!r:.200}, not {expected[self.position :]!r:.200}")
        self.position += len(data)
        return self.position >= length


class _Host(ScriptedHost):
    __slots__ = ("connection", "descriptor")

    def __init__(self, ports: Iterator[int]) -> None:
        super().__init__()
        self.connection = socket.socket()
        self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        _bind(self.connection, ports)
        self.descriptor = self.connection.fileno()


def most_hosts() -> int:
    """As many as this machine has descriptors and ports for, in round thousands."""
    return (min(raise_descriptor_limit(), len(_SOURCE_PORTS)) - 500) // 1000 * 1000


def _bind(connection: socket.socket, ports: Iterator[int]) -> None:
    """Choose the source port here, since the kernel's search for a free one slows down as they run out."""
    for port in ports:
        with suppress(OSError):
            return connection.bind(("127.0.0.1", port))
    raise CheckFailed("there are too few free ports for so many hosts")


class Driver:
    def __init__(self, port: int, count: int) -> None:
        """The sockets are created here, so that their creation is not timed."""
        self._address = ("127.0.0.1", port)
        self._epoll = select.epoll()
        ports = iter(_SOURCE_PORTS)
        self._hosts = [_Host(ports) for _ in range(count)]
        self._by_descriptor = {host.descriptor: host for host in self._hosts}
        self._is_connected = False
        self._running = 0

    def __enter__(self) -> Driver:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._epoll.close()
        for host in self._hosts:
            host.connection.close()

    @property
    def kept(self) -> list[bytes]:
        """Each host's last reply that was not known beforehand."""
        return [host.kept for host in self._hosts]

    def kill(self, count: int) -> None:
        """The first hosts die."""
        for host in self._hosts[:count]:
            host.connection.close()

    def run(self, scripts: Iterable[Script], first_host: int = 0) -> None:
        """Run one script per host from `first_host` on. The first run connects, so it must cover every host."""
        self.start(scripts, first_host)
        while self._running:
            if not self._receive(TIMEOUT_SECONDS):
                raise CheckFailed(f"{self._running} hosts got no reply within {TIMEOUT_SECONDS} s")

    def start(self, scripts: Iterable[Script], first_host: int = 0) -> None:
        """The scripts go on during later calls."""
        unstarted = zip(self._hosts[first_host:] if first_host else self._hosts, scripts, strict=False)
        while some := list(islice(unstarted, _STARTS_PER_TURN)):
            for host, script in some:
                if not self._is_connected:
                    host.connection.connect(self._address)
                    self._epoll.register(host.descriptor, select.EPOLLIN)
                host.steps = iter(script)
                self._running += 1
                self._advance(host)
            self._receive(0)
        self._is_connected = True

    def _receive(self, timeout: float) -> bool:
        events = self._epoll.poll(timeout)
        for descriptor, _ in events:
            host, data = self._by_descriptor[descriptor], os.read(descriptor, _READ_BYTES)
            if not data:
                raise CheckFailed("the server closed a connection")
            if host.receive(data):
                self._advance(host)
        return bool(events)

    def _advance(self, host: _Host) -> None:
        if request := host.next_request():
            os.write(host.descriptor, request)
        else:
            self._running -= 1
