"""Why a generation ended, and which of several reports is the first cause."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rdzv.protocol.errors import FailureKind, GroupFailed
from rdzv.protocol.messages import MemberSpec
from rdzv.protocol.ranges import format_ranges, to_ranges
from rendezvous.core.base.wording import counted, who

# A death often shows first as errors in its peers. The server waits this long for a report of the death itself.
BETTER_CAUSE_SECONDS = 0.1

_VERBS: dict[FailureKind, str] = {
    "died": "died",
    "raised": "failed",
    "aborted": "aborted",
    "left": "left",
    "resize": "asked for a new generation",
}


class Cause(NamedTuple):
    rank: int
    kind: FailureKind
    reason: str
    at: float
    detail: str = ""

    def outranks(self, other: Cause) -> bool:
        return (self.kind != "died", self.at) < (other.kind != "died", other.at)

    @property
    def spends_restart(self) -> bool:
        return self.kind not in ("left", "resize")

    def with_others(self, gone: Mapping[int, FailureKind], silent_ranks: Iterable[int]) -> Cause:
        """Adds the members that went at the same time, or may have. A lost rack must not look like one bad host."""
        alike = [rank for rank, kind in gone.items() if kind == self.kind and rank != self.rank]
        silent = [rank for rank in silent_ranks if rank not in gone] if self.kind == "died" else []
        clauses = [
            f"{counted(len(ranks), 'other member')} {fate} at the same time "
            f"(rank{'s' * (len(ranks) > 1)} {format_ranges(to_ranges(sorted(ranks)))})"
            for ranks, fate in ((alike, _VERBS[self.kind]), (silent, "fell out of touch"))
            if ranks
        ]
        return self._replace(reason="; ".join(filter(None, [self.reason, *clauses])))

    def describe(self, culprit: MemberSpec) -> str:
        text = f"rank {self.rank} ({who(culprit)}) {_VERBS[self.kind]}"
        return f"{text}: {self.reason}" if self.reason else text

    def as_error(self, job_title: str, generation: int, culprit: MemberSpec) -> GroupFailed:
        message = f"generation {generation} of {job_title} ended: {self.describe(culprit)}"
        return GroupFailed(
            message, self.rank, culprit.name, culprit.host, self.kind, self.reason, self.detail, generation
        )
