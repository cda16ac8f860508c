"""Group commit, and the compaction that keeps a journal near the size of the live state."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import NoReturn

import msgpack

from rdzv.aio.timeouts import within
from rendezvous.core.base.context import Change
from rendezvous.core.persistence.changes import RowTree
from rendezvous.journal import records
from rendezvous.journal.storage import Piece, Storage, StorageFull, StorageLost, damaged

log = logging.getLogger("rendezvous")

_GARBAGE_BYTES_MIN = 8 * 2**20
_WRITE_SECONDS = 10.0  # plus one second for each piece


class Journal:
    """Lives for one term as the storage's writer. Changes committed during a write are batched into the next write."""

    def __init__(self, storage: Storage) -> None:
        self.backlog_bytes = 0  # committed, but not yet durable
        self._storage = storage
        self._loop = asyncio.get_running_loop()
        self._record: list[bytes] = []
        self._callbacks: list[Callable[[], None]] = []
        self._must_confirm = False
        self._busy = asyncio.Event()
        self._wrote = asyncio.Event()
        self._next_number = 0
        self._snapshot_weight = self._garbage_weight = 0

    async def load(self) -> RowTree:
        replay = await self._replay(records.PAST_ALL_KEYS)
        self._next_number = replay.next_number
        self._snapshot_weight = replay.snapshot_weight
        self._garbage_weight = replay.total_weight - replay.snapshot_weight
        return replay.rows

    def commit(self, changes: Sequence[Change], acknowledges: bool, then: Callable[[], None]) -> None:
        """Call `then`, on the event loop and in the order of the calls, once `changes` are durable.

        If `then` `acknowledges` anything, even a read, it also waits to confirm that this server is still active.
        """
        if changes:
            self._record.append(msgpack.packb(changes))
            self.backlog_bytes += len(self._record[-1])
        self._must_confirm |= acknowledges and self._storage.shared
        if changes or self._must_confirm or self._busy.is_set():
            self._callbacks.append(then)
            self._busy.set()
        else:
            self._loop.call_soon(then)

    async def keep_writing(self) -> NoReturn:
        while True:
            await self._busy.wait()
            record, callbacks, must_confirm = self._record, self._callbacks, self._must_confirm
            self._record, self._callbacks, self._must_confirm = [], [], False
            if record or must_confirm:
                pieces = records.log_pieces(self._next_number, record) if record else []
                await self._write(pieces)
                self._next_number += len(pieces)
                self._garbage_weight += sum(map(records.weight, pieces))
                self.backlog_bytes -= sum(map(len, record))
                if pieces:
                    self._wrote.set()
            for then in callbacks:
                self._loop.call_soon(then)
            if not self._callbacks:
                self._busy.clear()

    async def keep_compacting(self, live_bytes: Callable[[], int]) -> NoReturn:
        """Compact when the log outgrows the snapshot, or the live state shrinks to half of its size at the snapshot."""
        live_at_snapshot = max(live_bytes(), self._snapshot_weight)
        while True:
            await self._wrote.wait()  # wait for a write, so that each snapshot gets a new number
            self._wrote.clear()
            has_shrunk = self._snapshot_weight > _GARBAGE_BYTES_MIN and 2 * live_bytes() < live_at_snapshot
            if has_shrunk or self._garbage_weight > max(self._snapshot_weight, _GARBAGE_BYTES_MIN):
                live_at_snapshot, self._garbage_weight = live_bytes(), 0
                await self._compact(self._next_number)

    async def _compact(self, number: int) -> None:
        """Build the snapshot from the storage, not from the core, so that commits continue at no extra cost."""
        start, weight = records.start_of(number), 0
        try:
            for piece in records.snapshot_pieces(number, (await self._replay(start)).rows):
                await self._write([piece])
                weight += records.weight(piece)
        except StorageFull:
            await self._storage.delete(start, records.log_key(number))
            event = {"event": "storage_trouble"}
            log.warning("%s has no room for a snapshot, so its journal keeps growing", self._storage.name, extra=event)
            return
        await self._storage.delete("", start)
        self._snapshot_weight = weight

    async def _replay(self, before: str) -> records.Replay:
        replay = records.Replay()
        try:
            async for piece in self._storage.read(before):
                replay.feed(piece)
                await asyncio.sleep(0)  # yield instead of using a thread, whose hold on the GIL would slow sockets
            replay.finish()
        except records.Damage as damage:
            raise damaged(self._storage.name, str(damage)) from None
        return replay

    async def _write(self, pieces: list[Piece]) -> None:
        timeout = _WRITE_SECONDS + len(pieces)
        try:
            await within(timeout, self._storage.write(pieces))
        except TimeoutError:
            raise StorageLost(f"{self._storage.name} did not finish a write within {timeout:g} s") from None
