"""An agent's connections to its neighbours in a generation, and the promises that pass over them.

The members form a tree, and each dials all of its neighbours, so one open direction is enough. A spare dials rank 0,
and only while it has lost the server.

An agent that has lost the server promises not to begin another generation before a certain time. It can give a
neighbour no later time than it holds from all of its other neighbours. So a promise from every neighbour is one from
every member. Nothing is agreed or taken back: a promise only runs out.

    state STAMP IS_LOST UNTIL   The sender's clock, and its promise on the receiver's clock.
    failed TEXT REASON          The job has failed for good while the server was away.
    superseded                  A later generation has been sealed, so whoever still runs workers has lost its seat.
    echo BYTES                  For the network check, answered with: echo BYTES ADDRESSES
    snapshots                   The rest of the connection is for snapshots/transfer.py.
"""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import closing, suppress
from typing import Any

from rdzv.aio.timeouts import within
from rdzv.protocol.messages import Peer, Peers
from rendezvous.agent.peers.connection import ANSWER_SECONDS, PIECE_BYTES, Caller, Connection, Keys, Seat, dial
from rendezvous.server.net.listeners import bind

_BACKLOG = 4096  # Every agent comes to rank 0 once, for the network check.
_PAUSE_SECONDS_MIN, _PAUSE_SECONDS_MAX = 0.01, 2.0
_IDLE_SECONDS = 30.0  # A firewall may forget a connection that is quiet for longer.
_NOTICE_SECONDS = 0.5  # New workers wait for this long if the old rank 0 is silent.
_CLOCK_RATE = 0.999  # Two hosts' clocks differ by less.


class _Channel:
    """A connection to a neighbour or a spare."""

    def __init__(self, connection: Connection, caller: Caller) -> None:
        self.connection, self.caller = connection, caller
        self.is_lost = False  # whether the other end has lost the server
        self.heard_at, self._stamp = time.monotonic(), 0.0
        self.sent: tuple[bool, float] = False, -math.inf
        self.sent_at = -math.inf
        self.asked_at = math.inf  # since when it has owed an answer

    def heard(self, stamp: float, is_lost: bool) -> None:
        self.heard_at, self._stamp, self.is_lost, self.asked_at = time.monotonic(), stamp, is_lost, math.inf

    def send_state(self, is_lost: bool, until: float) -> None:
        """The stamp was made before it was heard, so the other end's time is never too late."""
        self.sent, self.sent_at = (is_lost, until), time.monotonic()
        self.asked_at = min(self.asked_at, self.sent_at) if is_lost else math.inf
        theirs = self._stamp + (until - self.heard_at) * _CLOCK_RATE
        self.connection.send("state", self.sent_at, is_lost, theirs)


