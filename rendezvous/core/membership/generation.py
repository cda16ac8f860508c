"""One sealed membership of a job, from its seal until it has finished or failed.

A generation is live, then perhaps failing, then ended. While it is failing, a failure is known but a better
cause may still come, and its requests are held so that they change nothing.
"""

from __future__ import annotations

import heapq
import math
from bisect import bisect_right
from collections.abc import Collection, Container, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple, Protocol

from rdzv.protocol.errors import PLANNED_KINDS, Absentee, FailureKind, GroupFailed, JobClosed, LimitError
from rdzv.protocol.messages import Fault, MemberSpec
from rdzv.protocol.messages import Member as ListedMember
from rdzv.protocol.ranges import format_ranges, to_ranges
from rendezvous.core.base.context import JobScope
from rendezvous.core.base.requests import Reply, Request, WaitList, WaitReport
from rendezvous.core.base.timers import Timer
from rendezvous.core.base.wording import rank_noun
from rendezvous.core.kv.service import KeyValueService
from rendezvous.core.kv.store import StoreRecorder
from rendezvous.core.membership.causes import BETTER_CAUSE_SECONDS, SAME_ERROR_SECONDS, Cause
from rendezvous.core.sessions.session import LaneRequest, Session
from rendezvous.core.sync.rounds import RoundRecorder, Rounds

Ending = GroupFailed | JobClosed  # JobClosed for a generation that finished

_LISTED_MEMBER_BYTES = 32
_WORKER_EXIT_SECONDS = 2.0


class Lateness:
    """How often, and for how long, each member has kept the others waiting in a barrier. This is not stored."""

    def __init__(self) -> None:
        self._records: dict[str, tuple[int, float]] = {}  # by name, since a rank can change

    def note(self, name: str, seconds: float) -> None:
        times, total = self._records.get(name, (0, 0.0))
        self._records[name] = times + 1, total + seconds

    def keep_only(self, names: Container[str]) -> None:
        self._records = {name: record for name, record in self._records.items() if name in names}

    def worst(self, count: int) -> list[tuple[str, tuple[int, float]]]:
        return heapq.nlargest(count, self._records.items(), key=lambda item: item[1])


@dataclass(slots=True, eq=False, repr=False)
class Member:
    generation: Generation
    rank: int
    session: Session
    spec: MemberSpec
    stayed: bool  # whether its session was in the generation before

    def report(self, fault: Fault, final: bool = False) -> None:
        self.generation.report(Cause.of(self.rank, fault, self.generation.context.now), final)


class GenerationRecorder:
    store, process_manager_store, rounds = StoreRecorder(), StoreRecorder(), RoundRecorder()

    def sealed(self, generation: Generation) -> None: ...
    def changed(self, generation: Generation) -> None: ...
    def member_gone(self, rank: int, kind: FailureKind) -> None: ...
    def member_unseated(self, member: Member) -> None: ...
    def dropped(self) -> None: ...


class GenerationOwner(Protocol):
    """The job. It decides what follows a generation, and calls `end`."""

    lateness: Lateness

    def is_reviewing(self, cause: Cause) -> bool: ...
    def generation_failed(self, generation: Generation, cause: Cause) -> None: ...
    def generation_finished(self, generation: Generation, closers: list[LaneRequest]) -> None: ...


class ProcessManagerWait(NamedTuple):
    report: WaitReport
    opened_at: float


class ProcessManager(Protocol):
    def open_wait(self) -> ProcessManagerWait | None: ...
    def clear(self, ending: Reply) -> None: ...


