"""The waits of TCPStore clients: for keys, which includes queues, and for a counter to reach a number."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Callable, Sequence
from itertools import filterfalse

from rdzv.protocol.tcpstore import FEW_KEYS, READY, KeyList
from rendezvous.core.base.limits import ENTRY_BYTES
from rendezvous.core.base.requests import Reply, Request, Wait, WaitList
from rendezvous.core.base.wording import listing, quote
from rendezvous.core.kv.service import KeyValueService

READY_REPLY = Reply("ok", READY)
_WAIT_BYTES = 2 * ENTRY_BYTES

MakeReply = Callable[[], Reply]


def _ready() -> Reply:
    return READY_REPLY


class _Waiters:
    """The waits that a write to one key may end."""

    __slots__ = ("by_count", "counts", "poppers", "watchers")

    def __init__(self) -> None:
        self.poppers: dict[_KeyWait, None] = {}
        self.watchers: dict[_KeyWait, None] = {}  # these never pop, so an item wakes them all
        self.by_count: dict[int, _CountWait] = {}
        self.counts: list[int] = []  # sorted


class TcpStoreWaits:
    def __init__(self, kv: KeyValueService) -> None:
        self.store = kv.store
        self.account = kv.waits_account
        self.waited_keys = kv.waited_keys
        self.by_key: dict[str, _Waiters] = {}
        self.by_list: dict[bytes, _KeyWait] = {}  # by encoded keys
        self._promised: dict[str, int] = {}  # for each queue, how many items have ended a wait and are not yet popped

    def absent_among(self, keys: Sequence[str]) -> list[str]:
        absent = filterfalse(self.store.values.__contains__, keys)
        return list(filterfalse(self.store.queues.__contains__, absent))

    def wait_for_keys(self, request: Request, absent: Sequence[str], may_pop: bool, reply: MakeReply = _ready) -> None:
        _KeyWait(self, absent, may_pop).add(request, reply)

    def wait_for_list(self, request: Request, keys: KeyList, reply: MakeReply = _ready) -> bool:
        """Returns False if no key is absent. A group's ranks share one wait, or n of them would cost n² steps.

        They may do so as long as nothing has been removed, since the first has then seen just what is there now.
        """
        wait = self.by_list.get(keys.encoded)
        if wait is not None and wait.removals == self.store.removals:
            self.account.charge(_WAIT_BYTES)
        elif keys.last_read[0] is not self.store.version and (absent := self.absent_among(keys.texts)):
            wait = _KeyWait(self, absent, True, keys.encoded if len(keys) > FEW_KEYS else b"")
        else:
            return False
        wait.add(request, reply)
        return True

    def wait_for_count(self, request: Request, key: str, count: int) -> None:
        self.account.charge(_WAIT_BYTES + len(key))
        waiters = self.waiters_of(key)
        if count not in waiters.by_count:
            waiters.by_count[count] = _CountWait(self, key, count)
            insort(waiters.counts, count)
        waiters.by_count[count].add(request)

    def on_write(self, key: str, counter: Callable[[str], int | None]) -> None:
        waiters = self.by_key[key]
        if waiters.poppers or waiters.watchers:
            self._wake([*waiters.poppers, *waiters.watchers])
        while waiters.counts and waiters.counts[0] <= (counter(key) or 0):
            waiters.by_count[waiters.counts[0]].answer_all(READY_REPLY)

    def item_pushed(self, key: str) -> None:
        """A client pops after its wait is over, and fails if the queue is empty. So an item ends only one wait."""
        if waiters := self.by_key.get(key):
            longest_waiting = [next(iter(waiters.poppers))] if waiters.poppers else []
            if longest_waiting:
                self._promised[key] = min(self._promised.get(key, 0) + 1, len(self.store.queues[key]))
            self._wake([*longest_waiting, *waiters.watchers])

    def item_popped(self, key: str) -> None:
        if (promised := self._promised.pop(key, 0)) > 1:
            self._promised[key] = promised - 1

    def promise_item(self, key: str) -> bool:
        """Returns False unless the queue has an item that has ended no other wait."""
        if has_item := len(self.store.queues.get(key, ())) > self._promised.get(key, 0):
            self._promised[key] = self._promised.get(key, 0) + 1
        return has_item

    def answer_all(self, reply: Reply) -> None:
        self._promised.clear()
        for waiters in list(self.by_key.values()):
            for wait in [*waiters.poppers, *waiters.watchers]:
                for request in list(wait.requests):
                    wait.withdraw(request)
                    request.answer(reply)
            for count_wait in list(waiters.by_count.values()):
                count_wait.answer_all(reply)

    def waiters_of(self, key: str) -> _Waiters:
        return self.by_key.get(key) or self.by_key.setdefault(key, _Waiters())

    def forget_if_empty(self, key: str) -> None:
        waiters = self.by_key[key]
        if not (waiters.poppers or waiters.watchers or waiters.counts):
            del self.by_key[key]

    def _wake(self, waits: list[_KeyWait]) -> None:
        for wait in waits:
            wait.unfile()
            wait.advance()


class _KeyWait(Wait):
    """Over once each key has been seen, even if one was deleted again. It is filed under the one that it needs next."""

    __slots__ = ("_description", "_keys", "_list", "_may_pop", "_next_key", "_since", "_waits", "removals", "requests")

    is_for_keys = True

    def __init__(self, waits: TcpStoreWaits, keys: Sequence[str], may_pop: bool, shared_as: bytes = b"") -> None:
        self._waits = waits
        self._keys = waits.waited_keys.hold(self, keys, _WAIT_BYTES + len(shared_as), waits.store.values)
        self._since, self.removals = waits.waited_keys.version, waits.store.removals
        self._may_pop = may_pop
        self._description = -1, ""
        self._list = shared_as
        if shared_as:
            waits.by_list[shared_as] = self
        self.requests: dict[Request, MakeReply] = {}
        self._file_under(keys[-1])

    def add(self, request: Request, reply: MakeReply) -> None:
        self.requests[request], request.wait = reply, self

    def advance(self) -> None:
        """The key under which it was filed has been seen."""
        absent = self._waits.waited_keys.absent_among(self) if len(self._keys) > 1 else ()
        if (missing := next(filter(self._is_unseen, absent), None)) is not None:
            self._file_under(missing)
            return
        self._waits.account.adjust(-_WAIT_BYTES * (len(self.requests) - 1))
        self._end()
        for request, reply in self.requests.items():
            request.answer(reply())

    def withdraw(self, request: Request) -> None:
        del self.requests[request]
        if self.requests:
            self._waits.account.adjust(-_WAIT_BYTES)
        else:
            self.unfile()
            self._end()

    def _end(self) -> None:
        if self._waits.by_list.get(self._list) is self:
            del self._waits.by_list[self._list]
        self._waits.waited_keys.release(self, self._keys, _WAIT_BYTES + len(self._list))

    def unfile(self) -> None:
        del self._neighbours()[self]
        self._waits.forget_if_empty(self._next_key)

    def describe(self) -> str:
        if self._description[0] != (version := self._waits.waited_keys.version):
            self._description = version, _describe(list(filter(self._is_unseen, dict.fromkeys(self._keys))))
        return self._description[1]

    def _is_unseen(self, key: str) -> bool:
        return len(self._keys) == 1 or self._waits.waited_keys.written_at[key] <= self._since

    def _file_under(self, key: str) -> None:
        self._next_key = key
        self._neighbours()[self] = None

    def _neighbours(self) -> dict[_KeyWait, None]:
        waiters = self._waits.waiters_of(self._next_key)
        return waiters.poppers if self._may_pop else waiters.watchers


class _CountWait(WaitList):
    """All requests that wait for one counter to reach one number."""

    is_for_keys = True

    def __init__(self, waits: TcpStoreWaits, key: str, count: int) -> None:
        super().__init__(_describe([key]))
        self._waits = waits
        self._key = key
        self._count = count

    def answer_all(self, reply: Reply) -> None:
        self._waits.account.adjust(-(_WAIT_BYTES + len(self._key)) * len(self.requests))
        self._unfile()
        super().answer_all(reply)

    def withdraw(self, request: Request) -> None:
        del self.requests[request]
        self._waits.account.adjust(-_WAIT_BYTES - len(self._key))
        if not self.requests:
            self._unfile()

    def _unfile(self) -> None:
        waiters = self._waits.by_key[self._key]
        del waiters.by_count[self._count], waiters.counts[bisect_left(waiters.counts, self._count)]
        self._waits.forget_if_empty(self._key)


def _describe(missing: list[str]) -> str:
    return f"for {listing(map(quote, missing), len(missing), shown=8)} for a TCPStore client"
