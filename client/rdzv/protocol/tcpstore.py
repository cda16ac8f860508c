"""The wire format of PyTorch's TCPStore.

A request is an opcode and its arguments, with no length, id or error reply. Integers are in the host's byte order.
A blob is a 64-bit length and that many bytes.
"""

from __future__ import annotations

import struct
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from rdzv.protocol.errors import InvalidRequest, LimitError
from rdzv.protocol.messages import make_record

GREETING = b"\x00" + struct.pack("=I", 0x3C85F7CE)
READY, NOT_READY = b"\x00", b"\x01"  # the replies to check, wait and barrier
WAIT_CANCELLED = b"\x01"
WAITS = frozenset({"wait", "await_count", "watch", "fetch"})  # the commands whose reply the server may delay
WAITS_MAX = 64  # at once, on one connection
FEW_KEYS = 4  # A longer list is likely to be a whole group's.
FETCH_BYTES_MAX = 60 * 1024  # Larger values do not come with a wait, whose caller may not want them.

_SIGNED, _UNSIGNED = struct.Struct("=q"), struct.Struct("=Q")
_FETCHED_HEAD = struct.Struct("<d??")
_unpack_unsigned = _UNSIGNED.unpack_from
_WORD_BYTES, _NONCE_BYTES = 8, 4
_START_BYTES, _OBJECT_BYTES, _KEPT_BYTES_MAX = 128, 100, 32 * 2**20
_RAW_KEY = "\0"  # marks a key that is not UTF-8, kept as Latin-1


def _layout(name: str, blobs: str = "", *, counted: bool = False, tail: int = 0) -> tuple[str, bool, str, int]:
    """In `blobs`, k is a key and v a value. If `counted`, a repeat count comes first. `tail` bytes come last."""
    return name, counted, blobs, tail


_LAYOUTS = (  # by opcode
    _layout("validate"),
    _layout("set", "kv"),
    _layout("compare_set", "kvv"),
    _layout("get", "k"),
    _layout("add", "k", tail=_WORD_BYTES),
    _layout("check", "k", counted=True),
    _layout("wait", "k", counted=True),
    _layout("num_keys"),
    _layout("delete_key", "k"),
    _layout("append", "kv"),
    _layout("multi_get", "k", counted=True),
    _layout("multi_set", "kv", counted=True),
    _layout("cancel_wait"),
    _layout("ping", tail=_NONCE_BYTES),
    _layout("queue_push", "kv"),
    _layout("queue_pop", "k"),
    _layout("queue_len", "k"),
    _layout("list_keys"),
    _layout("barrier", "k", tail=_WORD_BYTES),
)


class Command(NamedTuple):
    name: str
    keys: list[bytes]
    values: list[bytes]
    number: int = 0


_VALIDATE = Command("validate", [], [])


class Fetched(NamedTuple):
    """The reply to a relay's `fetch`, which is a wait that brings the keys' values."""

    waited_seconds: float  # at the server, at least
    has_all_keys: bool  # not if one is a queue, or was deleted while it waited for another
    is_for_one: bool  # whether an item in a queue has ended it, which only one worker can have
    values: bytes  # as a `multi_get` would get them, or empty

    def encode(self) -> bytes:
        return _FETCHED_HEAD.pack(self.waited_seconds, self.has_all_keys, self.is_for_one) + self.values

    @classmethod
    def decode(cls, data: bytes) -> Fetched:
        waited_seconds, has_all_keys, is_for_one = _FETCHED_HEAD.unpack_from(data)
        return cls(waited_seconds, has_all_keys, is_for_one, data[_FETCHED_HEAD.size :])


class Bounds(NamedTuple):
    max_key_bytes: int
    max_value_bytes: int
    max_request_keys: int
    max_frame_bytes: int


class _Unfinished(NamedTuple):
    name: str
    blobs_to_come: str
    tail: int
    keys: list[bytes]
    values: list[bytes]
    began_at: int  # the command's start, as an offset from the bytes still buffered, so it is negative


class KeyList(list[bytes]):
    """Each rank of a group asks for the same keys, so one object serves them all. Nobody may change it."""

    __slots__ = ("encoded", "last_read", "longest", "texts")

    def __init__(self, keys: Iterable[bytes], encoded: bytes) -> None:
        super().__init__(keys)
        self.encoded, self.texts, self.longest = encoded, decode_keys(self), max(map(len, self), default=0)
        # A store's version, and the values in it. They are one field, since stores on several threads share the list.
        self.last_read: tuple[object, bytes] = None, b""


