"""Those who have asked to join and have no seat yet.

A candidate is nothing but a parked request: it goes with its connection and comes back with the retry. So only
connected members can be sealed, and the lobby needs no rows.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from itertools import chain, islice
from typing import TYPE_CHECKING

from rdzv.protocol.messages import JobSpec, MemberSpec
from rdzv.protocol.ranges import format_ranges
from rendezvous.core.rank_set import RankSet
from rendezvous.core.sessions import Holdup, Request, Session, Wait
from rendezvous.core.wording import listing, who

if TYPE_CHECKING:
    from rendezvous.core.membership import Membership


class Candidate(Wait):
    __slots__ = ("_membership", "arrived_at", "conflict", "holder", "profile", "request", "session", "terms")

    def __init__(self, membership: Membership, request: Request, terms: JobSpec, profile: MemberSpec) -> None:
        self._membership = membership
        self.request = request
        self.session = request.session
        self.terms = terms
        self.profile = profile
        self.arrived_at = request.session.context.now
        self.holder: Session | None = None  # who has what it asks for, and may turn out to be dead
        self.conflict = ""  # what to say if the holder is alive

    def describe(self) -> str:
        return "to join"

    def withdraw(self, request: Request) -> None:
        self._membership.withdraw(self, gave_up=False)

    def give_up(self, request: Request) -> None:
        self._membership.withdraw(self, gave_up=True)

    def explain(self) -> Holdup:
        return self._membership.roll_call(self)


class Lobby:
    def __init__(self) -> None:
        self.candidates: dict[str, Candidate] = {}  # by name, in order of arrival
        self.by_requested_rank: dict[int, Candidate] = {}
        self.workers = 0  # the slots of all candidates
        self._newcomers: dict[Candidate, None] = {}  # those who were not in the last generation
        self._claims: dict[Session, dict[Candidate, None]] = {}
        # Members time out one after another. The last should still hear of the first.
        self._gave_up: dict[str, MemberSpec] = {}
        self._last_refusal = ""
        self._missing: _Missing | None = None  # once someone has asked

    def __len__(self) -> int:
        return len(self.candidates)

    def add(self, candidate: Candidate, is_newcomer: bool) -> None:
        profile = candidate.profile
        self.candidates[profile.name] = candidate
        if profile.rank is not None:
            self.by_requested_rank[profile.rank] = candidate
        self.workers += profile.slots
        if is_newcomer:
            self._newcomers[candidate] = None
        if self._gave_up and self._gave_up.pop(profile.name, profile).rank != profile.rank:
            self._missing = None
        if self._missing is not None and not self._missing.take_out(profile):
            self._missing = None

    def claim(self, candidate: Candidate, holder: Session, conflict: str) -> None:
        candidate.holder, candidate.conflict = holder, conflict
        self._claims.setdefault(holder, {})[candidate] = None

    def take_claims_on(self, holder: Session) -> list[Candidate]:
        claimants = list(self._claims.pop(holder, ()))
        for claimant in claimants:
            claimant.holder = None
        return claimants

    def remove(self, candidate: Candidate, gave_up: bool = False) -> None:
        if candidate.holder is not None:
            claimants = self._claims[candidate.holder]
            del claimants[candidate]
            if not claimants:
                del self._claims[candidate.holder]
            return
        profile = candidate.profile
        del self.candidates[profile.name]
        self.workers -= profile.slots
        self._newcomers.pop(candidate, None)
        if profile.rank is not None:
            del self.by_requested_rank[profile.rank]
        if gave_up and len(self._gave_up) < candidate.terms.max_size:
            self._gave_up[profile.name] = profile
        else:
            self._missing = None

    def take(self, names: Collection[str]) -> dict[str, Candidate]:
        """Those who get a seat, in order of arrival."""
        taken = self.candidates
        spares = [name for name in taken if name not in names] if len(names) < len(taken) else []
        self.candidates = {name: taken.pop(name) for name in spares}
        self.by_requested_rank = {
            spare.profile.rank: spare for spare in self.candidates.values() if spare.profile.rank is not None
        }
        self.workers = sum(spare.profile.slots for spare in self.candidates.values())
        self._newcomers = dict.fromkeys(self.candidates.values())
        return taken

    def take_everyone(self) -> list[Candidate]:
        everyone = [*self.candidates.values(), *chain.from_iterable(self._claims.values())]
        self.candidates.clear()
        self.by_requested_rank.clear()
        self._claims.clear()
        self._newcomers.clear()
        self.workers, self._missing = 0, None
        return everyone

    def end_of_last_call(self, terms: JobSpec, last_size: int) -> float:
        """It runs from the arrival that made a group possible, or a larger one than the last. A shrink has none."""
        survivors = len(self) - len(self._newcomers)
        next_size_up = last_size + terms.multiple_of
        size_that_starts_it = terms.smallest if survivors < terms.smallest else next_size_up
        if len(self) < size_that_starts_it:
            return -math.inf
        newcomers_needed = size_that_starts_it - survivors
        return next(islice(self._newcomers, newcomers_needed - 1, None)).arrived_at + terms.last_call

    def note_refusal(self, text: str) -> None:
        self._last_refusal = text

    def forget_past(self) -> None:
        self._gave_up.clear()
        self._last_refusal = ""
        self._missing = None

    def roll_call(self, terms: JobSpec, last_ranks: dict[str, int]) -> tuple[str, Sequence[int]]:
        """Who came, in words, and the ranges of the ranks that are known to be missing."""
        here = (who(candidate.profile) for candidate in self.candidates.values())
        gone = (f"{who(profile)} (gave up waiting)" for profile in self._gave_up.values())
        came, needed = len(self) + len(self._gave_up), terms.smallest
        wanted = needed if terms.min_size == terms.max_size else f"at least {needed}"
        if came < needed or not self._gave_up:
            text = f"{came} of {wanted} members came: {listing(chain(here, gone), came)}"
        else:  # they missed each other, or one keeps trying under new names
            text = f"{len(self)} of {wanted} members are here: {listing(here, len(self))}"
            text += f"; before them: {listing(gone, len(self._gave_up))}"
        if self._missing is None:
            profiles = [*(candidate.profile for candidate in self.candidates.values()), *self._gave_up.values()]
            self._missing = _Missing(profiles, terms, last_ranks)
        if missing := self._missing.ranks.ranges:
            text += f"; missing ranks: {format_ranges(missing)}"
        if self._last_refusal:
            text += f"; turned away: {self._last_refusal}"
        return text, missing


class _Missing:
    """If all who came have requested a rank, the ranks that nobody has. Else those of the last generation."""

    def __init__(self, came: list[MemberSpec], terms: JobSpec, last_ranks: dict[str, int]) -> None:
        self._by_request = all(profile.rank is not None for profile in came)
        self._last_ranks = {} if self._by_request else last_ranks
        size = terms.max_size if self._by_request else len(last_ranks)
        self.ranks = RankSet.all_but(chain.from_iterable(map(self._ranks_of, came)), size)

    def take_out(self, profile: MemberSpec) -> bool:
        """Returns False if the ranks must be worked out afresh."""
        for rank in self._ranks_of(profile):
            self.ranks.discard(rank)
        return profile.rank is not None or not self._by_request

    def _ranks_of(self, profile: MemberSpec) -> list[int]:
        return [rank for rank in (profile.rank, self._last_ranks.get(profile.name)) if rank is not None]
