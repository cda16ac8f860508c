"""The keys and queues of one job or one generation."""

from __future__ import annotations

import re
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import takewhile

from rdzv.protocol.errors import InvalidRequest, LimitError
from rdzv.protocol.operations import INT64_MAX, INT64_MIN
from rendezvous.core.batch import Path
from rendezvous.core.context import Context
from rendezvous.core.limits import ENTRY_BYTES, Account
from rendezvous.core.wording import quote

COUNTER_BYTES_MAX = 64  # no more of a value is read as a number, or 16 MiB of spaces would stall the server
_INTEGER = re.compile(rb"\s*[+-]?[0-9]{1,19}\s*")


class Store:
    """Every write is all or nothing: one that is past a limit raises before it changes anything."""

    def __init__(self, context: Context, path: Path, account: Account) -> None:
        self._context = context
        self._path = path
        self._account = account
        self.values: dict[str, bytes | bytearray] = {}  # a value that was appended to grows in place until it is read
        self.queues: dict[str, deque[tuple[int, bytes]]] = {}
        self._sorted_keys: list[str] | None = None  # kept up only once someone has listed keys
        self._pieces: dict[str, int] = {}  # how many rows lie under that of a value, each with what was appended

    def __bool__(self) -> bool:
        return bool(self.values or self.queues)

    def get(self, key: str) -> bytes | None:
        value = self.values.get(key)
        if isinstance(value, bytearray):
            value = self.values[key] = bytes(value)
        return value

    def keys_under(self, prefix: str) -> list[str]:
        if self._sorted_keys is None:
            self._sorted_keys = sorted(self.values)
        keys = self._sorted_keys
        from_prefix = map(keys.__getitem__, range(bisect_left(keys, prefix), len(keys)))
        return list(takewhile(lambda key: key.startswith(prefix), from_prefix))

    def check_keys(self, keys: Sequence[str]) -> None:
        limits = self._context.limits
        if len(keys) > 1:
            limits.check("max_request_keys", len(keys), "the number of keys")
        if keys and 4 * max(map(len, keys)) > limits.max_key_bytes:
            longest = max(keys, key=lambda key: len(key.encode()))
            limits.check("max_key_bytes", len(longest.encode()), f"the size of key {quote(longest)}")

    def set(self, key: str, value: bytes) -> None:
        self._account.charge(self._growth(key, value))
        self._put(key, value)

    def set_many(self, items: Iterable[tuple[str, bytes]]) -> None:
        latest = dict(items)
        self._account.charge(sum(self._growth(key, value) for key, value in latest.items()))
        for key, value in latest.items():
            self._put(key, value)

    def add(self, key: str, amount: int) -> int:
        """Counters are decimal text, so `get` can read them and `set` can start them."""
        text = self.values.get(key, b"0")
        if len(text) > COUNTER_BYTES_MAX or not _INTEGER.fullmatch(text):
            raise InvalidRequest(f"cannot add to key {quote(key)}: its value is not a decimal integer")
        total = int(text) + amount
        if not INT64_MIN <= total <= INT64_MAX:
            raise LimitError(f"adding {amount} to key {quote(key)} gives {total}, past the 64 bits of a counter")
        self.set(key, b"%d" % total)
        return total

    def append(self, key: str, piece: bytes) -> None:
        if (old := self.values.get(key)) is None:
            self.set(key, piece)
            return
        self._check_value(key, len(old) + len(piece))
        self._account.charge(len(piece))
        value = self.values[key] = old if isinstance(old, bytearray) else bytearray(old)
        value += piece
        if not self._context.keeps_rows:
            return
        pieces = self._pieces.get(key, 0)
        if (pieces + 1) * _weight(key, b"") < len(value):
            self._context.save((*self._path, "value", key, pieces), (piece,))
            self._pieces[key] = pieces + 1
        else:  # the rows would take more room than the value, which pays for writing it whole
            self._save(key, bytes(value))

    def delete(self, key: str) -> bool:
        value = self.values.pop(key, None)
        if value is None:
            return False
        self._account.adjust(-_weight(key, value))
        self._context.drop((*self._path, "value", key))
        self._pieces.pop(key, None)
        if self._sorted_keys is not None:
            del self._sorted_keys[bisect_left(self._sorted_keys, key)]
        return True

    def push(self, key: str, value: bytes) -> None:
        self._check_value(key, len(value))
        self._account.charge(_weight(key, value))
        serial = self._context.next_serial()
        self.queues.setdefault(key, deque()).append((serial, value))
        self._context.save((*self._path, "item", serial), (key, value))

    def pop(self, key: str) -> bytes:
        queue = self.queues[key]
        serial, value = queue.popleft()
        if not queue:
            del self.queues[key]
        self._account.adjust(-_weight(key, value))
        self._context.drop((*self._path, "item", serial))
        return value

    def load(self, values: Iterable[tuple[str, list[bytes]]], items: Iterable[tuple[int, str, bytes]]) -> None:
        """Take back what was stored, even under limits that have been lowered since. A value comes in pieces."""
        for key, pieces in values:
            value = self.values[key] = b"".join(pieces)
            if len(pieces) > 1:
                self._pieces[key] = len(pieces) - 1
            self._account.adjust(_weight(key, value))
        for serial, key, value in items:
            self.queues.setdefault(key, deque()).append((serial, value))
            self._account.adjust(_weight(key, value))

    def clear(self) -> None:
        if self:
            self.values, self.queues, self._pieces, self._sorted_keys = {}, {}, {}, None
            self._account.clear()
            self._context.drop(self._path)

    def _growth(self, key: str, value: bytes) -> int:
        self._check_value(key, len(value))
        old = self.values.get(key)
        return _weight(key, value) if old is None else len(value) - len(old)

    def _check_value(self, key: str, size: int) -> None:
        limits = self._context.limits
        if size > limits.max_value_bytes:
            limits.check("max_value_bytes", size, f"the size of the value for key {quote(key)}")

    def _put(self, key: str, value: bytes) -> None:
        if self._sorted_keys is not None and key not in self.values:
            insort(self._sorted_keys, key)
        self.values[key] = value
        if self._context.keeps_rows:
            self._save(key, value)

    def _save(self, key: str, value: bytes) -> None:
        path = (*self._path, "value", key)
        if self._pieces.pop(key, 0):
            self._context.drop(path)
        self._context.save_value(path, value)


def _weight(key: str, value: bytes | bytearray) -> int:
    return ENTRY_BYTES + len(key) + len(value)
