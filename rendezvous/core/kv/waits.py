"""The native requests that wait for keys, or for an item in a queue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import chain, filterfalse

from rendezvous.core.base.limits import ENTRY_BYTES, Account
from rendezvous.core.base.requests import Reply, Request, Wait, WaitList
from rendezvous.core.base.wording import listing, quote
from rendezvous.core.kv.store import Store
from rendezvous.core.kv.waited_keys import WaitedKeys

Read = Callable[[Sequence[str]], Reply]


class StoreWaits:
    def __init__(self, store: Store, account: Account, waited_keys: WaitedKeys) -> None:
        self.store = store
        self.account = account
        self.waited_keys = waited_keys
        self.by_hash: dict[int, _KeyWait] = {}  # equal waits are shared; the hash is of their keys and `read`
        self.by_next_key: dict[str, dict[_KeyWait, None]] = {}  # each is filed under one key that it still lacks
        self.by_queue: dict[str, _QueueWait] = {}

    def wait_for_keys(self, request: Request, keys: Sequence[str], read: Read) -> None:
        """At least one of them must be absent."""
        wait = self.by_hash.get(digest := hash((read, *keys)))
        if wait is not None and (wait.read, wait.keys) == (read, keys):
            self.account.charge(ENTRY_BYTES)
        else:
            wait = self.by_hash[digest] = _KeyWait(self, keys, read, digest)
        wait.requests[request], request.wait = None, wait

    def wait_for_item(self, request: Request, key: str) -> None:
        self.account.charge(ENTRY_BYTES + len(key))
        (self.by_queue.get(key) or self.by_queue.setdefault(key, _QueueWait(self, key))).add(request)

    def on_write(self, key: str) -> None:
        for wait in self.by_next_key.pop(key):
            wait.advance()

    def take_longest_waiting(self, key: str) -> Request:
        wait = self.by_queue[key]
        wait.withdraw(request := next(iter(wait.requests)))
        return request

    def answer_all(self, reply: Reply) -> None:
        waits: list[_KeyWait | _QueueWait] = [*chain.from_iterable(self.by_next_key.values()), *self.by_queue.values()]
        for wait in waits:
            for request in list(wait.requests):
                wait.withdraw(request)
                request.answer(reply)


class _QueueWait(WaitList):
    is_for_keys = True

    def __init__(self, waits: StoreWaits, key: str) -> None:
        super().__init__(f"for an item in queue {quote(key)}")
        self._waits, self._key = waits, key

    def withdraw(self, request: Request) -> None:
        del self.requests[request]
        self._waits.account.adjust(-ENTRY_BYTES - len(self._key))
        if not self.requests:
            del self._waits.by_queue[self._key]


class _KeyWait(Wait):
    """All requests that wait for the same keys to be there at once. They share one reply."""

    __slots__ = ("_description", "_digest", "_next_key", "_waits", "keys", "read", "requests")

    is_for_keys = True

    def __init__(self, waits: StoreWaits, keys: Sequence[str], read: Read, digest: int) -> None:
        self._waits = waits
        self._digest = digest
        self._description = -1, ""
        self.keys = waits.waited_keys.hold(self, keys, ENTRY_BYTES, waits.store.values)
        self.read = read
        self.requests: dict[Request, None] = {}
        self.advance()

    def advance(self) -> None:
        waits = self._waits
        if len(self.keys) == 1:
            missing = None if self.keys[0] in waits.store.values else self.keys[0]
        else:
            missing = next(waits.waited_keys.absent_among(self), None)
        if missing is not None:
            self._next_key = missing
            waits.by_next_key.setdefault(missing, {})[self] = None
            return
        reply = self.read(self.keys)
        waits.account.adjust(-ENTRY_BYTES * (len(self.requests) - 1))
        self._end()
        for request in self.requests:
            request.answer(reply)

    def withdraw(self, request: Request) -> None:
        del self.requests[request]
        if self.requests:
            self._waits.account.adjust(-ENTRY_BYTES)
            return
        neighbours = self._waits.by_next_key[self._next_key]
        del neighbours[self]
        if not neighbours:
            del self._waits.by_next_key[self._next_key]
        self._end()

    def describe(self) -> str:
        version = self._waits.waited_keys.version
        if self._description[0] != version:  # cached, since each timeout describes many other members
            missing = list(filterfalse(self._waits.store.values.__contains__, self.keys))
            noun = "key" if len(missing) == 1 else "keys"
            self._description = version, f"for {noun} {listing(map(quote, missing), len(missing), shown=8)}"
        return self._description[1]

    def _end(self) -> None:
        if self._waits.by_hash.get(self._digest) is self:
            del self._waits.by_hash[self._digest]
        self._waits.waited_keys.release(self, self.keys, ENTRY_BYTES)