class PeerLink:
    def __init__(
        self,
        keys: Keys,
        name: str,
        promise_seconds: float,
        own_addresses: Callable[[], Awaitable[dict[str, str]]],
        on_change: Callable[[], object],
    ) -> None:
        self.keys, self._name = keys, name
        self.serve_snapshots: Callable[[Connection], Awaitable[None]] | None = None
        self._promise_seconds = promise_seconds
        self._own_addresses, self._on_change = own_addresses, on_change
        self._listeners: list[asyncio.Server] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._channels: set[_Channel] = set()
        self._following: tuple[int, Caller] | None = None
        self._peers: Peers | None = None
        self._neighbours: set[int] = set()
        self._dialling: list[asyncio.Task[None]] = []
        self._promises: dict[Caller, float] = {}  # that this agent holds, by whom
        self.promised_until = -math.inf  # by this agent
        self.failure: tuple[str, str] | None = None  # the job's, in this generation
        self.is_superseded = False  # this generation, by another agent's word
        self._watched: Peers | None = None  # the generation before, if this agent was its spare

    async def listen(self, host: str, port: int) -> int:
        """Returns the port. Raises `CannotListen`."""
        for listener in bind(host, port, _BACKLOG, loopback_only=None):
            port = listener.getsockname()[1]
            self._listeners.append(await asyncio.start_server(self._accepted, sock=listener, limit=PIECE_BYTES))
            listener.listen(_BACKLOG)
        return port

    def follow(self, peers: Peers | None, caller: Caller, neighbours: Sequence[Peer]) -> None:
        """From now on it keeps connections to these, and to no others. With no `caller`, it can only be called."""
        if peers and self._peers and self._following and peers.generation > self._peers.generation:
            self._watched = None if isinstance(self._following[1], int) else self._peers
            self._announce_superseded()
        self._peers = peers  # A server that has lost its state gives a new secret.
        if (following := peers and (peers.generation, caller)) == self._following:
            return
        for task in self._dialling:
            task.cancel()
        for channel in self._channels:
            channel.connection.close()
        self._channels.clear()
        self._following, self._promises, self.failure, self.is_superseded = following, {}, None, False
        self._neighbours = {each.rank for each in neighbours}
        self._dialling = [self._start(self._stay(each, caller)) for each in neighbours if each.port]

    async def close(self) -> None:
        for listener in self._listeners:
            listener.close()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def is_linked_to(self, rank: int) -> bool:
        return any(each.caller == rank for each in self._channels)

    def held_until(self, but_for: Caller = None) -> float:
        """The promise of all members behind its neighbours."""
        return min((self._promises.get(rank, -math.inf) for rank in self._neighbours - {but_for}), default=math.inf)

    def held_from_spares(self, count: int) -> float:
        times = sorted((until for name, until in self._promises.items() if isinstance(name, str)), reverse=True)
        return times[count - 1] if 0 < count <= len(times) else -math.inf

    def exchange(self, is_lost: bool, limit: float, period: float) -> None:
        """Call it every `period`, and after each change. It promises nothing past `limit`."""
        now = time.monotonic()
        for channel in list(self._channels):
            until = -math.inf
            if is_lost and channel.is_lost and isinstance(channel.caller, int):
                until = min(now + self._promise_seconds, limit, self.held_until(but_for=channel.caller))
                self.promised_until = max(self.promised_until, until)
            is_news = is_lost != channel.sent[0] or (until > now >= channel.sent[1])
            is_due = now - channel.sent_at >= (period if is_lost or channel.is_lost else _IDLE_SECONDS)
            if now - channel.asked_at > max(self._promise_seconds, ANSWER_SECONDS):
                channel.connection.abort()  # After a partition, a new one works sooner than TCP's next try.
            elif is_news or is_due:
                channel.send_state(is_lost, until)

    def announce_failure(self, text: str, reason: str) -> None:
        if self.failure is None:
            self.failure = text, reason
            for channel in self._channels:
                channel.connection.send("failed", text, reason)

    async def tell_old_rank_0(self) -> None:
        """For a spare that has become rank 0. The old members may all be gone, and then none can tell the others."""
        if (old := self._watched) is not None and old.first.port:
            with suppress(OSError):
                await within(_NOTICE_SECONDS, self._tell_superseded(old))

    async def _tell_superseded(self, old: Peers) -> None:
        with closing(await dial(old.first, self.keys, old, self._name)) as connection:
            connection.send("superseded")
            while await connection.receive() != ["superseded"]:
                pass

    def _announce_superseded(self) -> None:
        if not self.is_superseded:
            self.is_superseded = True
            for channel in self._channels:
                channel.connection.send("superseded")

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _stay(self, peer: Peer, caller: Caller) -> None:
        pause = _PAUSE_SECONDS_MIN
        while self._peers is not None:
            with suppress(OSError):
                connection = await dial(peer, self.keys, self._peers, caller)
                await self._serve(connection, peer.rank)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _PAUSE_SECONDS_MAX)

    def _accepted(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._start(self._admit(Connection(reader, writer)))

    def _seat(self) -> Seat:
        self._on_change()  # The caller may have been quicker to act on a new generation.
        own = None if self._following is None else self._following[1]
        return Seat(self._peers, own if isinstance(own, int) else None, self._name)

    async def _admit(self, connection: Connection) -> None:
        try:
            with suppress(OSError):
                caller, generation = await within(ANSWER_SECONDS, connection.admit(self.keys, self._seat))
                # The next generation may have begun during the handshake, and the caller's words are not about that.
                if caller is None or (self._peers is not None and self._peers.generation == generation):
                    await self._serve(connection, caller)
        finally:
            connection.close()

    async def _serve(self, connection: Connection, caller: Caller) -> None:
        channel, following = _Channel(connection, caller), self._following
        if caller is not None:
            self._channels.add(channel)
        try:
            self._on_change()
            while message := await connection.receive():
                if following != self._following and caller is not None:
                    return
                await self._handle(channel, message)
        finally:
            self._channels.discard(channel)
            connection.close()

    async def _handle(self, channel: _Channel, message: object) -> None:
        match message:
            case ["state", float(stamp), bool(is_lost), float(until)]:
                channel.heard(stamp, is_lost)
                until = min(until, time.monotonic() + self._promise_seconds)
                self._promises[channel.caller] = max(until, self._promises.get(channel.caller, -math.inf))
                self._on_change()
            case ["failed", str(text), str(reason)]:
                self.announce_failure(text, reason)
                self._on_change()
            case ["superseded"]:
                self._announce_superseded()
                self._on_change()
            case ["echo", bytes(payload)]:
                channel.connection.send("echo", payload, await self._own_addresses())
            case ["snapshots"] if self.serve_snapshots is not None:
                await self.serve_snapshots(channel.connection)
