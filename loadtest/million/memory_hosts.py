"""Hosts that follow the light driver's scripts inside the server's own process, with no sockets.

No ordinary process may have a descriptor for each of 131,072 hosts. All but the system calls is the real server.
"""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from loadtest.hosts import CheckFailed
from loadtest.side_by_side.driver import TIMEOUT_SECONDS, Script, ScriptedHost
from rendezvous.core.base.limits import Limits
from rendezvous.server.connections.native import NativeConnection
from rendezvous.server.net.epoll import EVENTS_A_TURN
from rendezvous.server.server import Server
from rendezvous.server.settings import Settings


class SettingsWithoutDescriptorLimit(Settings):
    def limits(self, descriptors: int) -> Limits:
        return super().limits(Limits().descriptors)


class _Host(ScriptedHost):
    """It is also its connection's transport."""

    __slots__ = ("connection", "replies")

    connection: NativeConnection
    replies: deque[tuple[_Host, bytes]]

    def write(self, data: bytes | memoryview) -> None:
        self.replies.append((self, bytes(data)))

    def is_closing(self) -> bool:
        return False

    def ignore(self, *arguments: object) -> None:
        pass

    set_write_buffer_limits = pause_reading = resume_reading = close = abort = ignore


class MemoryHosts:
    def __init__(self, loop: asyncio.AbstractEventLoop, server: Server, count: int) -> None:
        self._loop = loop
        self._server = server
        self._hosts = [_Host() for _ in range(count)]
        self._replies: deque[tuple[_Host, bytes]] = deque()
        self._events: deque[Callable[[], None]] = deque()
        self._running = 0

    @property
    def kept(self) -> list[bytes]:
        return [host.kept for host in self._hosts]

    def kill(self, count: int) -> None:
        for host in self._hosts[:count]:
            self._events.append(partial(host.connection.connection_lost, None))

    def run(self, scripts: Iterable[Script], first_host: int = 0) -> None:
        self._loop.run_until_complete(asyncio.wait_for(self._run(iter(scripts), first_host), TIMEOUT_SECONDS))

    async def _run(self, scripts: Any, first_host: int) -> None:
        unstarted = deque(self._hosts[first_host:])
        self._running = len(unstarted)
        while self._running:
            if self._server.role.driver is None:
                raise CheckFailed(f"the server is not active: {self._server.role.why_not}")
            self._take_turn(unstarted, scripts)
            await asyncio.sleep(0 if unstarted or self._replies or self._events else 0.001)

    def _take_turn(self, unstarted: deque[_Host], scripts: Any) -> None:
        for _ in range(EVENTS_A_TURN):
            if self._events:
                self._events.popleft()()
            elif unstarted:
                self._start(unstarted.popleft(), next(scripts))
            elif self._replies:
                host, data = self._replies.popleft()
                if host.receive(data):
                    self._advance(host)
            else:
                return

    def _start(self, host: _Host, script: Script) -> None:
        if not hasattr(host, "connection"):
            assert self._server.role.driver is not None
            host.replies, host.connection = self._replies, NativeConnection(self._server.role.driver, None)
            host.connection.connection_made(host)  # type: ignore[arg-type]
        host.steps = iter(script)
        self._advance(host)

    def _advance(self, host: _Host) -> None:
        if request := host.next_request():
            host.connection.data_received(request)
        else:
            self._running -= 1
