"""Frames: a 4-byte big-endian length, then one msgpack array.

A request is `[id, lane, operation, arguments]` and a reply is `[id, kind, payload]`. Ids and lanes are written
at a fixed width, so the rest of a message is encoded once and reused under any id.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from itertools import islice
from typing import Any

import msgpack

from rdzv.protocol.errors import InvalidRequest, LimitError
from rdzv.protocol.operations import TooLong

GREETING_FRAME_BYTES = 4096
COPY_BYTES_MAX = 16 * 1024

_LENGTH_BYTES, _unpack_length = 4, struct.Struct(">I").unpack_from
_REQUEST_HEAD = struct.Struct(">IBBQBH")
_REPLY_HEAD = struct.Struct(">IBBQ")
_BINARY_HEAD = struct.Struct(">BI")
_ARRAY_OF_3, _ARRAY_OF_4, _UINT16, _UINT64, _BINARY32 = 0x93, 0x94, 0xCD, 0xCF, 0xC6
_REPLY_HEAD_LENGTH = _REPLY_HEAD.size - _LENGTH_BYTES
_pack_reply_head = _REPLY_HEAD.pack
_KINDS: dict[str, bytes] = {}
_ARRAY_MARKERS = frozenset((*range(0x90, 0xA0), 0xDC, 0xDD))
_ARGUMENT_DEPTH, _REQUEST_DEPTH_MAX = 3, 8
_RECORD_FIELDS_MAX = 32  # A longer list has items of one kind.


class FrameReader:
    """Cuts a byte stream into frames, however it was split on the way."""

    __slots__ = ("_buffer", "_start", "has_more", "max_bytes")

    def __init__(self) -> None:
        self.max_bytes = GREETING_FRAME_BYTES
        self._buffer: bytes | bytearray = b""
        self._start = 0
        self.has_more = False  # whether it holds any byte that it has not given out

    def feed(self, data: bytes) -> None:
        if not self.has_more:
            self._buffer, self.has_more = data, True
            return
        if self._start or isinstance(self._buffer, bytes):
            self._buffer = bytearray(memoryview(self._buffer)[self._start :])
            self._start = 0
        self._buffer += data

    def starts_with(self, prefix: bytes) -> bool:
        return self._buffer.startswith(prefix, self._start)

    def next_frame(self) -> bytes | bytearray | None:
        """The next whole frame, if there is one. A length past the limit raises before its bytes come."""
        buffer, start = self._buffer, self._start + _LENGTH_BYTES
        if (size := len(buffer)) < start:
            return None
        (length,) = _unpack_length(buffer, self._start)
        if length > self.max_bytes:
            raise LimitError(f"a frame of {length} bytes is past the limit of {self.max_bytes}")
        end = start + length
        if size < end:
            return None
        if size == end:
            self._buffer, self._start, self.has_more = b"", 0, False
        else:
            self._start = end
        return buffer[start:end]


def encode_request(operation: str, arguments: Sequence[Any] = ()) -> bytes:
    return msgpack.packb(operation) + msgpack.packb(arguments)


def request_frame(request_id: int, lane: int, encoded: bytes) -> bytes:
    return _REQUEST_HEAD.pack(request_length(encoded), _ARRAY_OF_4, _UINT64, request_id, _UINT16, lane) + encoded


def request_length(encoded: bytes) -> int:
    return _REQUEST_HEAD.size - _LENGTH_BYTES + len(encoded)


def decode_request(frame: bytes | bytearray, max_items: int) -> Any:
    """Decode untrusted bytes in memory proportional to `max_items`, whatever they claim or nest."""
    try:
        if len(frame) <= max(GREETING_FRAME_BYTES, max_items):  # An item takes a byte at least.
            return msgpack.unpackb(frame)
        return BoundedDecoder(frame, max_items).decode()
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise InvalidRequest(f"the frame is not a request in msgpack ({type(error).__name__})") from None


def decode_short_read(data: bytes) -> tuple[Any, ...] | None:
    """The requests in what nearly every read brings: one or two whole, small frames. None for anything else."""
    try:
        if (size := len(data)) <= GREETING_FRAME_BYTES:
            end = _LENGTH_BYTES + _unpack_length(data)[0]
            if end == size:
                return (msgpack.unpackb(data[_LENGTH_BYTES:]),)
            if end + _LENGTH_BYTES + _unpack_length(data, end)[0] == size:
                return msgpack.unpackb(data[_LENGTH_BYTES:end]), msgpack.unpackb(data[end + _LENGTH_BYTES :])
    except (ValueError, TypeError, msgpack.UnpackException, struct.error):
        pass
    return None


def encode_reply(kind: str, payload: Any) -> tuple[bytes, bytes]:
    """All of a reply but its head, in two parts. The second is empty, or too large to copy for each receiver."""
    packed_kind = _KINDS.get(kind) or _KINDS.setdefault(kind, msgpack.packb(kind))
    if type(payload) is bytes and len(payload) > COPY_BYTES_MAX:
        return packed_kind + _BINARY_HEAD.pack(_BINARY32, len(payload)), payload
    packed = msgpack.packb(payload)
    return (packed_kind, packed) if len(packed) > COPY_BYTES_MAX else (packed_kind + packed, b"")


def reply_head(request_id: int, encoded_length: int) -> bytes:
    return _pack_reply_head(_REPLY_HEAD_LENGTH + encoded_length, _ARRAY_OF_3, _UINT64, request_id)


def reply_frame(request_id: int, kind: str, payload: Any = None) -> bytes:
    encoded = b"".join(encode_reply(kind, payload))
    return reply_head(request_id, len(encoded)) + encoded


def decode_reply(frame: bytes | bytearray) -> tuple[int, str, Any]:
    try:
        request_id, kind, payload = msgpack.unpackb(frame)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise InvalidRequest("the frame is not a reply in msgpack") from None
    return request_id, kind, payload


class BoundedDecoder:
    """Within a budget of items. msgpack limits each array but not their sum, and one byte can cost 60 in memory."""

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

    def _is_at_array(self) -> bool:
        return (position := self._unpacker.tell()) < len(self._frame) and self._frame[position] in _ARRAY_MARKERS

    def _next(self, depth: int) -> Any:
        unpacker = self._unpacker
        if not self._is_at_array():
            return unpacker.unpack()
        count = unpacker.read_array_header()
        if depth == _ARGUMENT_DEPTH and count > self._max_items:
            self._cut_short = True
            return TooLong(count)
        self._items_left -= count
        if self._items_left < 0 or depth > _REQUEST_DEPTH_MAX:
            raise ValueError("too many items")
        if depth >= _ARGUMENT_DEPTH and count > _RECORD_FIELDS_MAX and not self._is_at_array():
            if len(items := list(islice(unpacker, count))) < count:
                raise ValueError("the frame ends within a list")
            return items
        return [self._next(depth + 1) for _ in range(count) if not self._cut_short]
