"""A relay's port, and the connections of stock TCPStore clients to it.

Each turns its client's requests into commands for the core, and writes what comes back. The protocol has no error
reply, so any error closes the connection. Replies have no ids either, so commands run one at a time. The exceptions
are writes, which have no reply, and waits, whose replies may come out of order.

The client's `get` is a wait and then a read. So a read straight after its wait gets the values that ended it.
"""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from typing import cast

from rdzv.handoff.relay.merging import Merger, Ticket
from rdzv.handoff.relay.tunnel import Tunnel
from rdzv.local_users import can_tell_users, describe_stranger, is_own, user_of
from rdzv.protocol.errors import Error, GroupFailed, JobClosed, LimitError
from rdzv.protocol.tcpstore import NOT_READY, WAIT_CANCELLED, WAITS, WAITS_MAX, Bounds, Command, CommandReader

_WRITES = frozenset({"set", "multi_set", "append", "queue_push", "count"})
_WRITES_AHEAD_MAX = 64
_WRITE_BYTES_AHEAD_MAX = 2**20
_UNREAD_BYTES_MAX = 2**16
# Up to PyTorch 2.14, NCCL's monitor thread checks this key once a second in every rank, for the life of the process.
# Other keys are always asked of the server, since an answer from here can be one round trip old.
_POLLED_KEY = b"/exception_dump"


class RelayListener:
    port: int

    def __init__(self, tunnel: Tunnel, bounds: Bounds, warn: Callable[[str], object], is_open: bool) -> None:
        """Unless it `is_open`, other users are refused."""
        self.bounds = bounds
        self._is_open = is_open or not can_tell_users()
        self._refused: set[int] = set()
        self.connections: set[RelayConnection] = set()
        self.idle = asyncio.Event()
        self.idle.set()
        self._warn = warn
        self.merger = Merger(tunnel, self._call_soon)
        self._loop = asyncio.get_running_loop()
        self._watch: Ticket | None = None  # waits at the server for the polled key; while it waits, the key is absent
        self._polled_key_touched = 0
        self._generation_ended = False

    async def listen(self, listener: socket.socket, backlog: int = socket.SOMAXCONN) -> None:
        self.port = listener.getsockname()[1]
        self._server = await self._loop.create_server(partial(RelayConnection, self), sock=listener, backlog=backlog)

    def admits(self, transport: asyncio.BaseTransport) -> bool:
        if self._is_open or self.is_workers_user(user := user_of(transport)):
            return True
        if user is not None and user not in self._refused:
            self._refused.add(user)
            self._warn(f"the relay refused {describe_stranger(user)}")
        return False

    def is_workers_user(self, user: int | None) -> bool:
        return is_own(user)

    def new_rewriter(self, transport: asyncio.BaseTransport) -> Callable[[Command], Command]:
        """Returns the function through which one connection's commands pass. A subclass may rewrite their keys."""
        return lambda command: command

    def report(self, error: Error) -> None:
        """Log why a connection is being closed, since the protocol cannot tell the client."""
        self._warn(f"the relay closed a worker's connection: {error}")

    def local_reply(self, command: Command) -> bytes | None:
        """The reply, if it can be given without asking the server."""
        if command.name == "ping":  # Every new client pings, and each split of a process group makes one.
            return command.values[0]
        return NOT_READY if _is_poll(command) and (self._watch is not None or self._generation_ended) else None

    def forward(self, command: Command, done: Callable[[Ticket], object], worker: object) -> Ticket:
        if _is_poll(command):
            done = partial(self._after_poll, self._polled_key_touched, done)
        elif _POLLED_KEY in command.keys:  # a worker here must see its own write at once
            self._polled_key_touched += 1
            self._stop_watching()
        self.merger.start(ticket := Ticket(command, done), worker)
        return ticket

    def _call_soon(self, callback: Callable[[], None]) -> None:
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(callback)

    def _after_poll(self, touched_before: int, done: Callable[[Ticket], object], ticket: Ticket) -> None:
        if ticket.error is not None:  # the monitor would log a closed connection every second
            self._generation_ended |= isinstance(ticket.error, (GroupFailed, JobClosed))
            ticket.payload, ticket.error = NOT_READY, None
        elif ticket.payload == NOT_READY and self._watch is None and touched_before == self._polled_key_touched:
            self._watch = Ticket(Command("watch", [_POLLED_KEY], []), self._after_watch)
            self.merger.start(self._watch, self)
        done(ticket)

    def _after_watch(self, ticket: Ticket) -> None:
        self._generation_ended |= isinstance(ticket.error, (GroupFailed, JobClosed))
        if self._watch is ticket:
            self._watch = None

    def _stop_watching(self) -> None:
        watch, self._watch = self._watch, None
        if watch is not None:
            self.merger.abandon(watch)


