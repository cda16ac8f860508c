"""Many connections on one epoll, each following a script.

The real clients would spend more time than either server. A script sends the same bytes that they would, and keeps the
replies to be checked once the clock has stopped.
"""

from __future__ import annotations

import select
import socket
import struct
from collections.abc import Generator, Iterable
from itertools import islice

from loadtest.hosts import CheckFailed

# It yields what to send and the least number of bytes to wait for, and is given all that has come.
Script = Generator[tuple[bytes, int], bytes, None]

_CONNECTS_A_TURN = 64
_READ_BYTES = 2**16
_PATIENCE_SECONDS = 120
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)  # so that no port stays taken for the next run


class _Host:
    __slots__ = ("connection", "received", "script", "wanted")

    script: Script
    wanted: int

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.received: list[bytes] = []


class Driver:
    def __init__(self, port: int, count: int) -> None:
        """The sockets are made now, since making them is no work of a server's."""
        self._address = ("127.0.0.1", port)
        self._epoll = select.epoll()
        self._hosts = [_Host(socket.socket()) for _ in range(count)]
        self._by_descriptor = {host.connection.fileno(): host for host in self._hosts}
        self._is_connected = False
        self._running = 0
        for host in self._hosts:
            host.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            host.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)

    def run(self, scripts: Iterable[Script]) -> None:
        """One for each host, until all have ended. The first run connects."""
        unstarted = zip(self._hosts, scripts, strict=True)
        while some := list(islice(unstarted, _CONNECTS_A_TURN)):
            for host, script in some:
                if not self._is_connected:
                    host.connection.connect(self._address)
                    self._epoll.register(host.connection, select.EPOLLIN)
                host.script = script
                self._running += 1
                self._advance(host, None)
            self._receive(0)
        self._is_connected = True
        while self._running:
            if not self._receive(_PATIENCE_SECONDS):
                raise CheckFailed(f"{self._running} hosts got no reply within {_PATIENCE_SECONDS} s")

    def close(self) -> None:
        self._epoll.close()
        for host in self._hosts:
            host.connection.close()

    def _receive(self, patience: float) -> bool:
        events = self._epoll.poll(patience)
        for descriptor, _ in events:
            host = self._by_descriptor[descriptor]
            if not (data := host.connection.recv(_READ_BYTES)):
                raise CheckFailed("the server closed a connection")
            host.wanted -= len(data)
            host.received.append(data)
            if host.wanted <= 0:
                self._advance(host, b"".join(host.received))
        return bool(events)

    def _advance(self, host: _Host, received: bytes | None) -> None:
        host.received.clear()
        try:
            request, host.wanted = next(host.script) if received is None else host.script.send(received)
        except StopIteration:
            self._running -= 1
        else:
            if request:
                host.connection.sendall(request)
