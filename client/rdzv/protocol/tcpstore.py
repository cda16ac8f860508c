"""The wire format of PyTorch's TCPStore.

A request is an opcode and its arguments, with no length, id or error reply. Integers are in the host's byte order.
A blob is a 64-bit length and that many bytes.
"""

from __future__ import annotations

import struct
from collections.abc import Generator, Iterable
from typing import NamedTuple

from rdzv.protocol.errors import InvalidRequest, LimitError

GREETING = b"\x00" + struct.pack("=I", 0x3C85F7CE)
READY, NOT_READY = b"\x00", b"\x01"  # the replies to check, wait and barrier
WAIT_CANCELLED = b"\x01"

_SIGNED, _UNSIGNED = struct.Struct("=q"), struct.Struct("=Q")
_NONCE_BYTES = 4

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


class Bounds(NamedTuple):
    max_key_bytes: int
    max_value_bytes: int
    max_request_keys: int
    max_frame_bytes: int


_Parsing = Generator[int | Command, bytes, None]


class CommandReader:
    """Cuts a byte stream into commands, however it was split. The first is `validate`, and no other is."""

    def __init__(self, bounds: Bounds) -> None:
        self._buffer = bytearray()
        self._parsing = _parse(bounds)
        self._wanted = next(self._parsing)

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next_command(self) -> Command | None:
        """Raises as soon as a count or a length is past its limit, before the bytes that it promises."""
        buffer, wanted = self._buffer, self._wanted
        while isinstance(wanted, int):
            if len(buffer) < wanted:
                self._wanted = wanted
                return None
            field = bytes(buffer[:wanted])
            del buffer[:wanted]
            wanted = self._parsing.send(field)
        self._wanted = next(self._parsing)
        return wanted


def _parse(bounds: Bounds) -> _Parsing:
    """Yields how many bytes it needs next, or a finished command."""
    if (yield len(GREETING)) != GREETING:
        raise InvalidRequest("this port speaks PyTorch's TCPStore protocol, and that was no greeting in it")
    yield Command("validate", [], [])
    while True:
        (opcode,) = yield 1
        if not 0 < opcode < len(_LAYOUTS):
            raise InvalidRequest(f"{opcode} is no TCPStore operation that may come here")
        name, layout = _LAYOUTS[opcode]
        if layout in ("K", "P"):
            (count,) = _UNSIGNED.unpack((yield _UNSIGNED.size))
            _check(bounds, "max_request_keys", count, "the number of keys")
            layout = ("k" if layout == "K" else "kv") * count
        keys: list[bytes] = []
        values: list[bytes] = []
        number = total = 0
        for field in layout:
            if field == "n":
                (number,) = _SIGNED.unpack((yield _SIGNED.size))
            elif field == "o":
                values.append((yield _NONCE_BYTES))
            else:
                (length,) = _UNSIGNED.unpack((yield _UNSIGNED.size))
                total += _UNSIGNED.size + length
                if field == "k":
                    _check(bounds, "max_key_bytes", length, "the size of a key")
                else:
                    _check(bounds, "max_value_bytes", length, "the size of a value")
                _check(bounds, "max_frame_bytes", total, "the size of the request")
                (keys if field == "k" else values).append((yield length))
        yield Command(name, keys, values, number)


def _check(bounds: Bounds, setting: str, amount: int, what: str) -> None:
    limit = getattr(bounds, setting)
    if amount > limit:
        raise LimitError(f"{what} is {amount}, past the limit of {limit} (--{setting.replace('_', '-')})")


def encode_number(number: int) -> bytes:
    return _SIGNED.pack(number)


def encode_blobs(blobs: Iterable[bytes]) -> bytes:
    return b"".join(piece for blob in blobs for piece in (_UNSIGNED.pack(len(blob)), blob))
