"""What the connections of one relay share: the tunnel to the server, and the answer to NCCL's poll."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from functools import partial

from rdzv.handoff.relay.connection import RelayConnection
from rdzv.handoff.relay.tunnel import Tunnel
from rdzv.protocol.errors import Error, GroupFailed, JobClosed
from rdzv.protocol.tcpstore import NOT_READY, Bounds, Command
from rdzv.session.calls import Call

# Up to PyTorch 2.14, NCCL's monitor thread checks this key once a second in every rank, for the life of the process.
# Other keys are always asked of the server, since an answer from here can be one round trip old.
_POLLED_KEY = b"/exception_dump"


class RelayListener:
    port: int

    def __init__(self, tunnel: Tunnel, bounds: Bounds, warn: Callable[[str], object]) -> None:
        self.bounds = bounds
        self.connections: set[RelayConnection] = set()
        self.idle = asyncio.Event()
        self.idle.set()
        self._warn = warn
        self._tunnel = tunnel
        self._loop = asyncio.get_running_loop()
        self._watch: Call | None = None  # waits at the server for the polled key; while it waits, the key is absent
        self._polled_key_touched = 0
        self._generation_ended = False

    async def listen(self, listener: socket.socket, backlog: int = socket.SOMAXCONN) -> None:
        self.port = listener.getsockname()[1]
        self._server = await self._loop.create_server(partial(RelayConnection, self), sock=listener, backlog=backlog)

    def new_rewriter(self, transport: asyncio.BaseTransport) -> Callable[[Command], Command]:
        """Returns the function through which one connection's commands pass. A subclass may rewrite their keys."""
        return lambda command: command

    def add_connection(self, connection: RelayConnection) -> None:
        self.connections.add(connection)
        self.idle.clear()

    def remove_connection(self, connection: RelayConnection) -> None:
        self.connections.discard(connection)
        if not self.connections:
            self.idle.set()

    def report(self, error: Error) -> None:
        """Log why a connection is being closed, since the protocol cannot tell the client."""
        self._warn(f"the relay closed a worker's connection: {error}")

    def local_reply(self, command: Command) -> bytes | None:
        """The reply, if it can be given without asking the server."""
        return NOT_READY if _is_poll(command) and (self._watch is not None or self._generation_ended) else None

    def forward(self, command: Command, done: Callable[[Call], object]) -> Call:
        if _is_poll(command):
            done = partial(self._after_poll, self._polled_key_touched, done)
        elif _POLLED_KEY in command.keys:  # a worker here must see its own write at once
            self._polled_key_touched += 1
            self._stop_watching()
        return self._tunnel.start(command, partial(self._call_in_loop, done))

    def abandon(self, call: Call) -> None:
        self._tunnel.abandon(call)

    def _call_in_loop(self, done: Callable[[Call], object], call: Call) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(done, call)

    def _after_poll(self, touched_before: int, done: Callable[[Call], object], call: Call) -> None:
        if call.error is not None:  # the monitor would log a closed connection every second
            self._generation_ended |= isinstance(call.error, (GroupFailed, JobClosed))
            call.payload, call.error = NOT_READY, None
        elif call.payload == NOT_READY and self._watch is None and touched_before == self._polled_key_touched:
            watch = Command("watch", [_POLLED_KEY], [])
            self._watch = self._tunnel.start(watch, partial(self._call_in_loop, self._after_watch))
        done(call)

    def _after_watch(self, call: Call) -> None:
        self._generation_ended |= isinstance(call.error, (GroupFailed, JobClosed))
        if self._watch is call:
            self._watch = None

    def _stop_watching(self) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            self._tunnel.abandon(watch)


def _is_poll(command: Command) -> bool:
    return command.name == "check" and command.keys == [_POLLED_KEY]
