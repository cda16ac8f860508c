"""The native requests that wait for keys, or for an item in a queue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import filterfalse

from rdzv.protocol.framing import Reply
from rendezvous.core.key_names import KeyNames
from rendezvous.core.limits import ENTRY_BYTES, Account
from rendezvous.core.sessions import Request, Wait
from rendezvous.core.store import Store
from rendezvous.core.wording import listing, quote

Read = Callable[[Sequence[str]], Reply]


class StoreWaits:
    def __init__(self, store: Store, account: Account, names: KeyNames) -> None:
        self.store = store
        self.account = account
        self.names = names
        self.by_keys: dict[tuple[Read, tuple[str, ...]], _KeyWait] = {}
        self.by_next_key: dict[str, dict[_KeyWait, None]] = {}  # under the one key that each needs next
        self.by_queue: dict[str, _QueueWait] = {}

    def wait_for_keys(self, request: Request, keys: Sequence[str], read: Read) -> None:
        """At least one of them must be absent."""
        if wait := self.by_keys.get((read, tuple(keys))):
            self.account.charge(ENTRY_BYTES)
        else:
            wait = _KeyWait(self, keys, read)
        wait.requests[request], request.wait = None, wait

    def wait_for_item(self, request: Request, key: str) -> None:
        self.account.charge(ENTRY_BYTES + len(key))
        wait = self.by_queue.get(key) or self.by_queue.setdefault(key, _QueueWait(self, key))
        wait.requests[request], request.wait = None, wait

    def on_write(self, key: str) -> None:
        for wait in self.by_next_key.pop(key):
            wait.advance()

    def take_longest_waiting(self, key: str) -> Request:
        wait = self.by_queue[key]
        wait.withdraw(request := next(iter(wait.requests)))
        return request

    def answer_all(self, reply: Reply) -> None:
        waits: list[_KeyWait | _QueueWait] = [*self.by_keys.values(), *self.by_queue.values()]
        for wait in waits:
            for request in list(wait.requests):
                wait.withdraw(request)
                request.answer(reply)


class _QueueWait(Wait):
    __slots__ = ("_key", "_waits", "requests")

    def __init__(self, waits: StoreWaits, key: str) -> None:
        self._waits = waits
        self._key = key
        self.requests: dict[Request, None] = {}

    def withdraw(self, request: Request) -> None:
        del self.requests[request]
        self._waits.account.adjust(-ENTRY_BYTES - len(self._key))
        if not self.requests:
            del self._waits.by_queue[self._key]

    def describe(self) -> str:
        return f"for an item in queue {quote(self._key)}"


class _KeyWait(Wait):
    """All requests that wait for the same keys to be there at once. They share one reply."""

    __slots__ = ("_description", "_keys", "_next_key", "_read", "_removals", "_unseen", "_waits", "requests")

    def __init__(self, waits: StoreWaits, keys: Sequence[str], read: Read) -> None:
        self._waits = waits
        self._read = read
        self._keys = waits.names.hold(self, keys, ENTRY_BYTES)
        self._description: tuple[object, str] = None, ""
        self.requests: dict[Request, None] = {}
        waits.by_keys[read, self._keys] = self
        self._look_afresh()
        self.advance()

    def advance(self) -> None:
        waits, store = self._waits, self._waits.store
        missing = next(self._unseen, None)
        if missing is None and store.removals != self._removals:  # a key that was seen may have gone again
            self._look_afresh()
            missing = next(self._unseen, None)
        if missing is not None:
            self._next_key = missing
            waits.by_next_key.setdefault(missing, {})[self] = None
            return
        reply = self._read(self._keys)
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
        store = self._waits.store
        if self._description[0] != store.version:  # each waiter that times out asks about many others
            missing = list(filterfalse(store.values.__contains__, self._keys))
            noun = "key" if len(missing) == 1 else "keys"
            self._description = store.version, f"for {noun} {listing(map(quote, missing), len(missing), shown=8)}"
        return self._description[1]

    def _look_afresh(self) -> None:
        """From the end, since keys are often set in order, and the wait then wakes only once."""
        store = self._waits.store
        self._unseen, self._removals = filterfalse(store.values.__contains__, reversed(self._keys)), store.removals

    def _end(self) -> None:
        del self._waits.by_keys[self._read, self._keys]
        self._waits.names.release(self, self._keys, ENTRY_BYTES)
