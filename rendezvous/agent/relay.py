"""A TCPStore port on loopback for one host's workers in one generation, carried over their agent's session."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial

import psutil

from rdzv.protocol.tcpstore import NOT_READY, Command
from rdzv.session.calls import Call
from rdzv.session.place import Place
from rdzv.session.tunnel import Tunnel
from rendezvous.agent.relay_connection import RelayConnection
from rendezvous.agent.relay_rounds import History
from rendezvous.server.system import largest_backlog

HOST = "127.0.0.1"

# Every rank's monitor thread checks this key once a second, for the whole life of the job. Other keys are always
# asked of the server, since an answer from here can be one round trip old.
_POLLED_KEY = b"/exception_dump"
_DRAIN_SECONDS = 5.0


class Relay:
    port: int

    def __init__(self, group: Place, complain: Callable[[str], object]) -> None:
        self.complain = complain
        self.connections: set[RelayConnection] = set()
        self.histories: dict[psutil.Process, History] = {}
        self._tunnel = Tunnel(group)
        self._loop = asyncio.get_running_loop()
        self._watch: Call | None = None  # waits at the server for the polled key, which is absent until then
        self._polled_key_touched = 0
        self._idle = asyncio.Event()

    async def start(self) -> None:
        factory = partial(RelayConnection, self)
        self._listener = await self._loop.create_server(factory, HOST, 0, backlog=largest_backlog())
        self.port = self._listener.sockets[0].getsockname()[1]

    async def stop(self, *, drain: bool = False) -> None:
        """With `drain`, the last writes of workers that have exited still reach the server, however late."""
        self._listener.close()
        if not drain:
            for connection in list(self.connections):
                connection.close()
        elif self.connections:  # each closes by itself after its last write
            self._idle.clear()
            waiting = asyncio.ensure_future(self._idle.wait())
            await asyncio.wait([waiting], timeout=_DRAIN_SECONDS)
            waiting.cancel()
        self._stop_watching()

    def forget(self, connection: RelayConnection) -> None:
        self.connections.discard(connection)
        if not self.connections:
            self._idle.set()

    def known_absent(self, command: Command) -> bool:
        return self._watch is not None and _is_poll(command)

    def carry(self, command: Command, done: Callable[[Call], object]) -> Call:
        if _is_poll(command):
            done = partial(self._after_poll, self._polled_key_touched, done)
        elif _POLLED_KEY in command.keys:  # a worker here must see its own write at once
            self._polled_key_touched += 1
            self._stop_watching()
        return self._tunnel.start(command, partial(self._soon, done))

    def abandon(self, call: Call) -> None:
        self._tunnel.abandon(call)

    def _soon(self, done: Callable[[Call], object], call: Call) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(done, call)

    def _after_poll(self, touched_before: int, done: Callable[[Call], object], call: Call) -> None:
        if call.payload == NOT_READY and self._watch is None and touched_before == self._polled_key_touched:
            watch = Command("watch", [_POLLED_KEY], [])
            self._watch = self._tunnel.start(watch, partial(self._soon, self._after_watch))
        done(call)

    def _after_watch(self, call: Call) -> None:
        if self._watch is call:
            self._watch = None

    def _stop_watching(self) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            self._tunnel.abandon(watch)


def _is_poll(command: Command) -> bool:
    return command.name == "check" and command.keys == [_POLLED_KEY]
