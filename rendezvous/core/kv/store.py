"""The keys and queues of one job or one generation."""

from __future__ import annotations

import re
from bisect import bisect_left, insort
from collections import deque
from collections.abc import Iterable
from itertools import takewhile

from rdzv.protocol.errors import InvalidRequest, LimitError
from rdzv.protocol.operations import INT64_MAX, INT64_MIN
from rendezvous.core.base.limits import ENTRY_BYTES, Account, Limits
from rendezvous.core.base.wording import quote

COUNTER_BYTES_MAX = 64  # no more of a value is read as a number, or 16 MiB of spaces would stall the server
_INTEGER = re.compile(rb"\s*[+-]?[0-9]{1,19}\s*")


class StoreRecorder:
    """Is told of each change. This one forgets them, and the one in `persistence` makes rows of them."""

    def value_set(self, key: str, value: bytes) -> None: ...
    def value_appended(self, key: str, piece: bytes, whole: bytearray) -> None: ...
    def value_deleted(self, key: str) -> None: ...
    def item_pushed(self, key: str, value: bytes) -> None: ...
    def item_popped(self, key: str) -> None: ...
    def cleared(self) -> None: ...


class Store:
    """Every write is all or nothing: one that is past a limit raises before it changes anything."""

    def __init__(self, limits: Limits, account: Account, recorder: StoreRecorder) -> None:
        self._limits = limits
        self._account = account
        self._recorder = recorder
        self.values: dict[str, bytes | bytearray] = {}  # a value that was appended to grows in place until it is read
        self.queues: dict[str, deque[bytes]] = {}
        self.version = object()  # a new one whenever a value that was there changes or goes
        self.removals = 0  # of values and of items
        self._sorted_keys: list[str] | None = None  # None until a client lists keys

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
        self.version = object()
        self._recorder.value_appended(key, piece, value)

    def delete(self, key: str) -> bool:
        value = self.values.pop(key, None)
        if value is None:
            return False
        self.version, self.removals = object(), self.removals + 1
        self._account.adjust(-_weight(key, value))
        self._recorder.value_deleted(key)
        if self._sorted_keys is not None:
            del self._sorted_keys[bisect_left(self._sorted_keys, key)]
        return True

    def push(self, key: str, value: bytes) -> None:
        self._check_value(key, len(value))
        self._account.charge(_weight(key, value))
        self.queues.setdefault(key, deque()).append(value)
        self._recorder.item_pushed(key, value)

    def pop(self, key: str) -> bytes:
        queue = self.queues[key]
        value = queue.popleft()
        if not queue:
            del self.queues[key]
        self.removals += 1
        self._account.adjust(-_weight(key, value))
        self._recorder.item_popped(key)
        return value

    def load(self, values: Iterable[tuple[str, bytes]], items: Iterable[tuple[str, bytes]]) -> None:
        """Take back what was stored, even under limits that have been lowered since."""
        for key, value in values:
            self.values[key] = value
            self._account.adjust(_weight(key, value))
        for key, value in items:
            self.queues.setdefault(key, deque()).append(value)
            self._account.adjust(_weight(key, value))

    def clear(self) -> None:
        if self:
            self.values, self.queues, self._sorted_keys = {}, {}, None
            self.version, self.removals = object(), self.removals + 1
            self._account.clear()
            self._recorder.cleared()

    def _growth(self, key: str, value: bytes) -> int:
        self._check_value(key, len(value))
        old = self.values.get(key)
        return _weight(key, value) if old is None else len(value) - len(old)

    def _check_value(self, key: str, size: int) -> None:
        if size > self._limits.max_value_bytes:
            self._limits.check("max_value_bytes", size, f"the size of the value for key {quote(key)}")

    def _put(self, key: str, value: bytes) -> None:
        if key in self.values:
            self.version = object()
        elif self._sorted_keys is not None:
            insort(self._sorted_keys, key)
        self.values[key] = value
        self._recorder.value_set(key, value)


def _weight(key: str, value: bytes | bytearray) -> int:
    return ENTRY_BYTES + len(key) + len(value)