class _KeyLists:
    """The latest lists, within a budget of memory."""

    def __init__(self) -> None:
        self._by_start: dict[bytes, KeyList] = {}
        self._bytes = 0

    def find(self, data: bytes, at: int = 0) -> KeyList | None:
        known = self._by_start.get(data[at : at + _START_BYTES])
        return known if known is not None and data.startswith(known.encoded, at) else None

    def keep(self, keys: Iterable[bytes], encoded: bytes) -> KeyList:
        key_list = KeyList(keys, encoded)
        if self._make_room(3 * len(encoded) + _OBJECT_BYTES * (2 + len(key_list))):
            self._by_start[encoded[:_START_BYTES]] = key_list
        return key_list

    def keep_values(self, keys: KeyList, version: object, values: bytes) -> None:
        if self._make_room(len(values) - len(keys.last_read[1])):
            keys.last_read = version, values

    def _make_room(self, size: int) -> bool:
        if size > _KEPT_BYTES_MAX // 4:
            return False
        if self._bytes + size > _KEPT_BYTES_MAX:
            self._by_start, self._bytes = {}, 0
        self._bytes += max(size, 0)
        return True


key_lists = _KeyLists()


class CommandReader:
    """Parses a byte stream into commands, which may span chunks. `validate` must come first, and only once."""

    __slots__ = ("_at", "_bounds", "_data", "_is_greeted", "_later", "_missing", "_unfinished", "has_more")

    def __init__(self, bounds: Bounds) -> None:
        self.has_more = False  # whether another command may have come
        self._bounds = bounds
        self._is_greeted = False
        self._data, self._at = b"", 0
        self._later: list[bytes] | None = None  # later chunks, joined to `_data` once the `_missing` bytes have come
        self._missing = 0
        self._unfinished: _Unfinished | None = None

    def feed(self, data: bytes) -> None:
        if not self._data:
            self._data, self._missing, self.has_more = data, 0, bool(data)
            return
        self._later = self._later or []
        self._later.append(data)
        self._missing -= len(data)
        if self._missing <= 0:
            self._data, self._at, self._later = b"".join((self._data[self._at :], *self._later)), 0, None
            self.has_more = True

    def starts_with(self, prefix: bytes) -> bool:
        return self._data.startswith(prefix, self._at)

    def next_command(self) -> Command | None:
        """Raises as soon as a count or a length is past its limit, without waiting for the data."""
        if not self.has_more:
            return None
        data, end = self._data, len(self._data)
        at = began_at = self._at
        if self._unfinished is not None:
            name, blobs, tail, keys, values, began_at = self._unfinished
            self._unfinished = None
        elif not self._is_greeted:
            return self._greeting()
        elif 0 < data[at] < len(_LAYOUTS):
            name, is_counted, blobs, tail = _LAYOUTS[data[at]]
            keys, values = [], []
            at += 1
            if is_counted:
                if at + _WORD_BYTES > end:
                    return self._wait(began_at, at + _WORD_BYTES)
                if (count := _unpack_unsigned(data, at)[0]) != 1:
                    _check(self._bounds, "max_request_keys", count, "the number of keys")
                    blobs *= count
                at += _WORD_BYTES
                if count > FEW_KEYS and name != "multi_set" and (known := self._known_keys(at, count)):
                    keys, blobs, at = known, "", at + len(known.encoded)
        else:
            raise InvalidRequest(f"{data[at]} is no TCPStore operation that may come here")

        max_key_bytes, max_value_bytes, _, max_frame_bytes = self._bounds
        done = 0
        for blob in blobs:
            start = stop = at + _WORD_BYTES
            if stop > end:
                break
            stop += _unpack_unsigned(data, at)[0]
            if stop - start > (max_key_bytes if blob == "k" else max_value_bytes) or stop - began_at > max_frame_bytes:
                self._refuse(blob, stop - start, stop - began_at)
            if stop > end:
                break
            (keys if blob == "k" else values).append(data[start:stop])
            at, done = stop, done + 1
        else:
            if (stop := at + tail) <= end:
                if stop == end:
                    self._data, self._at, self.has_more = b"", 0, False
                else:
                    self._at = stop
                if blobs and len(keys) > FEW_KEYS and not values:
                    keys = key_lists.keep(keys, encode_blobs(keys))
                if tail == _NONCE_BYTES:
                    values.append(data[at:stop])
                number = _SIGNED.unpack_from(data, at)[0] if tail == _WORD_BYTES else 0
                return make_record(Command, (name, keys, values, number))
        self._unfinished = _Unfinished(name, blobs[done:], tail, keys, values, began_at - at)
        return self._wait(at, stop)

    def _known_keys(self, at: int, count: int) -> KeyList | None:
        known, bounds = key_lists.find(self._data, at), self._bounds
        if known is None or len(known) != count or known.longest > bounds.max_key_bytes:
            return None
        return known if 1 + _WORD_BYTES + len(known.encoded) <= bounds.max_frame_bytes else None

    def _greeting(self) -> Command | None:
        if len(self._data) < len(GREETING):
            return self._wait(0, len(GREETING))
        if not self._data.startswith(GREETING):
            raise InvalidRequest("this port speaks PyTorch's TCPStore protocol, and that was no greeting in it")
        self._is_greeted, self._data = True, self._data[len(GREETING) :]
        self.has_more = bool(self._data)
        return _VALIDATE

    def _wait(self, start: int, stop: int) -> Command | None:
        """Pause parsing until the bytes from `start` to `stop` have all arrived."""
        self._missing = stop - len(self._data)
        self._data, self._at, self.has_more = self._data[start:], 0, False
        return None

    def _refuse(self, blob: str, length: int, total: int) -> None:
        if blob == "k":
            _check(self._bounds, "max_key_bytes", length, "the size of a key")
        _check(self._bounds, "max_value_bytes", length, "the size of a value")
        _check(self._bounds, "max_frame_bytes", total, "the size of the request")


