"""Why a generation ended, and which of several reports is the first cause."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from rdzv.protocol.errors import PLANNED_KINDS, FailureKind, GroupFailed, Symptom
from rdzv.protocol.messages import REASON_LENGTH_MAX, Fault, MemberSpec
from rdzv.protocol.ranges import format_ranges, to_ranges
from rendezvous.core.base.wording import counted, rank_noun, seated

# A death often shows first as errors in its peers. The server waits this long for a report of the death itself.
BETTER_CAUSE_SECONDS = 0.1
SAME_ERROR_SECONDS = 1.0  # And this long for another host with the same error, since processes are slow to exit.

_ROOT_KINDS = ("died", "hung")  # these cause the other kinds in a member's peers
_VERBS: dict[FailureKind, str] = {
    "died": "died",
    "raised": "failed",
    "aborted": "aborted",
    "left": "left",
    "resize": "asked for a new generation",
    "hung": "hung",
}


class Cause(NamedTuple):
    """A `Fault` with its place and time. It is stored as it is, so a new field goes last and has a default."""

    rank: int  # -1 for a hang with no suspect, a fault that hosts share, and an operator's restart
    kind: FailureKind
    reason: str
    at: float
    detail: str = ""
    symptom: Symptom | None = None
    signature: str = ""

    @classmethod
    def of(cls, rank: int, fault: Fault, at: float) -> Cause:
        if fault.symptom == "lost_server":  # Nobody knows whether the member was cut off, or the server's host froze.
            return cls(-1, fault.kind, fault.reason, at)
        return cls(rank=rank, at=at, **fault._asdict())

    def outranks(self, other: Cause) -> bool:
        return (self.kind not in _ROOT_KINDS, self.at) < (other.kind not in _ROOT_KINDS, other.at)

    @property
    def spends_restart(self) -> bool:
        return self.kind not in PLANNED_KINDS

    def with_others(self, gone: Mapping[int, FailureKind], silent_ranks: Iterable[int], of_agents: bool) -> Cause:
        """Adds the members that went at the same time, or may have. A lost rack must not look like one bad host."""
        alike = [rank for rank, kind in gone.items() if kind == self.kind and rank != self.rank]
        silent = [rank for rank in silent_ranks if rank not in gone] if self.kind == "died" else []
        clauses = [
            f"{counted(len(ranks), 'other host' if of_agents else 'other member')} {fate} at the same time "
            f"({rank_noun(of_agents)}{'s' * (len(ranks) > 1)} {format_ranges(to_ranges(sorted(ranks)))})"
            for ranks, fate in ((alike, _VERBS[self.kind]), (silent, "fell out of touch"))
            if ranks
        ]
        return self._replace(reason="; ".join(filter(None, [self.reason, *clauses])))

    def shared(self, why: str, first: MemberSpec) -> Cause:
        """The host that was first is still named, since its log has the error."""
        told = self.reason if self.kind == "hung" else self.describe(first)
        return self._replace(rank=-1, reason=f"no host is at fault, as {why}; {told}"[:REASON_LENGTH_MAX])

    def describe(self, culprit: MemberSpec) -> str:
        if self.rank < 0 and self.kind != "hung":
            return self.reason
        # A hang names its own rank. What died on an agent's host may be just one worker.
        subject = "it" if self.kind == "hung" else seated(self.rank, culprit, culprit.is_agent)
        text = f"{subject} {'failed' if culprit.is_agent and self.kind == 'died' else _VERBS[self.kind]}"
        return f"{text}: {self.reason}" if self.reason else text

    def as_error(self, job_title: str, generation: int, culprit: MemberSpec) -> GroupFailed:
        message = f"generation {generation} of {job_title} ended: {self.describe(culprit)}"
        name, host = (culprit.name, culprit.host) if self.rank >= 0 else ("", "")
        return GroupFailed(
            message, self.rank, name, host, self.kind, self.reason, self.detail, generation, self.symptom
        )
