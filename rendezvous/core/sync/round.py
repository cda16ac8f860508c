"""One round of a barrier or a collective: a counter plus a flag.

The counter is the set of absent ranks. The flag is the reply that the release leaves on each member's lane, where a
member that timed out or reconnected finds it. So a round is forgotten as soon as it is released, and a job may use any
number of names.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple, Protocol

from rdzv.protocol.errors import Absentee, Error
from rdzv.protocol.ranges import format_ranges
from rendezvous.core.base.rank_set import RankSet
from rendezvous.core.base.requests import Reply, Wait, WaitReport
from rendezvous.core.base.wording import DETAILED_MEMBERS, describe_absentees, rank_noun
from rendezvous.core.sessions.session import LaneRequest
from rendezvous.core.sync.collectives import Collective


class RoundKey(NamedTuple):
    kind: str  # "barrier", "collective" or "exit"
    name: str = ""
    ranges: tuple[int, ...] = ()  # empty for all ranks


COLLECTIVE, EXIT = RoundKey("collective"), RoundKey("exit")


class Roster(Protocol):
    """What rounds need to know of their generation's members."""

    size: int

    @property
    def of_agents(self) -> bool: ...
    def absentee(self, rank: int) -> Absentee: ...
    def note_late(self, rank: int, seconds: float) -> None: ...
    def why_not_finished(self) -> str: ...


class Round(Wait):
    outlasts_caller = True

    def __init__(self, roster: Roster, key: RoundKey, collective: Collective | None, now: float) -> None:
        self._roster = roster
        self.key = key
        self.collective = collective
        self.absent = RankSet(key.ranges or (0, roster.size))
        self.size = self.absent.count
        self.requests: dict[tuple[int, int], LaneRequest] = {}  # by rank and lane
        self.parts: dict[int, Sequence[bytes]] = {}
        self.refusal: Error | None = None  # once set, every member gets it, also those still to come
        self.charged_bytes = 0
        self.opened_at = now
        self.half_full_at = math.inf

    def arrive(self, rank: int, request: LaneRequest, parts: Sequence[bytes] = ()) -> None:
        self.absent.discard(rank)
        self.requests[rank, request.lane] = request
        if parts:
            self.parts[rank] = parts
        request.wait = self

    def commit_all(self, reply: Reply) -> None:
        for request in self.requests.values():
            request.commit(reply)
        self.requests.clear()

    def describe(self) -> str:
        if self.collective is not None:
            return f"in {self.collective.describe()}"
        if self.key == EXIT:
            return "in the exit barrier"
        subset = f" of ranks {format_ranges(self.key.ranges)}" if self.key.ranges else ""
        return f"in barrier {self.key.name!r}{subset}"

    def explain(self) -> WaitReport:
        if not self.absent:
            return WaitReport(f"waiting {self.describe()}: all have arrived, but {self._roster.why_not_finished()}")
        ranges = self.absent.ranges
        absent = list(map(self._roster.absentee, islice(self.absent, DETAILED_MEMBERS)))
        return WaitReport(
            f"waiting {self.describe()}: {self.size - len(self.absent)} of {self.size} have arrived, "
            f"missing {rank_noun(self._roster.of_agents)}{'s' * (len(absent) > 1)} {format_ranges(ranges)}:"
            + describe_absentees(absent, len(self.absent), self._roster.of_agents),
            ranges,
            absent,
        )
