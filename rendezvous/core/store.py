"""The keys and queues of one job or one generation."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Sequence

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

    def __init__(self, context: Context, path: Path, parent: Account) -> None:
        self._context = context
        self._path = path
        self._account = Account(parent)
        self.values: dict[str, bytes] = {}
        self.queues: dict[str, deque[tuple[int, bytes]]] = {}

    def __bool__(self) -> bool:
        return bool(self.values or self.queues)

    def check_keys(self, keys: Sequence[str]) -> None:
        limits = self._context.limits
        if len(keys) > 1:
            limits.check("max_request_keys", len(keys), "the number of keys")
        for key in keys:
            if 4 * len(key) > limits.max_key_bytes:
                limits.check("max_key_bytes", len(key.encode()), f"the size of key {quote(key)}")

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

    def append(self, key: str, value: bytes) -> None:
        self.set(key, self.values.get(key, b"") + value)

    def delete(self, key: str) -> bool:
        value = self.values.pop(key, None)
        if value is None:
            return False
        self._account.adjust(-_weight(key, value))
        self._context.drop((*self._path, "value", key))
        return True

    def push(self, key: str, value: bytes) -> None:
        self._check_value(key, value)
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

    def load(self, values: Iterable[tuple[str, bytes]], items: Iterable[tuple[int, str, bytes]]) -> None:
        """Take back what was stored, even under limits that have been lowered since."""
        for key, value in values:
            self.values[key] = value
            self._account.adjust(_weight(key, value))
        for serial, key, value in items:
            self.queues.setdefault(key, deque()).append((serial, value))
            self._account.adjust(_weight(key, value))

    def clear(self) -> None:
        if self:
            self.values, self.queues = {}, {}
            self._account.clear()
            self._context.drop(self._path)

    def _growth(self, key: str, value: bytes) -> int:
        self._check_value(key, value)
        old = self.values.get(key)
        return _weight(key, value) if old is None else len(value) - len(old)

    def _check_value(self, key: str, value: bytes) -> None:
        limits = self._context.limits
        if len(value) > limits.max_value_bytes:
            limits.check("max_value_bytes", len(value), f"the size of the value for key {quote(key)}")

    def _put(self, key: str, value: bytes) -> None:
        self.values[key] = value
        if self._context.keeps_rows:
            self._context.save_value((*self._path, "value", key), value)


def _weight(key: str, value: bytes) -> int:
    return ENTRY_BYTES + len(key) + len(value)