class Generation:
    def __init__(
        self, job: JobScope, owner: GenerationOwner, recorder: GenerationRecorder, number: int, size: int
    ) -> None:
        self.job = job
        self.context = job.context
        self._owner = owner
        self.recorder = recorder
        self.number = number
        self.size = size
        self.members: list[Member] = []  # by rank
        self.reserve = job.context.limits.reserve_for(size)
        self.kv = KeyValueService(job, recorder.store, self.reserve)
        self.rounds = Rounds(job, self, recorder.rounds)
        self.process_manager: ProcessManager | None = None  # for MPI, once a worker has asked for one
        self.waiting = 0  # how many newcomers could be admitted, as the members were last told

        self.live = True  # until it has a cause, or has ended
        self.ended = False
        self.cause: Cause | None = None
        self.worker_cause: Cause | None = None  # see `expect_worker_exit`
        self.closes_job = False  # whether a member has aborted for good
        self.is_last = False  # whether it has ended in a way that the job must not restart from
        self.exit_code: int | None = None  # a worker's that closes the job; it is announced at once, so it needs no row
        self.gone: dict[int, FailureKind] = {}  # the ranks that have been reported to have died or left
        self._signatures: dict[str, str] = {}  # of the first error that each host has reported
        self.held = WaitList("for the first cause of the group's failure")
        self._away: dict[int, float] = {}  # ranks within their reconnect grace, and since when, oldest first
        self._reports_close_at = 0.0
        self._announce_timer = Timer(self.announce_when_sure)
        self._worker_timer = Timer(self._report_worker_cause)
        self._member_list: Reply | None = None

    # Its members

    @property
    def of_agents(self) -> bool:
        return any(member.spec.is_agent for member in self.members[:1])

    @property
    def world_size(self) -> int:
        return self._slot_ends[-1]

    @cached_property
    def _slot_ends(self) -> list[int]:
        return list(accumulate(member.spec.slots for member in self.members))

    def worker_ranks(self, rank: int) -> range:
        return range(self._slot_ends[rank] - self.members[rank].spec.slots, self._slot_ends[rank])

    def member_of(self, worker_rank: int) -> int:
        return bisect_right(self._slot_ends, worker_rank)

    def agent_of(self, worker: MemberSpec) -> int:
        """The rank of the member that started this worker."""
        if worker.rank is not None and worker.rank < self.world_size:
            return self.member_of(worker.rank)
        return next((member.rank for member in self.members if member.spec.host == worker.host), 0)

    def absentee(self, rank: int) -> Absentee:
        spec, session = self.members[rank].spec, self.members[rank].session
        return Absentee(rank, spec.name, spec.host, round(self.context.now - session.heard_at, 3), session.activity())

    def note_late(self, rank: int, seconds: float) -> None:
        self._owner.lateness.note(self.members[rank].spec.name, seconds)

    def list_members(self, request: Request) -> None:
        if self._member_list is None:
            rows = [
                ListedMember(
                    m.rank, (spec := m.spec).name, spec.host, spec.address or "", m.stayed, spec.slots, spec.role
                )
                for m in self.members
            ]
            size = sum(_LISTED_MEMBER_BYTES + len(f"{r.name}{r.host}{r.address}{r.role}".encode()) for r in rows)
            try:
                self.context.limits.check("max_frame_bytes", size, "the size of the member list")
                self._member_list = Reply("ok", rows, size)
            except LimitError as error:
                self._member_list = Reply.of_error(error)
        request.answer(self._member_list)

    def waiting_event(self) -> Reply:
        return Reply("waiting", (self.number, self.waiting))

    def disconnected(self, member: Member) -> None:
        if not self.has_finished(member):
            self._away[member.rank] = self.context.now

    def accounted_for(self, member: Member) -> None:
        """The member is back, or known to be gone."""
        if self._away.pop(member.rank, None) is not None:
            self._finish_when_all_are_here()
            self.announce_when_sure()

    # Finishing

    def close(self, request: LaneRequest, member: Member) -> None:
        if not self.rounds.close(request, member.rank).absent.count:
            self._finish_when_all_are_here()

    def has_finished(self, member: Member) -> bool:
        """An agent arrives in the exit barrier when its workers have exited, so losing it then loses no work."""
        return member.spec.is_agent and self.rounds.is_closing(member.rank)

    def why_not_finished(self) -> str:
        if self.cause is not None:
            return "the group is failing"
        return f"the connection to {rank_noun(self.of_agents)} {format_ranges(to_ranges(sorted(self._away)))} is down"

    def _finish_when_all_are_here(self) -> None:
        # A member that arrived and then lost its connection may be dead, and then nobody may report success.
        exit_round = self.rounds.exit
        if self.live and exit_round is not None and not exit_round.absent and not self._away:
            self._owner.generation_finished(self, list(exit_round.requests.values()))

    # Failing

    def report(self, cause: Cause, final: bool = False) -> None:
        """Offer a first cause. The best of those that come within a moment is announced."""
        if self.ended:
            return
        if cause.kind in ("died", "left") and cause.rank not in self.gone:
            self.gone[cause.rank] = cause.kind
            self.recorder.member_gone(cause.rank, cause.kind)
        if cause.signature and cause.rank >= 0:
            self._signatures.setdefault(self._host_of(cause), cause.signature)
        if (worker := self.worker_cause) is not None and not cause.outranks(worker):
            cause = worker._replace(detail=worker.detail or (cause.detail if cause.rank == worker.rank else ""))
        if self.cause is None:
            self._reports_close_at = self.context.now + BETTER_CAUSE_SECONDS
            self.context.timers.set(self._announce_timer, self._reports_close_at)
        before = self.cause, self.closes_job
        if self.cause is None or cause.outranks(self.cause):
            self.cause, self.live = cause, False
        if self.worker_cause is not None and self.cause.at == self.worker_cause.at:  # Only its agent signs it.
            self.cause = self.cause._replace(
                signature=self._signatures.get(self._host_of(self.cause), self.cause.signature)
            )
        self.closes_job |= final
        if (self.cause, self.closes_job) != before:  # every member may report, and a cause may be long
            self.recorder.changed(self)
        if self.context.now >= self._reports_close_at and not self._away:  # It may have been waiting for just this.
            self.context.timers.set(self._announce_timer, self.context.now)

    def other_host_with(self, cause: Cause) -> str | None:
        """One that has reported the same error."""
        own = self._host_of(cause)
        return next((host for host, each in self._signatures.items() if each == cause.signature and host != own), None)

    def replace_cause(self, cause: Cause) -> None:
        """For a generation that is failing, once it is known who is behind the failure that was reported."""
        self.cause = cause
        self.recorder.changed(self)

    def expect_worker_exit(self, cause: Cause | None) -> None:
        """A worker has raised in the workers' job. It gets a little time to exit. None means they recovered."""
        if cause != self.worker_cause:
            self.worker_cause = cause
            self.recorder.changed(self)
        self.context.timers.cancel(self._worker_timer)
        if cause is not None:
            self.context.timers.set(self._worker_timer, self.context.now + _WORKER_EXIT_SECONDS)

    def announce(self) -> None:
        """Settle on the best cause so far."""
        if self.cause is not None and not self.ended:
            self._owner.generation_failed(self, self.cause)

    def announce_when_sure(self) -> None:
        """A member whose connection was down when reports closed may have died, which would be the better cause."""
        if self.cause is None or self.ended or self.context.now < self._reports_close_at:
            return
        due = self._reports_close_at - BETTER_CAUSE_SECONDS + SAME_ERROR_SECONDS
        if self.context.now < due and self._may_be_shared(self.cause):
            self.context.timers.set(self._announce_timer, due)
            return
        away_longest_since = next(iter(self._away.values()), None)
        is_sure = away_longest_since is None or away_longest_since > self._reports_close_at
        if is_sure and not self._owner.is_reviewing(self.cause):
            self.announce()

    def _host_of(self, cause: Cause) -> str:
        return self.members[cause.rank].spec.host.casefold()

    def _may_be_shared(self, cause: Cause) -> bool:
        is_yet_unsigned = self.worker_cause is not None and self._signatures and cause.at == self.worker_cause.at
        if not (cause.signature or is_yet_unsigned) or cause.kind == "hung" or self.other_host_with(cause):
            return False
        return any(member.spec.host.casefold() not in self._signatures for member in self.members)

    def _report_worker_cause(self) -> None:
        if self.worker_cause is not None:
            self.report(self.worker_cause)

    def end(self, ending: Ending, already_told: Collection[Session] = ()) -> None:
        """Give `ending` to every member and to every request that waits, and free what the generation held."""
        self.live, self.ended = False, True
        self.context.timers.cancel(self._announce_timer)
        self.expect_worker_exit(None)
        event, reply = ended_event(self.number, ending), Reply.of_error(ending)
        for member in self.members if len(already_told) < self.size else ():
            if member.session not in already_told:
                member.session.send(event)
        self.kv.clear(reply)
        self.rounds.clear(reply)
        if self.process_manager is not None:
            self.process_manager.clear(reply)
        self.held.answer_all(reply)
        self._member_list = None
        self._away.clear()
        self.recorder.changed(self)


