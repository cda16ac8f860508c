"""Why a generation ended, and which of several reports is the first cause."""

from __future__ import annotations

from typing import NamedTuple

from rdzv.protocol.errors import FailureKind, GroupFailed, JobClosed
from rdzv.protocol.framing import Reply
from rdzv.protocol.messages import MemberSpec
from rdzv.protocol.ranges import format_ranges, to_ranges
from rendezvous.core.wording import counted, who

# A death often shows first as errors in its peers. This is how long the real news has to catch up.
MOMENT_SECONDS = 0.1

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

    def with_others(self, alike: list[int], silent: list[int]) -> Cause:
        """`alike` are the ranks that are known to have gone in the same way, and `silent` those that may have."""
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


def closed_with_parent(job_title: str, parent_ending: Reply) -> JobClosed:
    name, message, _ = parent_ending.payload
    return JobClosed(f"{job_title} is over: {message}", name == "GroupFailed", message)
