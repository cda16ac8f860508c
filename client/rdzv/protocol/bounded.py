"""Decodes a large request from an untrusted peer within a budget of items."""

from __future__ import annotations

from itertools import islice
from typing import Any

import msgpack

_ARRAY_MARKERS = frozenset((*range(0x90, 0xA0), 0xDC, 0xDD))
_REQUEST_DEPTH_MAX = 3


class BoundedDecoder:
    """msgpack limits each array but not their sum, and one byte on the wire can cost 60 in memory."""

    def __init__(self, frame: bytes | bytearray, max_items: int) -> None:
        self._frame = frame
        self._max_items = max_items
        self._items_left = 2 * max_items + 64
        self._unpacker = msgpack.Unpacker(max_buffer_size=len(frame), max_array_len=0, max_map_len=0)
        self._unpacker.feed(frame)
        self._cut_short = False

    def decode(self) -> Any:
        message = self._next(depth=1)
        if not self._cut_short and self._unpacker.tell() != len(self._frame):
            raise ValueError("bytes follow the message")
        return message

    def _next(self, depth: int) -> Any:
        unpacker = self._unpacker
        position = unpacker.tell()
        if position == len(self._frame) or self._frame[position] not in _ARRAY_MARKERS:
            return unpacker.unpack()
        count = unpacker.read_array_header()
        if depth == _REQUEST_DEPTH_MAX and count > self._max_items:
            self._cut_short = True
            return TooLong(count)
        self._items_left -= count
        if self._items_left < 0:
            raise ValueError("too many items")
        if depth == _REQUEST_DEPTH_MAX:
            if len(items := list(islice(unpacker, count))) < count:
                raise ValueError("the frame ends within a list")
            return items
        return [self._next(depth + 1) for _ in range(count) if not self._cut_short]


class TooLong:
    """Replaces a list that is too long to decode, so that only its request is refused and the connection stays."""

    def __init__(self, count: int) -> None:
        self.count = count