def ended_event(generation: int, ending: Ending) -> Reply:
    return Reply("ended", (generation, ending.to_wire()))


class Seats:
    """Who has a right to a seat in the next generation: a member, until it dies, leaves or rejoins too late."""

    def __init__(self) -> None:
        self.by_name: dict[str, Member] = {}
        self.by_session: dict[Session, Member] = {}
        self.awaited: dict[str, Member] = {}  # the seated who have not yet asked to rejoin, by name
        self.last_ranks: dict[str, int] = {}  # of all members of the latest generation, seated or not
        self.kept_until = math.inf

    def __contains__(self, member: Member) -> bool:
        return self.by_session.get(member.session) is member

    def silent_ranks(self) -> Iterator[int]:
        return (member.rank for member in self.by_name.values() if member.session.is_silent)

    def add(self, member: Member) -> None:
        name = member.spec.name
        self.by_name[name] = self.by_session[member.session] = self.awaited[name] = member

    def remove(self, member: Member) -> None:
        del self.by_name[member.spec.name], self.by_session[member.session]
        self.awaited.pop(member.spec.name, None)
        member.generation.recorder.member_unseated(member)


def is_failure(ending: Ending | None) -> bool:
    return isinstance(ending, GroupFailed) and ending.kind not in PLANNED_KINDS
