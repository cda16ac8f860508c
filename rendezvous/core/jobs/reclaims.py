"""A server that has lost its state learns a job's generation again from the agents, whose workers are still running.

Each agent claims its seat. If all come back, the generation goes on under its own number. Otherwise it fails like any
other, with the first absent member as its cause. A claim is only a parked request, so it needs no row.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from rdzv.protocol.errors import Conflict, Error, GroupFailed, StateLost
from rdzv.protocol.messages import Claim, MemberSpec, generated_name
from rendezvous.core.base.requests import OK, Reply, Request, Wait, WaitList
from rendezvous.core.base.timers import Timer
from rendezvous.core.jobs.job import Job
from rendezvous.core.jobs.launches import UNKNOWN_LAUNCH
from rendezvous.core.jobs.memory import Recall
from rendezvous.core.jobs.planned_stop import PlannedStop
from rendezvous.core.membership.causes import Cause
from rendezvous.core.membership.generation import Generation, Member
from rendezvous.core.membership.join_queue import Candidate
from rendezvous.core.sessions.session import LaneRequest, Session

RETURN_SECONDS = 15.0  # how long after the latest claim the others may take, unless their leases are longer
_NOT_BACK = "it did not return after the server lost its state"
_SERVER_LOST = "its agent, which ran the job's server, was lost"
_ABSENT_FOR_EACH_CLAIM_MAX = 1024  # so that one request cannot make the server build a large generation


class Claimant(NamedTuple):
    join: Candidate
    claim: Claim


class Reclaims(Wait):
    def __init__(self, job: Job, recall: Recall) -> None:
        self._job = job
        self._recall = recall
        self.by_session: dict[Session, Claimant] = {}
        self._by_rank: dict[int, Claimant] = {}
        self._names: set[str] = set()
        self._timer = Timer(self._resume)
        self._spares = WaitList("for the members to return to a server that lost its state")
        self._spares_timer = Timer(self.release_spares)

    def add(self, claimant: Claimant) -> None:
        """Of claims that cannot be of one generation, the later generation's count, or else the first."""
        claim, request = claimant.claim, claimant.join.request
        if request.session in self.by_session:
            raise Conflict("this member is already waiting to join")
        if self.by_session:
            first = self._first
            agrees = (first.claim.generation, first.claim.size) == (claim.generation, claim.size)
            if claim.generation > first.claim.generation:
                self.refuse_all(superseded(self._job, first.claim))
            elif not agrees or claim.seat in self._by_rank or claimant.join.spec.name in self._names:
                raise superseded(self._job, claim)
        self.by_session[request.session] = self._by_rank[claim.seat] = claimant
        self._names.add(claimant.join.spec.name)
        request.wait = self
        self._job.membership.pause_sealing(True)
        context = self._job.context
        context.timers.cancel(self._timer)
        context.timers.set(self._timer, _return_deadline(request.session))
        # A member that is only late must not be replaced, since its workers may be running. The server's is gone.
        has_lost_server = claim.server_seat is not None and claim.server_seat not in self._by_rank
        is_whole = len(self._by_rank) + has_lost_server >= claim.size
        # If all of them were cut off, the members of a later generation may yet come.
        if is_whole and not all(each.was_cut_off for _, each in self.by_session.values()):
            self._resume()

    def add_spare(self, request: LaneRequest) -> None:
        self._spares.add(request)
        self._job.context.timers.set(self._spares_timer, _return_deadline(request.session))

    def release_spares(self) -> None:
        self._job.context.timers.cancel(self._spares_timer)
        self._spares.answer_all(OK)

    def refuse_ended(self) -> None:
        """Another agent has shown that the job had gone on to a later generation."""
        if self.by_session and (claim := self._first.claim).generation <= self._job.last_generation:
            self.refuse_all(superseded(self._job, claim))

    def refuse_all(self, error: Error) -> None:
        for claimant in self._take_all().values():
            claimant.join.request.answer(Reply.of_error(error))
        self._job.membership.pause_sealing(False)

    def withdraw(self, request: Request) -> None:
        assert isinstance(request, LaneRequest)
        claimant = self.by_session.pop(request.session)
        del self._by_rank[claimant.claim.seat]
        self._names.remove(claimant.join.spec.name)
        if not self.by_session:
            self._take_all()
            self._job.membership.pause_sealing(False)

    def describe(self) -> str:
        return (
            f"for the others to return to a server that lost its state: {len(self._by_rank)} of {self._size} are back"
        )

    @property
    def _first(self) -> Claimant:
        return next(iter(self.by_session.values()))

    @property
    def _size(self) -> int:
        return self._first.claim.size

    def _take_all(self) -> dict[int, Claimant]:
        claimants, self._by_rank, self.by_session, self._names = self._by_rank, {}, {}, set()
        self._job.context.timers.cancel(self._timer)
        return claimants

    def _resume(self) -> None:
        try:
            self._check_claims()
        except Error as error:
            self.refuse_all(error)
            return
        job, (first, claim) = self._job, self._first
        names, claimants = self._names, self._take_all()
        job.first_member_came(first.policy)
        for claimant in claimants.values():
            job.participants.add(claimant.join.session)
        if self._recall.story is None:
            job.restart_rules.start_afresh()
        self._recall.resume_rules()
        job.last_generation, job.restarts = max(job.last_generation, claim.generation), claim.restarts
        job.outcome = None
        job.log("generation_resumed", f"generation {claim.generation} was formed again from its agents' claims")
        generation = job.new_generation(claim.generation, claim.size)
        nobody, hosts = Session(job.session_scope, b"", 0, 0), self._known_hosts(claim)
        for rank in range(generation.size):
            each = claimants.get(rank)
            session = nobody if each is None else each.join.session
            spec = _absent_member(rank, hosts.get(rank), names) if each is None else each.join.spec
            generation.members.append(Member(generation, rank, session, spec, stayed=False))
        absent = dict.fromkeys(member for member in generation.members if member.session is nobody)
        launches = [join.launch for join, _ in claimants.values() if join.launch] + [UNKNOWN_LAUNCH] * bool(absent)
        job.membership.adopt(first.job_spec, generation, absent, launches)
        for claimant in claimants.values():
            claimant.join.request.commit(OK)
        self._take_up(generation, [each.claim for each in claimants.values()], absent)

    def _check_claims(self) -> None:
        job, claimants, absent = self._job, self.by_session.values(), self._size - len(self.by_session)
        workers = sum(each.join.spec.slots for each in claimants) + absent
        job.context.limits.check("max_job_workers", workers, "the least number of the job's workers")
        if self._size > _ABSENT_FOR_EACH_CLAIM_MAX * len(claimants):
            raise StateLost(f"the server has lost its state, and nearly all of {job.title} is gone")
        if (
            absent
            and all(claim.has_finished or claim.was_cut_off for _, claim in claimants)
            and not (job.membership.queue or self._spares.requests)
        ):
            raise StateLost(
                f"the server has lost its state, and {job.title} may have ended before that: no other host is here"
            )

    def _known_hosts(self, claim: Claim) -> dict[int, str]:
        record, agent = self._job.record, self._job.serving_agent
        if record is not None and (past := record.generations.get(claim.generation)):
            return dict(enumerate(past.hosts.split("\n")))
        return {} if agent is None or claim.server_seat is None else {claim.server_seat: agent.host}

    def _take_up(self, generation: Generation, claims: list[Claim], absent: Iterable[Member]) -> None:
        """Whatever was under way in the generation. A cause that was announced never changes."""
        job, now, memory = self._job, self._job.context.now, self._recall.memory
        causes = [Cause.of(each.failed_rank, each.fault, now) for each in claims if each.fault is not None][:1]
        causes = causes or [
            Cause(each.rank, "died", _SERVER_LOST if each.rank == claims[0].server_seat else _NOT_BACK, now)
            for each in absent
        ]
        stop = Cause(-1, "resize", "the workers had agreed to stop", now)
        is_planned = False
        if memory.stop is not None and memory.generation >= generation.number and memory.stop[0] < generation.size:
            stop, is_planned = Cause(*memory.stop, now), True
        if not causes and any(each.is_stopping for each in claims):
            job.planned_stop = PlannedStop(generation, stop, job.policy.stop_timeout, job.recorder.stop)
            job.planned_stop.go_on_without_workers()
        elif not causes and is_planned:
            causes = [stop]
        for cause in causes:
            generation.report(cause)
        generation.announce()
        job.leave_cordoned_hosts()


def superseded(job: Job, claim: Claim) -> GroupFailed:
    reason = "the server lost track of it, and the job has gone on without this member"
    message = f"generation {claim.generation} of {job.title} ended: {reason}"
    return GroupFailed(message, kind="died", reason=reason, generation=claim.generation)


def _return_deadline(session: Session) -> float:
    return session.context.now + max(filter(math.isfinite, (RETURN_SECONDS, session.ttl, session.reconnect_grace)))


def _absent_member(rank: int, host: str | None, taken_names: set[str]) -> MemberSpec:
    name = generated_name(True, rank, bytes(6))
    while name in taken_names:
        name += "?"
    return MemberSpec(name, host or "of unknown name", None, 0, None, 1, "default", (), is_agent=True)
