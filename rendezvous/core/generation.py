"""One sealed membership of a job, from its seal until it has finished or failed.

A generation is live, then perhaps failing, then ended. While it is failing, a failure is known but a better
cause may still come, and its requests are held so that it changes nothing.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Collection
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING

from rdzv.protocol.errors import Absentee, FailureKind, LimitError
from rdzv.protocol.framing import Reply
from rdzv.protocol.messages import Member as MemberRow
from rdzv.protocol.messages import MemberSpec
from rdzv.protocol.ranges import format_ranges, to_ranges
from rendezvous.core.alarms import Alarm
from rendezvous.core.batch import Path
from rendezvous.core.causes import MOMENT_SECONDS, Cause
from rendezvous.core.limits import Account
from rendezvous.core.pmi import Pmi
from rendezvous.core.rounds import Rounds
from rendezvous.core.sessions import Request, Session, Wait
from rendezvous.core.store_requests import StoreRequests

if TYPE_CHECKING:
    from rendezvous.core.membership import Membership

_MEMBER_ROW_BYTES = 32
_SUSPECT_SECONDS = 2.0


class Member:
    __slots__ = ("generation", "profile", "rank", "session", "stayed")

    def __init__(self, generation: Generation, rank: int, session: Session, profile: MemberSpec, stayed: bool) -> None:
        self.generation = generation
        self.rank = rank
        self.session = session
        self.profile = profile
        self.stayed = stayed

    def save(self) -> None:
        if self.generation.context.keeps_rows:
            row = (self.session.id, self.profile, self.stayed, self.session.member is self)
            self.generation.context.save((*self.generation.path, "member", self.rank), row)

    def as_absentee(self) -> Absentee:
        silent_seconds = round(self.generation.context.now - self.session.heard_at, 3)
        return Absentee(self.rank, self.profile.name, self.profile.host, silent_seconds, self.session.activity())


class _AwaitingCause(Wait):
    def describe(self) -> str:
        return "for the first cause of the group's failure"


_AWAITING_CAUSE = _AwaitingCause()


class Generation:
    def __init__(self, membership: Membership, number: int, size: int) -> None:
        job = membership.job
        reserve = job.lanes.reserve = job.context.limits.reserve_for(size)
        self._membership = membership
        self.context = job.context
        self.number = number
        self.lateness = membership.lateness
        self.path: Path = (*job.path, "generation")
        self.members: list[Member] = []
        self.store = StoreRequests(job.context, (*self.path, "store"), job.account, job.waits, reserve)
        self.rounds = Rounds(self, job.account, size)
        self.pmi = Pmi(self, Account(job.account, reserve=reserve))
        self.cause: Cause | None = None
        self.gone: dict[int, FailureKind] = {}  # the ranks that have been reported to have died or left
        self.closes_job = False  # someone aborted for good
        self.live = True  # until it has a cause, or has ended
        self.ended = False
        self._away: dict[int, float] = {}  # ranks within their reconnect grace, and since when, oldest first
        self._moment_ends_at = 0.0
        self._alarm = Alarm(self._announce_when_sure)
        self._suspect: Cause | None = None
        self._suspect_alarm = Alarm(self._report_suspect)
        self._members_reply: Reply | None = None

    @property
    def world_size(self) -> int:
        return self._slot_ends[-1]

    @cached_property
    def _slot_ends(self) -> list[int]:
        return list(accumulate(member.profile.slots for member in self.members))

    def member_of(self, worker_rank: int) -> int:
        return bisect_right(self._slot_ends, worker_rank)

    def save(self) -> None:
        self.context.save(self.path, (self.number, self.cause, self.closes_job, self.ended, self._suspect))

    def hold(self, request: Request) -> None:
        request.wait = _AWAITING_CAUSE

    def list_members(self, request: Request) -> None:
        if self._members_reply is None:
            rows = [
                MemberRow(m.rank, (p := m.profile).name, p.host, p.address or "", m.stayed, p.slots, p.role)
                for m in self.members
            ]
            size = sum(_MEMBER_ROW_BYTES + len(f"{r.name}{r.host}{r.address}{r.role}".encode()) for r in rows)
            try:
                self.context.limits.check("max_frame_bytes", size, "the size of the member list")
                self._members_reply = Reply("ok", rows, size)
            except LimitError as error:
                self._members_reply = Reply.of_error(error)
        request.answer(self._members_reply)

    def close(self, request: Request, member: Member) -> None:
        if not self.rounds.close(request, member).absent:
            self._finish_when_all_are_here()

    def disconnected(self, member: Member) -> None:
        self._away[member.rank] = self.context.now

    def accounted_for(self, member: Member) -> None:
        """The member is back, or known to be gone."""
        if self._away.pop(member.rank, None) is not None:
            self._finish_when_all_are_here()
            self._announce_when_sure()

    def report(self, cause: Cause, final: bool = False) -> None:
        if self.ended:
            return
        if cause.kind in ("died", "left") and cause.rank not in self.gone:
            self.gone[cause.rank] = cause.kind
            self.context.save((*self.path, "gone", cause.rank), (cause.kind,))
        if self._suspect is not None and not cause.outranks(self._suspect):
            its_own_agent = cause.rank == self._suspect.rank
            cause = self._suspect._replace(detail=self._suspect.detail or (cause.detail if its_own_agent else ""))
        if self.cause is None:
            self._moment_ends_at = self.context.now + MOMENT_SECONDS
            self.context.alarms.set(self._alarm, self._moment_ends_at)
        before = self.cause, self.closes_job
        if self.cause is None or cause.outranks(self.cause):
            self.cause, self.live = cause, False
        self.closes_job |= final
        if (self.cause, self.closes_job) != before:  # every member may report, and a cause may be long
            self.save()

    def with_others(self, cause: Cause) -> Cause:
        """The cause, with a word of those that went at the same time. A lost rack must not look like one bad host."""
        alike = [rank for rank, kind in self.gone.items() if kind == cause.kind and rank != cause.rank]
        seated = self._membership.seated.values() if cause.kind == "died" else ()
        silent = [m.rank for m in seated if m.session.is_silent and m.rank not in self.gone]
        return cause.with_others(alike, silent)

    def suspect(self, cause: Cause | None) -> None:
        """A worker has raised in the workers' own job. It gets a little time to exit, or with None has recovered."""
        if cause != self._suspect:
            self._suspect = cause
            self.save()
        self.context.alarms.cancel(self._suspect_alarm)
        if cause is not None:
            self.context.alarms.set(self._suspect_alarm, self.context.now + _SUSPECT_SECONDS)

    def agent_of(self, worker: MemberSpec) -> int:
        """The rank of the member that started this worker."""
        if worker.rank is not None and worker.rank < self.world_size:
            return self.member_of(worker.rank)
        return next((member.rank for member in self.members if member.profile.host == worker.host), 0)

    def announce(self) -> None:
        """Settle on the best cause so far."""
        if self.cause is not None and not self.ended:
            self._membership.generation_failed(self, self.cause)

    def end(self, ending: Reply, already_told: Collection[Session] = ()) -> None:
        """Give `ending` to every member and to every request that waits, and free what the generation held."""
        self.live, self.ended = False, True
        self.context.alarms.cancel(self._alarm)
        self.suspect(None)
        event = ended_event(self.number, ending)
        for member in self.members if len(already_told) < len(self.members) else ():
            if member.session not in already_told:
                member.session.send(event)
        self.store.clear(ending)
        self.pmi.clear(ending)
        for session in self._membership.job.sessions:
            for request in session.lanes.values():
                if request.wait is not None and request.generation == self.number:
                    request.answer(ending)
        self.rounds.clear()
        self._members_reply = None
        self._away.clear()
        self.save()

    def describe_doubt(self) -> str:
        if self.cause is not None:
            return "the group is failing"
        return f"the connection to rank {format_ranges(to_ranges(sorted(self._away)))} is down"

    def _finish_when_all_are_here(self) -> None:
        # One who arrived and then lost its connection may be dead, and then nobody may report success.
        exit_round = self.rounds.exit
        if self.live and exit_round is not None and not exit_round.absent and not self._away:
            self._membership.generation_finished(self, list(exit_round.requests.values()))

    def _report_suspect(self) -> None:
        if self._suspect is not None:
            self.report(self._suspect)

    def _announce_when_sure(self) -> None:
        if self.context.now < self._moment_ends_at:
            return
        away_longest_since = next(iter(self._away.values()), None)
        if away_longest_since is None or away_longest_since > self._moment_ends_at:
            self.announce()


def ended_event(generation: int, ending: Reply) -> Reply:
    return Reply("ended", (generation, ending.payload))