def _is_poll(command: Command) -> bool:
    return command.name == "check" and command.keys == [_POLLED_KEY]


class _State(Enum):
    OPEN = auto()
    DRAINING = auto()  # the client has gone, but the writes that it sent last still count
    CLOSED = auto()


class RelayConnection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, relay: RelayListener) -> None:
        self._relay = relay
        self._reader = CommandReader(relay.bounds)
        self._state = _State.OPEN
        self._writes: dict[Ticket, int] = {}  # with their bytes
        self._waits: set[Ticket] = set()
        self._awaited: Ticket | None = None
        self._last_wait: Ticket | None = None  # if that was the last command
        self._writable = True
        self._unread_bytes = 0

    @property
    def is_draining(self) -> bool:
        return self._state is _State.DRAINING

    @property
    def is_writing(self) -> bool:
        return bool(self._writes)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(high=0)
        self._rewrite = self._relay.new_rewriter(transport)
        self._relay.connections.add(self)
        self._relay.idle.clear()
        if not self._relay.admits(transport):
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._state is _State.OPEN:
            self._state, self._writable = _State.DRAINING, True
            self._serve()

    def data_received(self, data: bytes) -> None:
        if self._state is _State.OPEN:
            self._reader.feed(data)
            self._unread_bytes += len(data)
            self._serve()

    def pause_writing(self) -> None:
        self._writable = False

    def resume_writing(self) -> None:
        self._writable = True
        asyncio.get_running_loop().call_soon(self._serve)

    def _on_reply(self, ticket: Ticket) -> None:
        if ticket is self._awaited:
            self._awaited = None
        elif ticket in self._waits:
            self._waits.remove(ticket)
        elif self._writes.pop(ticket, None) is None:
            return  # a wait that was cancelled
        if ticket.error is not None:
            self._fail(ticket.error)
        else:
            self._write(ticket.payload)
            self._serve()

    def close(self) -> None:
        if self._state is not _State.CLOSED:
            self._state = _State.CLOSED
            self._cancel_waits()
            self._awaited = None
            self._writes.clear()
            if self._writable:
                self.transport.close()
            else:
                self.transport.abort()
            self._relay.connections.discard(self)
            if not self._relay.connections:
                self._relay.idle.set()

    def _may_serve(self) -> bool:
        ahead = len(self._writes) >= _WRITES_AHEAD_MAX or sum(self._writes.values()) > _WRITE_BYTES_AHEAD_MAX
        return self._state is not _State.CLOSED and self._writable and self._awaited is None and not ahead

    def _serve(self) -> None:
        try:
            while self._may_serve():
                command = self._reader.next_command()
                if command is None:
                    self._on_input_consumed()
                    return
                self._handle(self._rewrite(command))
        except Error as error:
            self._fail(error)
        if self._unread_bytes > _UNREAD_BYTES_MAX and not self.transport.is_closing():
            self.transport.pause_reading()

    def _on_input_consumed(self) -> None:
        if self._unread_bytes > _UNREAD_BYTES_MAX and not self.transport.is_closing():
            self.transport.resume_reading()
        self._unread_bytes = 0
        if self._state is _State.DRAINING and not self._writes:
            self.close()

    def _handle(self, command: Command) -> None:
        waited, self._last_wait = self._last_wait, None
        if command.name == "validate":
            return
        if command.name in ("get", "multi_get") and waited and waited.values and waited.command.keys == command.keys:
            self._write(waited.values)
        elif command.name == "cancel_wait":  # answered here, so that the client's timeout holds whatever happens
            self._cancel_waits()
            self._write(WAIT_CANCELLED)
        elif command.name == "barrier":
            self._handle(command._replace(name="count"))
            self._handle(command._replace(name="await_count"))
        elif command.name in _WRITES:
            size = sum(map(len, command.keys)) + sum(map(len, command.values))
            self._writes[self._relay.forward(command, self._on_reply, self)] = size
        elif command.name in WAITS:
            if len(self._waits) == WAITS_MAX:
                raise LimitError(f"a TCPStore connection may have at most {WAITS_MAX} waits at once")
            self._last_wait = self._relay.forward(command, self._on_reply, self)
            self._waits.add(self._last_wait)
        elif not self._waits and (reply := self._relay.local_reply(command)) is not None:
            self._write(reply)
        else:
            self._awaited = self._relay.forward(command, self._on_reply, self)

    def _cancel_waits(self) -> None:
        waits, self._waits = self._waits, set()
        for ticket in waits:
            self._relay.merger.abandon(ticket)

    def _write(self, data: bytes) -> None:
        if data and not self.transport.is_closing():
            self.transport.write(data)

    def _fail(self, error: Error) -> None:
        self._relay.report(error)
        self.close()
