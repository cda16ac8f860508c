"""The sessions that have asked to join and have no seat in the next generation yet.

A candidate is only a parked request: it is gone when its connection is, and comes back with the retry. So only
connected members can be sealed, and the queue needs no rows.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from itertools import chain, islice
from typing import NamedTuple, Protocol

from rdzv.protocol.errors import Conflict
from rdzv.protocol.messages import JobSpec, Launch, MemberSpec, Policy
from rdzv.protocol.ranges import format_ranges
from rendezvous.core.base.rank_set import RankSet
from rendezvous.core.base.requests import Request, Wait, WaitReport
from rendezvous.core.base.wording import listing, rank_noun, who
from rendezvous.core.sessions.session import LaneRequest, Session


class Blocker(NamedTuple):
    """A session that holds what a candidate asks for, and may turn out to be dead."""

    session: Session
    conflict: Conflict  # what the candidate is told if the session is alive


class Seater(Protocol):
    """The membership that a candidate waits on."""

    def withdraw(self, candidate: Candidate, timed_out: bool) -> None: ...
    def explain(self, candidate: Candidate) -> WaitReport: ...


class Candidate(Wait):
    """A join, with what it says. Only an agent's first has a `launch`."""

    __slots__ = ("arrived_at", "blocker", "job_spec", "launch", "policy", "request", "seater", "session", "spec")
    arrived_at: float
    seater: Seater

    def __init__(
        self, request: LaneRequest, job_spec: JobSpec, spec: MemberSpec, policy: Policy | None, launch: Launch | None
    ) -> None:
        self.request, self.session = request, request.session
        self.job_spec, self.spec = job_spec, spec
        self.policy, self.launch = policy, launch
        self.blocker: Blocker | None = None

    def withdraw(self, request: Request) -> None:
        self.seater.withdraw(self, timed_out=False)

    def time_out(self, request: Request) -> None:
        self.seater.withdraw(self, timed_out=True)

    def explain(self) -> WaitReport:
        return self.seater.explain(self)

    def describe(self) -> str:
        return "to join"


