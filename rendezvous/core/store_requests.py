"""The store as sessions see it: one method for each operation, and the requests that wait for a key."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from rdzv.protocol.errors import InvalidRequest, LimitError
from rdzv.protocol.framing import Reply
from rendezvous.core.batch import Path
from rendezvous.core.context import Context
from rendezvous.core.limits import ENTRY_BYTES, Account
from rendezvous.core.sessions import OK, Request, Wait
from rendezvous.core.store import Store
from rendezvous.core.tcpstore_requests import TcpStoreRequests
from rendezvous.core.wording import listing, quote

_ITEM_BYTES = 5  # msgpack's header for a string or for bytes, at most
_ENVELOPE_BYTES = 32


class StoreRequests:
    def __init__(self, context: Context, path: Path, parent: Account) -> None:
        self.store = Store(context, path, parent)
        self._context = context
        self._waits_account = Account(parent)
        self._key_waits: dict[str, dict[_Parked, None]] = {}
        self._pop_waits: dict[str, dict[_Parked, None]] = {}
        self.tcpstore = TcpStoreRequests(context, self.store, self._waits_account, self._written, self._pushed)

    def set(self, request: Request, key: str, value: bytes) -> None:
        self.store.set(key, value)
        self._written(request, OK, (key,))

    def multi_set(self, request: Request, keys: list[str], values: list[bytes]) -> None:
        if len(keys) != len(values):
            raise InvalidRequest(f"multi_set got {len(keys)} keys but {len(values)} values")
        self.store.set_many(zip(keys, values, strict=True))
        self._written(request, OK, keys)

    def add(self, request: Request, key: str, amount: int) -> None:
        self._written(request, Reply("ok", self.store.add(key, amount)), (key,))

    def append(self, request: Request, key: str, value: bytes) -> None:
        self.store.append(key, value)
        self._written(request, OK, (key,))

    def compare_set(self, request: Request, key: str, expected: bytes | None, desired: bytes) -> None:
        current = self.store.values.get(key)
        if current == expected:
            self.store.set(key, desired)
            self._written(request, Reply("ok", (True, None)), (key,))
        else:
            request.answer(Reply("ok", (False, current), len(current or b"")))

    def delete(self, request: Request, key: str) -> None:
        request.commit(Reply("ok", self.store.delete(key)))

    def check(self, request: Request, keys: list[str]) -> None:
        request.answer(Reply("ok", all(map(self.store.values.__contains__, keys))))

    def keys(self, request: Request, prefix: str) -> None:
        found = sorted(key for key in self.store.values if key.startswith(prefix))
        request.answer(self._list_reply(found, sum(len(key.encode()) for key in found)))

    def get(self, request: Request, key: str) -> None:
        if (value := self.store.values.get(key)) is not None:
            request.answer(Reply("ok", value, len(value)))
        else:
            self._when_set(request, [key], self._read_one)

    def multi_get(self, request: Request, keys: list[str]) -> None:
        self._when_set(request, keys, self._read_many)

    def wait(self, request: Request, keys: list[str]) -> None:
        self._when_set(request, keys, lambda keys: OK)

    def queue_push(self, request: Request, key: str, value: bytes) -> None:
        self.store.push(key, value)
        self._pushed(request, OK, key)

    def queue_pop(self, request: Request, key: str) -> None:
        if key in self.store.queues:
            value = self.store.pop(key)
            request.commit(Reply("ok", value, len(value)))
        else:
            _PopWait(request, self._pop_waits, self._waits_account, [key]).watch(key)

    def queue_len(self, request: Request, key: str) -> None:
        request.answer(Reply("ok", len(self.store.queues.get(key, ()))))

    def clear(self, reply: Reply) -> None:
        """Drop everything, and give `reply` to those who wait."""
        self.store.clear()
        for index in (self._key_waits, self._pop_waits):
            for waits in index.values():
                for wait in waits:
                    wait.request.answer(reply)
            index.clear()
        self.tcpstore.clear(reply)
        self._waits_account.clear()

    def _written(self, request: Request, reply: Reply, keys: Iterable[str]) -> None:
        request.commit(reply)
        for key in keys:
            for wait in self._key_waits.pop(key, ()):
                assert isinstance(wait, _KeyWait)
                wait.advance()
            if key in self.tcpstore.waits:
                self.tcpstore.on_write(key)

    def _pushed(self, request: Request, reply: Reply, key: str) -> None:
        request.commit(reply)
        if key in self._pop_waits:
            longest_waiting = next(iter(self._pop_waits[key]))
            longest_waiting.withdraw(longest_waiting.request)
            self.queue_pop(longest_waiting.request, key)
        else:
            self.tcpstore.on_push(key)

    def _when_set(self, request: Request, keys: list[str], read: Callable[[list[str]], Reply]) -> None:
        if all(map(self.store.values.__contains__, keys)):
            request.answer(read(keys))
        else:
            _KeyWait(request, self._key_waits, self._waits_account, keys, self.store, read).advance()

    def _read_one(self, keys: list[str]) -> Reply:
        value = self.store.values[keys[0]]
        return Reply("ok", value, len(value))

    def _read_many(self, keys: list[str]) -> Reply:
        values = [self.store.values[key] for key in keys]
        return self._list_reply(values, sum(map(len, values)))

    def _list_reply(self, items: list[str] | list[bytes], content_bytes: int) -> Reply:
        try:
            return list_reply(self._context, items, content_bytes)
        except LimitError as error:
            return Reply.of_error(error)


def list_reply(context: Context, items: list[str] | list[bytes], content_bytes: int) -> Reply:
    size = _ENVELOPE_BYTES + content_bytes + _ITEM_BYTES * len(items)
    context.limits.check("max_frame_bytes", size, "the size of the reply")
    return Reply("ok", items, size)


class _Parked(Wait):
    """A request filed under the one key that it needs next."""

    __slots__ = ("_account", "_index", "_watched", "_weight", "keys", "request")

    def __init__(
        self, request: Request, index: dict[str, dict[_Parked, None]], account: Account, keys: list[str]
    ) -> None:
        self._weight = ENTRY_BYTES * len(keys) + sum(map(len, keys))
        account.charge(self._weight)
        self._account = account
        self._index = index
        self._watched = keys[0]
        self.keys = keys
        self.request = request
        request.wait = self

    def watch(self, key: str) -> None:
        self._watched = key
        self._index.setdefault(key, {})[self] = None

    def withdraw(self, request: Request) -> None:
        self._account.adjust(-self._weight)
        waits = self._index.get(self._watched)
        if waits is not None:
            waits.pop(self, None)
            if not waits:
                del self._index[self._watched]


class _PopWait(_Parked):
    __slots__ = ()

    def describe(self) -> str:
        return f"for an item in queue {quote(self.keys[0])}"


class _KeyWait(_Parked):
    __slots__ = ("_position", "_read", "_store")

    def __init__(
        self,
        request: Request,
        index: dict[str, dict[_Parked, None]],
        account: Account,
        keys: list[str],
        store: Store,
        read: Callable[[list[str]], Reply],
    ) -> None:
        super().__init__(request, index, account, keys)
        self._store = store
        self._read = read
        self._position = 0

    def advance(self) -> None:
        """Go round the keys from the last one missing, since one that was seen may have been deleted."""
        keys, values = self.keys, self._store.values
        for step in range(len(keys)):
            position = (self._position + step) % len(keys)
            if keys[position] not in values:
                self._position = position
                self.watch(keys[position])
                return
        self.withdraw(self.request)
        self.request.answer(self._read(keys))

    def describe(self) -> str:
        missing = [key for key in self.keys if key not in self._store.values]
        noun = "key" if len(missing) == 1 else "keys"
        return f"for {noun} {listing(map(quote, missing), len(missing), shown=8)}"
