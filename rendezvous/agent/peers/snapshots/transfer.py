"""Moves snapshots between two agents, on a connection of their link that serves nothing else.

put RUN SNAPSHOT KEPT RANKS    ready, or no REASON; then the pieces, and: done
get RANK MARK                  here SNAPSHOT and the pieces, or no REASON
"""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable, Sequence
from typing import Any

from rdzv.aio.timeouts import within
from rdzv.protocol.endpoints import Endpoint
from rdzv.protocol.messages import Peers
from rdzv.protocol.snapshots import Held, Holder, Mark
from rendezvous.agent.peers.connection import PIECE_BYTES, Connection, Keys, Unanswered, dial_agent
from rendezvous.agent.peers.snapshots.memory import NoRoom, Slot, Snapshot, SnapshotMemory

_PIECE_SECONDS, _ALLOCATION_SECONDS = 10.0, 120.0
_DIALS, _REDIAL_SECONDS = 5, 0.2


class Transfers:
    """Each method raises `OSError`. `peers` gives the server's latest word."""

    def __init__(self, memory: SnapshotMemory, keys: Keys, peers: Callable[[], Peers | None]) -> None:
        self._memory, self._keys, self._peers = memory, keys, peers
        self._partner: tuple[Holder, Connection] | None = None
        self._turn = asyncio.Lock()

    async def put(self, partner: Holder, slot: Slot, kept: Mark | None, ranks: range) -> None:
        """The partner keeps its copy of `kept`, and overwrites the other."""
        async with self._turn:
            if self._partner is not None and self._partner[0] == partner:
                try:
                    return await self._put(self._partner[1], slot, kept, ranks)
                except (ConnectionError, TimeoutError):  # A firewall may have forgotten an idle connection.
                    pass
            self.hang_up()
            self._partner = partner, await self._dial(partner)
            return await self._put(self._partner[1], slot, kept, ranks)

    async def get(self, holder: Holder, rank: int, mark: Mark) -> Slot:
        async with self._turn:
            connection = await self._dial(holder)
            try:
                connection.send("get", rank, mark)
                snapshot = _snapshot(*await _answer(connection, "here", _PIECE_SECONDS))
                slot = await self._memory.take(rank, snapshot.size, mark, ())
                await self._receive(connection, slot, snapshot)
                return slot
            finally:
                connection.abort()

    def hang_up(self) -> None:
        if self._partner is not None:
            self._partner[1].abort()
            self._partner = None

    async def serve(self, connection: Connection) -> None:
        peers = self._peers()
        while True:
            message, latest = await connection.receive(), self._peers()
            if peers is None or latest is None or latest.generation != peers.generation:
                raise ConnectionAbortedError  # A late copy could overwrite the snapshot that is being restored.
            match message:
                case ["put", float(run), fields, kept, [int(first), int(end)]]:
                    self._memory.belong_to(run)
                    await self._store(connection, _snapshot(fields), kept and Mark(*kept), range(first, end))
                case ["get", int(rank), mark] if slot := self._memory.find(rank, Mark(*mark)):
                    connection.send("here", slot.snapshot)
                    await self._send(connection, slot)
                case _:
                    connection.send("no", "it no longer has that snapshot")

    async def _store(self, connection: Connection, snapshot: Snapshot, kept: Mark | None, ranks: range) -> None:
        try:
            slot = await self._memory.take(snapshot.held.rank, snapshot.size, kept, ranks)
        except NoRoom as error:
            for rank in ranks:
                self._memory.free(rank)
            connection.send("no", str(error))
            return
        connection.send("ready")
        await self._receive(connection, slot, snapshot)
        connection.send("done")

    async def _dial(self, holder: Holder) -> Connection:
        peers, place = self._peers(), Endpoint(holder.address, holder.port)
        assert peers is not None
        for attempts_left in reversed(range(_DIALS)):
            try:
                connection = await dial_agent(place, holder.name, self._keys, peers, None)
                break
            except Unanswered:  # It may not have heard of this generation yet.
                if not attempts_left:
                    raise
                await asyncio.sleep(_REDIAL_SECONDS)
        connection.send("snapshots")
        return connection

    async def _put(self, connection: Connection, slot: Slot, kept: Mark | None, ranks: range) -> None:
        try:
            connection.send("put", self._memory.run, slot.snapshot, kept, (ranks.start, ranks.stop))
            await _answer(connection, "ready", _ALLOCATION_SECONDS)
            await self._send(connection, slot)
            await _answer(connection, "done", _PIECE_SECONDS)
        except BaseException:
            self.hang_up()
            raise

    async def _send(self, connection: Connection, slot: Slot) -> None:
        snapshot, use = slot.snapshot, slot.use
        assert snapshot is not None
        for start in range(0, snapshot.size, PIECE_BYTES):
            _check(slot, use)
            piece = os.pread(slot.file.fileno(), min(PIECE_BYTES, snapshot.size - start), start)
            await within(_PIECE_SECONDS, connection.send_piece(piece))
            self._memory.note_move()

    async def _receive(self, connection: Connection, slot: Slot, snapshot: Snapshot) -> None:
        use, done = slot.use, 0
        while done < snapshot.size:
            piece = await within(_PIECE_SECONDS, connection.receive_piece())
            _check(slot, use)
            done += os.pwrite(slot.file.fileno(), piece, done)
            self._memory.note_move()
        slot.snapshot = snapshot


def _snapshot(fields: Sequence[Any]) -> Snapshot:
    return Snapshot(Held.of(fields[0]), *fields[1:])


def _check(slot: Slot, use: int) -> None:
    if slot.use != use:
        raise ConnectionAbortedError("the snapshot was dropped meanwhile")


async def _answer(connection: Connection, expected: str, seconds: float) -> list[Any]:
    kind, *rest = await within(seconds, connection.receive())
    if kind != expected:
        raise OSError(*rest)
    return list(rest)
