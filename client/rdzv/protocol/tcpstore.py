"""The wire format of PyTorch's TCPStore.

A request is an opcode and its arguments, with no length, id or error reply. Integers are in the host's byte order.
A blob is a 64-bit length and that many bytes.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable
from typing import NamedTuple

from rdzv.protocol.errors import InvalidRequest, LimitError
from rdzv.protocol.messages import make_record

GREETING = b"\x00" + struct.pack("=I", 0x3C85F7CE)
READY, NOT_READY = b"\x00", b"\x01"  # the replies to check, wait and barrier
WAIT_CANCELLED = b"\x01"
WAITS_MAX = 64  # at once, on one connection

_SIGNED, _UNSIGNED = struct.Struct("=q"), struct.Struct("=Q")
_unpack_unsigned = _UNSIGNED.unpack_from
_WORD_BYTES, _NONCE_BYTES = 8, 4

# By opcode. k: a key, v: a value, n: a number, K: a count and keys, P: a count and pairs, o: a nonce.
_LAYOUTS = (
    ("validate", ""),
    ("set", "kv"),
    ("compare_set", "kvv"),
    ("get", "k"),
    ("add", "kn"),
    ("check", "K"),
    ("wait", "K"),
    ("num_keys", ""),
    ("delete_key", "k"),
    ("append", "kv"),
    ("multi_get", "K"),
    ("multi_set", "P"),
    ("cancel_wait", ""),
    ("ping", "o"),
    ("queue_push", "kv"),
    ("queue_pop", "k"),
    ("queue_len", "k"),
    ("list_keys", ""),
    ("barrier", "kn"),
)


class Command(NamedTuple):
    name: str
    keys: list[bytes]
    values: list[bytes]
    number: int = 0


_VALIDATE = Command("validate", [], [])


class Bounds(NamedTuple):
    max_key_bytes: int
    max_value_bytes: int
    max_request_keys: int
    max_frame_bytes: int


class CommandReader:
    """Cuts a byte stream into commands, however it was split. The first is `validate`, and no other is."""

    __slots__ = ("_at", "_bounds", "_data", "_is_greeted", "_later", "_missing", "_unfinished", "has_more")

    def __init__(self, bounds: Bounds) -> None:
        self.has_more = False  # whether another command may have come
        self._bounds = bounds
        self._is_greeted = False
        self._data, self._at = b"", 0
        self._later: list[bytes] | None = None  # what has come since, joined to it once no byte is `_missing`
        self._missing = 0
        self._unfinished: tuple[Command, str, int] | None = None  # with its remaining fields, and its bytes so far

    def feed(self, data: bytes) -> None:
        self.has_more = True
        if not self._data:
            self._data = data
            return
        self._later = self._later or []
        self._later.append(data)
        self._missing -= len(data)
        if self._missing <= 0:
            self._data, self._at, self._later = b"".join((self._data[self._at :], *self._later)), 0, None

    def starts_with(self, prefix: bytes) -> bool:
        return self._data.startswith(prefix, self._at)

    def next_command(self) -> Command | None:
        """Raises as soon as a count or a length is past its limit, before the bytes that it promises."""
        data, at = self._data, self._at
        end = len(data)
        if at == end:
            return None
        max_key_bytes, max_value_bytes, _, max_frame_bytes = self._bounds
        if self._unfinished is not None:
            (name, keys, values, number), fields, total = self._unfinished
            self._unfinished = None
        elif not self._is_greeted:
            return self._greeting()
        elif 0 < data[at] < len(_LAYOUTS):
            name, fields = _LAYOUTS[data[at]]
            keys, values, number, total = [], [], 0, 0
            at += 1
            if fields == "K" or fields == "P":
                if end - at < _WORD_BYTES:
                    return self._wait(at - 1, at + _WORD_BYTES)
                (count,) = _unpack_unsigned(data, at)
                if count > 1:
                    _check(self._bounds, "max_request_keys", count, "the number of keys")
                fields = ("k" if fields == "K" else "kv") * count
                at += _WORD_BYTES
        else:
            raise InvalidRequest(f"{data[at]} is no TCPStore operation that may come here")

        done = 0
        for field in fields:
            start = stop = at + (_NONCE_BYTES if field == "o" else _WORD_BYTES)
            if stop > end:
                break
            if field == "k" or field == "v":
                (length,) = _unpack_unsigned(data, at)
                if length > (max_key_bytes if field == "k" else max_value_bytes):
                    self._refuse_length(field, length)
                if total + _WORD_BYTES + length > max_frame_bytes:
                    _check(self._bounds, "max_frame_bytes", total + _WORD_BYTES + length, "the size of the request")
                if (stop := start + length) > end:
                    break
                total += _WORD_BYTES + length
                (keys if field == "k" else values).append(data[start:stop])
            elif field == "n":
                (number,) = _SIGNED.unpack_from(data, at)
            else:
                values.append(data[at:stop])
            at, done = stop, done + 1
        else:
            if at == end:
                self._data, self._at, self.has_more = b"", 0, False
            else:
                self._at = at
            return make_record(Command, (name, keys, values, number))
        self._unfinished = Command(name, keys, values, number), fields[done:], total
        return self._wait(at, stop)

    def _greeting(self) -> Command | None:
        if len(self._data) < len(GREETING):
            return self._wait(0, len(GREETING))
        if not self._data.startswith(GREETING):
            raise InvalidRequest("this port speaks PyTorch's TCPStore protocol, and that was no greeting in it")
        self._is_greeted, self._data = True, self._data[len(GREETING) :]
        return _VALIDATE

    def _wait(self, start: int, stop: int) -> Command | None:
        """Until the bytes from `start` to `stop` have all come."""
        self._missing = stop - len(self._data) - sum(map(len, self._later or ()))
        self._data, self._at, self.has_more = self._data[start:], 0, False
        return None

    def _refuse_length(self, field: str, length: int) -> None:
        if field == "k":
            _check(self._bounds, "max_key_bytes", length, "the size of a key")
        _check(self._bounds, "max_value_bytes", length, "the size of a value")


def _check(bounds: Bounds, setting: str, amount: int, what: str) -> None:
    limit = getattr(bounds, setting)
    if amount > limit:
        raise LimitError(f"{what} is {amount}, past the limit of {limit} (--{setting.replace('_', '-')})")


def encode_number(number: int) -> bytes:
    return _SIGNED.pack(number)


def encode_blobs(blobs: Iterable[bytes]) -> bytes:
    return b"".join([piece for blob in blobs for piece in (_UNSIGNED.pack(len(blob)), blob)])


def encode_blob(blob: bytes) -> bytes:
    return _UNSIGNED.pack(len(blob)) + blob
