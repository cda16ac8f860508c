"""The barriers of `rdzv barrier`, for programs that have not joined a job, such as the steps of a shell script.

Like a join, an arrival is only a parked request: it is gone once its caller disconnects or times out.
"""

from __future__ import annotations

from collections import Counter
from itertools import chain
from typing import NamedTuple

from rdzv.protocol.errors import Conflict, InvalidRequest
from rdzv.protocol.ranges import format_ranges
from rendezvous.core.base.context import Context
from rendezvous.core.base.rank_set import RankSet
from rendezvous.core.base.requests import OK, Reply, Request, Wait, WaitReport
from rendezvous.core.base.wording import listing


class _Arrival(NamedTuple):
    rank: int | None
    host: str


class StandaloneBarrier(Wait):
    def __init__(self, barriers: StandaloneBarriers, name: str, size: int, opened_at: float) -> None:
        self._barriers = barriers
        self.name = name
        self.size = size
        self.opened_at = opened_at
        self.arrivals: dict[Request, _Arrival] = {}
        self.hosts_by_rank: dict[int, str] = {}
        self.gave_up: Counter[_Arrival] = Counter()  # so that later timeouts do not call these missing
        self._gave_up_count = 0
        self._missing: RankSet | None = None  # made on demand, and empty if an arrival has no rank

    def arrive(self, request: Request, arrival: _Arrival) -> None:
        self.arrivals[request], request.wait = arrival, self
        if arrival in self.gave_up:  # it is trying again
            self.gave_up[arrival] -= 1
            self._gave_up_count -= 1
            if not self.gave_up[arrival]:
                del self.gave_up[arrival]
        if arrival.rank is not None:
            self.hosts_by_rank[arrival.rank] = arrival.host
        if self._missing is not None and arrival.rank is not None:
            self._missing.discard(arrival.rank)
        elif self._missing is not None:
            self._missing = RankSet(())

    def withdraw(self, request: Request) -> None:
        self._remove(request)
        self._missing = None

    def time_out(self, request: Request) -> None:
        arrival = self._remove(request)
        if len(self.gave_up) < self.size:
            self.gave_up[arrival] += 1
            self._gave_up_count += 1

    def describe(self) -> str:
        return f"in barrier {self.name!r}"

    def explain(self) -> WaitReport:
        came = min(len(self.arrivals) + self._gave_up_count, self.size)
        text = f"waiting {self.describe()}: {came} of {self.size} came"
        if self.gave_up:
            text += f", of whom {self._gave_up_count} gave up waiting"
        if self._missing is None:
            ranks = [arrival.rank for arrival in chain(self.arrivals.values(), self.gave_up)]
            known = [rank for rank in ranks if rank is not None]
            self._missing = RankSet.all_but(known, self.size if len(known) == len(ranks) else 0)
        if missing := self._missing.ranges:
            return WaitReport(f"{text}; missing ranks: {format_ranges(missing)}", missing)
        hosts = (arrival.host for arrival in chain(self.arrivals.values(), self.gave_up.elements()))
        return WaitReport(f"{text}; they are on {listing(hosts, came)}")

    def _remove(self, request: Request) -> _Arrival:
        arrival = self.arrivals.pop(request)
        if arrival.rank is not None:
            del self.hosts_by_rank[arrival.rank]
        if not self.arrivals:
            del self._barriers.open[self.name]
        return arrival


class StandaloneBarriers:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.open: dict[str, StandaloneBarrier] = {}

    def arrive(self, request: Request, name: str, size: int, rank: int | None, host: str) -> None:
        self._context.limits.check("max_job_members", size, "the size of the barrier")
        self._context.limits.check_size(size, "a barrier")
        if rank is not None and rank >= size:
            raise InvalidRequest(f"rank must be from 0 to {size - 1} at size {size}, not {rank}")
        barrier = self.open.get(name) or self.open.setdefault(
            name, StandaloneBarrier(self, name, size, self._context.now)
        )
        if barrier.size != size:
            raise Conflict(f"barrier {name!r} is open with size {barrier.size}, not {size}")
        if rank in barrier.hosts_by_rank:
            raise Conflict(f"rank {rank} is already in barrier {name!r}, from {barrier.hosts_by_rank[rank]}")
        barrier.arrive(request, _Arrival(rank, host))
        if len(barrier.arrivals) == size:
            del self.open[name]
            for each in barrier.arrivals:
                each.commit(OK)

    def fail_all(self, ending: Reply) -> None:
        barriers, self.open = self.open, {}
        for barrier in barriers.values():
            for request in barrier.arrivals:
                request.answer(ending)
