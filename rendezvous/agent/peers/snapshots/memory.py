"""The memory that holds snapshots: two slots for each rank, of this host or of the one that it is the partner of.

A slot is a memfd. So it has no name to clean up, the size of /dev/shm does not limit it, and it goes with this process.
"""

from __future__ import annotations

import asyncio
import hashlib
import math
import os
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from io import FileIO
from itertools import count
from typing import NamedTuple

from rdzv.protocol.snapshots import Held, Mark
from rendezvous.agent.watch.memory import rooms

_SLOTS = 2
_RESERVE_SHARE = 0.1  # of each limit, for the workers' own growth
_SLACK_BYTES = 2**16  # The pickled part of a state varies a little.
_STEP_BYTES = 2**24

_serials = count()


class NoRoom(OSError):
    """Its text is a whole reason."""


class Snapshot(NamedTuple):
    held: Held
    size: int
    shared_bytes: int  # its start, which is equal on all ranks if the state is replicated; 0 if that is sharded


class Slot:
    def __init__(self, file: FileIO, capacity: int) -> None:
        self.file, self.capacity, self.serial = file, capacity, next(_serials)
        self.snapshot: Snapshot | None = None  # only while it is whole
        self.use = 0  # changes when it is emptied, so that a transfer notices

    def empty(self) -> None:
        self.snapshot, self.use = None, self.use + 1


class SnapshotMemory:
    def __init__(self) -> None:
        self.run, self.floor = 0.0, Mark()
        self.moved_at = -math.inf  # when bytes were last moved, which a worker may be waiting for
        self._slots: dict[int, list[Slot]] = defaultdict(list)
        self._planned: dict[int, int] = {}  # by rank, the size that each of its slots will have
        self._taking = asyncio.Lock()
        self._thread = ThreadPoolExecutor(1, "rdzv-memory")  # Taking or freeing gigabytes would hold up the heartbeats.

    def __iter__(self) -> Iterator[Snapshot]:
        return (slot.snapshot for slots in self._slots.values() for slot in slots if slot.snapshot is not None)

    def find(self, rank: int, mark: Mark) -> Slot | None:
        return next((each for each in self._slots[rank] if each.snapshot and each.snapshot.held.mark == mark), None)

    def note_move(self) -> None:
        self.moved_at = time.monotonic()

    def belong_to(self, run: float) -> None:
        """Another launch's snapshots are of no use."""
        if run != self.run:
            self.keep_only(None)
            self.run, self.floor = run, Mark()

    def keep_only(self, mark: Mark | None) -> None:
        """Frees all other slots."""
        self._planned.clear()
        for rank, slots in self._slots.items():
            kept = mark and self.find(rank, mark)
            for slot in [each for each in slots if each is not kept]:
                self._free(rank, slot)

    def outdate(self, floor: Mark) -> None:
        """Frees the slots of the ranks that have only older snapshots, since those ranks have moved elsewhere."""
        self.floor = max(self.floor, floor)
        for rank, slots in self._slots.items():
            if slots and all(each.snapshot is not None and each.snapshot.held.mark < floor for each in slots):
                self.free(rank)

    def free(self, rank: int) -> None:
        self._planned.pop(rank, None)
        for slot in list(self._slots[rank]):
            self._free(rank, slot)

    def close(self) -> None:
        self.keep_only(None)
        self._thread.shutdown(wait=False)

    async def take(self, rank: int, size: int, kept: Mark | None, ranks: Iterable[int]) -> Slot:
        """An empty slot, which is not that of `kept`. The other `ranks` will need as much. Raises `NoRoom`."""
        async with self._taking:
            slots, keeper = self._slots[rank], kept and self.find(rank, kept)
            for slot in [each for each in slots if each is not keeper][:1]:
                if slot.capacity >= size:
                    slot.empty()
                    return slot
                self._free(rank, slot)
            capacity = size + _SLACK_BYTES
            planned = dict.fromkeys(ranks, capacity) | self._planned | {rank: capacity}
            needed = sum(max(_SLOTS - len(self._slots[each]), 0) * its for each, its in planned.items())
            file = await asyncio.wrap_future(self._thread.submit(self._allocate, capacity, needed))
            self._planned = planned
            slots.append(slot := Slot(file, capacity))
            return slot

    def check_room(self) -> None:
        """Raises `NoRoom` if the workers have grown into half of the reserve."""
        for free, limit, owner in rooms():
            if free < limit * _RESERVE_SHARE / 2:
                raise NoRoom(f"{owner} has only {_amount(free)} of its {_amount(limit)} of memory left")

    async def with_digest(self, snapshot: Snapshot) -> Held:
        held = snapshot.held
        if not snapshot.shared_bytes or (slot := self.find(held.rank, held.mark)) is None:
            return held
        file = FileIO(os.dup(slot.file.fileno()))
        return held._replace(digest=await asyncio.to_thread(self._hash, file, snapshot.shared_bytes))

    def _free(self, rank: int, slot: Slot) -> None:
        slot.empty()
        self._slots[rank].remove(slot)
        self._thread.submit(slot.file.close)

    def _allocate(self, capacity: int, needed: int) -> FileIO:
        """The pages are taken at once, so they count against this agent's limits, and the next check sees them."""
        for free, limit, owner in rooms():
            if needed > (spare := free - limit * _RESERVE_SHARE):
                has = f"{owner} can spare {_amount(max(spare, 0))} of its {_amount(limit)}"
                raise NoRoom(f"they need {_amount(needed)} more memory, and {has}")
        try:
            file = FileIO(os.memfd_create("rdzv-snapshot"), "r+")
            for start in range(0, capacity, _STEP_BYTES):
                os.posix_fallocate(file.fileno(), start, min(_STEP_BYTES, capacity - start))
                self.note_move()
        except OSError as error:
            raise NoRoom(f"the system refused {_amount(capacity)} of memory ({error.strerror})") from None
        return file

    def _hash(self, file: FileIO, size: int) -> bytes:
        digest = hashlib.sha256()
        with file:
            for start in range(0, size, _STEP_BYTES):
                digest.update(os.pread(file.fileno(), min(_STEP_BYTES, size - start), start))
                self.note_move()
        return digest.digest()


def _amount(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