class JoinQueue:
    def __init__(self) -> None:
        self.by_session: dict[Session, Candidate] = {}  # all; the other indexes omit blocked and cordoned ones
        self.by_name: dict[str, Candidate] = {}  # in order of arrival
        self.by_requested_rank: dict[int, Candidate] = {}
        self.cordoned: dict[Candidate, None] = {}
        self.workers = 0  # the sum of their slots
        self.meant_as_spares: set[str] = set()  # the names of those in `by_name`
        self._newcomers: dict[Candidate, None] = {}  # those who were not in the last generation
        self._blocked_by: dict[Session, dict[Candidate, None]] = {}
        self.timed_out: dict[str, MemberSpec] = {}  # so that later timeouts do not call these missing
        self.last_conflict = ""
        self._missing: _MissingRanks | None = None  # made on demand

    def __len__(self) -> int:
        return len(self.by_name)

    def add(self, candidate: Candidate, is_newcomer: bool) -> None:
        spec = candidate.spec
        self.by_name[spec.name] = self.by_session[candidate.session] = candidate
        if spec.rank is not None:
            self.by_requested_rank[spec.rank] = candidate
        self.workers += spec.slots
        if candidate.launch is not None and candidate.launch.is_spare:
            self.meant_as_spares.add(spec.name)
        if is_newcomer:
            self._newcomers[candidate] = None
        if self.timed_out and self.timed_out.pop(spec.name, spec).rank != spec.rank:
            self._missing = None
        if self._missing is not None and not self._missing.take_out(spec):
            self._missing = None

    def add_blocked(self, candidate: Candidate, blocker: Blocker) -> None:
        self.by_session[candidate.session], candidate.blocker = candidate, blocker
        self._blocked_by.setdefault(blocker.session, {})[candidate] = None

    def add_cordoned(self, candidate: Candidate) -> None:
        self.by_session[candidate.session], self.cordoned[candidate] = candidate, None

    def remove(self, candidate: Candidate, timed_out: bool) -> None:
        del self.by_session[candidate.session]
        if candidate in self.cordoned:
            del self.cordoned[candidate]
            return
        if candidate.blocker is not None:
            blocked = self._blocked_by[candidate.blocker.session]
            del blocked[candidate]
            if not blocked:
                del self._blocked_by[candidate.blocker.session]
            return
        spec = candidate.spec
        del self.by_name[spec.name]
        self.workers -= spec.slots
        self.meant_as_spares.discard(spec.name)
        self._newcomers.pop(candidate, None)
        if spec.rank is not None:
            del self.by_requested_rank[spec.rank]
        if timed_out and len(self.timed_out) < candidate.job_spec.max_size:
            self.timed_out[spec.name] = spec
        else:
            self._missing = None

    def take_blocked_by(self, session: Session) -> list[tuple[Candidate, Conflict]]:
        """Each with its conflict."""
        taken = [(each, each.blocker.conflict) for each in self._blocked_by.pop(session, ()) if each.blocker]
        for candidate, _ in taken:
            del self.by_session[candidate.session]
            candidate.blocker = None
        return taken

    def take(self, names: Collection[str]) -> dict[str, Candidate]:
        """Those who get a seat, in order of arrival. The rest stay as spares."""
        taken = self.by_name
        spare_names = [name for name in taken if name not in names] if len(names) < len(taken) else []
        self.by_name = {name: taken.pop(name) for name in spare_names}
        spares = self.by_name.values()
        self.by_session = {each.session: each for each in chain(spares, self.cordoned, *self._blocked_by.values())}
        self.by_requested_rank = {each.spec.rank: each for each in spares if each.spec.rank is not None}
        self.workers = sum(each.spec.slots for each in spares)
        self.meant_as_spares &= self.by_name.keys()
        self._newcomers = dict.fromkeys(spares)
        return taken

    def take_all(self) -> list[Candidate]:
        everyone = list(self.by_session.values())
        self.by_session, self.by_name, self.by_requested_rank, self._blocked_by, self._newcomers = {}, {}, {}, {}, {}
        self.cordoned, self.meant_as_spares, self.workers, self._missing = {}, set(), 0, None
        return everyone

    def end_of_last_call(self, job_spec: JobSpec, last_size: int) -> float:
        """It runs from the arrival that made a group possible, or a larger one than the last. A shrink has none."""
        survivors = len(self) - len(self._newcomers)
        next_size_up = last_size + job_spec.multiple_of
        size_that_starts_it = job_spec.smallest if survivors < job_spec.smallest else next_size_up
        if len(self) < size_that_starts_it:
            return -math.inf
        newcomers_needed = size_that_starts_it - survivors
        return next(islice(self._newcomers, newcomers_needed - 1, None)).arrived_at + job_spec.last_call

    def forget_past(self) -> None:
        self.timed_out.clear()
        self.last_conflict = ""
        self._missing = None

    def describe(self, job_spec: JobSpec, last_ranks: dict[str, int], of_agents: bool) -> tuple[str, Sequence[int]]:
        """Who came, in words, and the ranges of the ranks that are known to be missing."""
        here = (who(candidate.spec) for candidate in self.by_name.values())
        gone = (f"{who(spec)} (gave up waiting)" for spec in self.timed_out.values())
        came, needed = len(self) + len(self.timed_out), job_spec.smallest
        wanted = (
            f"{'at least ' * (job_spec.min_size < job_spec.max_size)}{needed} {'hosts' if of_agents else 'members'}"
        )
        if came < needed or not self.timed_out:
            text = f"{came} of {wanted} came: {listing(chain(here, gone), came)}"
        else:  # they missed each other, or one keeps trying under new names
            text = f"{len(self)} of {wanted} are here: {listing(here, len(self))}"
            text += f"; before them: {listing(gone, len(self.timed_out))}"
        if self._missing is None:
            specs = [*(candidate.spec for candidate in self.by_name.values()), *self.timed_out.values()]
            self._missing = _MissingRanks(specs, job_spec, last_ranks)
        if missing := self._missing.ranks.ranges:
            text += f"; missing {rank_noun(of_agents)}s: {format_ranges(missing)}"
        if self.cordoned:
            text += f"; cordoned: {listing((who(each.spec) for each in self.cordoned), len(self.cordoned))}"
        if self.last_conflict:
            text += f"; turned away: {self.last_conflict}"
        return text, missing


class _MissingRanks:
    """If all who came have requested a rank, the ranks that nobody has. Else those of the last generation."""

    def __init__(self, came: list[MemberSpec], job_spec: JobSpec, last_ranks: dict[str, int]) -> None:
        self._by_request = all(spec.rank is not None for spec in came)
        self._last_ranks = {} if self._by_request else last_ranks
        size = job_spec.max_size if self._by_request else len(last_ranks)
        self.ranks = RankSet.all_but(chain.from_iterable(map(self._ranks_of, came)), size)

    def take_out(self, spec: MemberSpec) -> bool:
        """Returns False if the ranks must be worked out afresh."""
        for rank in self._ranks_of(spec):
            self.ranks.discard(rank)
        return spec.rank is not None or not self._by_request

    def _ranks_of(self, spec: MemberSpec) -> list[int]:
        return [rank for rank in (spec.rank, self._last_ranks.get(spec.name)) if rank is not None]