def _check(bounds: Bounds, setting: str, amount: int, what: str) -> None:
    limit = getattr(bounds, setting)
    if amount > limit:
        raise LimitError(f"{what} is {amount}, past the limit of {limit} (--{setting.replace('_', '-')})")


def encode_number(number: int) -> bytes:
    return _SIGNED.pack(number)


def decode_number(data: bytes) -> int:
    number: int = _SIGNED.unpack(data)[0]
    return number


def encode_blobs(blobs: Iterable[bytes | bytearray]) -> bytes:
    pieces = 2 * (blobs := list(blobs))
    pieces[::2], pieces[1::2] = map(_UNSIGNED.pack, map(len, blobs)), blobs
    return b"".join(pieces)


def encoded_size(blobs: Collection[bytes | bytearray]) -> int:
    return sum(map(len, blobs)) + _WORD_BYTES * len(blobs)


def encode_blob(blob: bytes) -> bytes:
    return _UNSIGNED.pack(len(blob)) + blob


def decode_blobs(data: bytes) -> Iterator[bytes]:
    at = 0
    while at < len(data):
        start = at + _WORD_BYTES
        if start > len(data) or (at := start + _unpack_unsigned(data, at)[0]) > len(data):
            raise InvalidRequest("a series of blobs ends within one")
        yield data[start:at]


def decode_list(data: bytes) -> list[bytes]:
    """Decodes a count followed by that many blobs."""
    return list(decode_blobs(data[_WORD_BYTES:]))


def as_relayed(command: Command) -> Command:
    """A `fetch` has its keys in one value, so that the server knows it again at a glance."""
    return Command("fetch", [], [encode_blobs(command.keys)], command.number) if command.name == "fetch" else command


def decode_key(key: bytes) -> str:
    """A TCPStore key is bytes, and the store's keys are text."""
    try:
        text = key.decode()
    except UnicodeDecodeError:
        text = _RAW_KEY
    return _RAW_KEY + key.decode("latin-1") if text.startswith(_RAW_KEY) else text


def decode_keys(keys: list[bytes]) -> list[str]:
    if (joined := b"".join(keys)).isascii() and 0 not in joined:
        return list(map(bytes.decode, keys))
    return list(map(decode_key, keys))


def encode_key(key: str) -> bytes:
    return key[1:].encode("latin-1", "replace") if key.startswith(_RAW_KEY) else key.encode()
