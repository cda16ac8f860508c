"""The stored form of the journal, which is the same in formats 1 and 2.

A *record* is a series of msgpack arrays of changes, each change `[path, row]`; core/persistence lists those. It is cut
into *pieces*, and counts only once its last piece is there. A piece is a CRC-32 of its key and all that follows, one
byte of flags (1 for a record's first piece, 2 for its last), and the data.

    NUMBER.log      the pieces of the log's records, numbered from 0 with no gap
    NUMBER.INDEX    the pieces of a snapshot: one record that stands for all that comes before NUMBER.log

Numbers have 20 digits and indexes 8, so the keys sort in the order in which they are to be read.
"""

from __future__ import annotations

import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import msgpack

from rendezvous.core.persistence.changes import RowTree
from rendezvous.journal.storage import Piece

PIECE_BYTES = 2**20  # etcd takes 1.5 MiB in a request
PAST_ALL_KEYS = "~"

_HEADER = struct.Struct(">IB")
_FIRST, _LAST = 1, 2
_KEY = re.compile(r"(\d{20})\.(log|\d{8})")
_PIECE_COST_BYTES = 1024  # many small pieces are slower to read back than their size suggests


class Damage(Exception):
    pass


def start_of(number: int) -> str:
    """A key that sorts after the pieces that a snapshot at `number` replaces, and before the snapshot's own."""
    return f"{number:020}"


def log_key(number: int) -> str:
    return f"{number:020}.log"


def log_pieces(number: int, record: Iterable[bytes]) -> list[Piece]:
    return [_piece(log_key(number + index), flags, data) for index, (flags, data) in enumerate(_split(record))]


def snapshot_pieces(number: int, rows: RowTree) -> Iterator[Piece]:
    record = (msgpack.packb([change]) for change in rows.items())
    return (_piece(f"{number:020}.{index:08}", flags, data) for index, (flags, data) in enumerate(_split(record)))


def weight(piece: Piece) -> int:
    return len(piece[1]) + _PIECE_COST_BYTES


def _split(record: Iterable[bytes]) -> Iterator[tuple[int, bytes]]:
    flags, buffer = _FIRST, bytearray()
    for part in record:
        buffer += part
        while len(buffer) > PIECE_BYTES:
            yield flags, bytes(buffer[:PIECE_BYTES])
            del buffer[:PIECE_BYTES]
            flags = 0
    yield flags | _LAST, bytes(buffer)


def _piece(key: str, flags: int, data: bytes) -> Piece:
    return key, _HEADER.pack(_checksum(key, flags, data), flags) + data


def _checksum(key: str, flags: int, data: bytes | memoryview) -> int:
    return zlib.crc32(data, zlib.crc32(key.encode() + bytes([flags])))


class Replay:
    """Rebuilds the rows from the pieces, in the order of their keys.

    A record with no last piece was never acknowledged, so it is skipped.
    """

    def __init__(self) -> None:
        self.rows = RowTree()
        self.next_number = 0
        self.snapshot_weight = self.total_weight = 0
        self._gap: str | None = None  # what is missing; cleared if a later snapshot covers it
        self._expected_key = ""
        self._unpacker: msgpack.Unpacker | None = None
        self._changes: list[Any] = []
        self._snapshot = RowTree()
        self._record_weight = 0

    def feed(self, piece: Piece) -> None:
        key, value = piece
        number, index, flags, data = _parse_piece(key, value)
        self.total_weight += weight(piece)
        if index is None:
            if number != self.next_number:
                self._gap = f"piece {self.next_number} of its log is missing"
            self.next_number = number + 1
        if flags & _FIRST:
            self._unpacker = msgpack.Unpacker(max_buffer_size=0)
            self._changes, self._snapshot, self._record_weight = [], RowTree(), 0
        elif key != self._expected_key or self._unpacker is None:
            self._gap, self._unpacker = f"the piece before {key} is missing", None
            return
        self._expected_key = log_key(number + 1) if index is None else f"{number:020}.{index + 1:08}"
        self._record_weight += weight(piece)
        self._unpacker.feed(data)
        for changes in self._unpacker:
            self._changes += changes
        if index is not None:
            self._snapshot.apply(self._changes)
            self._changes.clear()
            if number > self.next_number:
                self._gap = f"the snapshot at {number} is cut short"
        if flags & _LAST:
            self._unpacker = None
            if index is None:
                self.rows.apply(self._changes)
            else:
                self.rows, self.next_number, self._gap = self._snapshot, number, None
                self.snapshot_weight = self._record_weight

    def finish(self) -> RowTree:
        if self._gap is not None:
            raise Damage(self._gap)
        return self.rows


def _parse_piece(key: str, value: bytes) -> tuple[int, int | None, int, memoryview]:
    parts = _KEY.fullmatch(key) if isinstance(key, str) else None
    if parts is None:
        raise Damage(f"it holds the stray key {key!r:.60}")
    if isinstance(value, bytes) and len(value) >= _HEADER.size:
        (checksum, flags), data = _HEADER.unpack_from(value), memoryview(value)[_HEADER.size :]
        if checksum == _checksum(key, flags, data):
            return int(parts[1]), None if parts[2] == "log" else int(parts[2]), flags, data
    raise Damage(f"piece {key} does not match its checksum")
