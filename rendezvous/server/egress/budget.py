"""Replies that are on their way out, held within a budget of memory for each job.

A large reply that does not fit waits before it is encoded. So readers that are merely slow take turns, those that have
stalled are cut off, and no job waits for another.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable

from rendezvous.core.base.requests import Reply
from rendezvous.server.peer import Peer

LARGE_BYTES = 64 * 1024
_STALL_SECONDS_WHEN_CROWDED = 2.0


class _Budget:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0
        self.holders: Counter[Reply] = Counter()  # a reply that many share counts once
        self.waiting: dict[Peer, tuple[Reply, Callable[[], None]]] = {}

    def fits(self, reply: Reply) -> bool:
        return not self.used or reply in self.holders or self.used + reply.size <= self.limit


class SendBudgets:
    def __init__(self, bytes_a_job: int, stall_seconds: float, clock: Callable[[], float]) -> None:
        self._bytes_a_job = bytes_a_job
        self._stall_seconds = stall_seconds
        self._clock = clock
        self._budgets: dict[str, _Budget] = {}
        self._claims: dict[Peer, tuple[str, Reply | None]] = {}  # the job, and the reply unless it still waits
        self._blocked_since: dict[Peer, float] = {}

    def claim(self, reader: Peer, job: str, reply: Reply, try_again: Callable[[], None]) -> bool:
        """Returns whether the reply may go out now. If so, call `release` once it has."""
        budget = self._budgets.get(job) or self._budgets.setdefault(job, _Budget(self._bytes_a_job))
        if not budget.fits(reply):
            self._claims[reader], budget.waiting[reader] = (job, None), (reply, try_again)
            return False
        budget.waiting.pop(reader, None)
        budget.used += 0 if reply in budget.holders else reply.size
        budget.holders[reply] += 1
        self._claims[reader] = job, reply
        return True

    def release(self, reader: Peer) -> None:
        if reader not in self._claims:
            return
        job, reply = self._claims.pop(reader)
        budget = self._budgets[job]
        if reply is None:
            del budget.waiting[reader]
        else:
            budget.holders[reply] -= 1
            if not budget.holders[reply]:
                del budget.holders[reply]
                budget.used -= reply.size
        if budget.waiting:
            asyncio.get_running_loop().call_soon(self._admit, budget)
        elif not budget.holders:
            del self._budgets[job]

    def blocked(self, reader: Peer) -> None:
        self._blocked_since[reader] = self._clock()

    def unblocked(self, reader: Peer) -> None:
        self._blocked_since.pop(reader, None)

    def waiting(self) -> list[Peer]:
        return [reader for budget in self._budgets.values() for reader in budget.waiting]

    def stalled(self) -> list[Peer]:
        """The readers that have taken nothing for too long. The limit is short while others wait for their room."""
        now = self._clock()
        return [reader for reader, since in self._blocked_since.items() if now - since >= self._stall_limit(reader)]

    def _stall_limit(self, reader: Peer) -> float:
        job, reply = self._claims.get(reader, ("", None))
        is_in_the_way = reply is not None and self._budgets[job].waiting
        return min(self._stall_seconds, _STALL_SECONDS_WHEN_CROWDED) if is_in_the_way else self._stall_seconds

    def _admit(self, budget: _Budget) -> None:
        while budget.waiting:
            reader, (reply, try_again) = next(iter(budget.waiting.items()))
            if not budget.fits(reply):
                return
            self.release(reader)
            try_again()
