"""A server that has lost its state learns a job's generation again from the agents, whose workers are still running.

Each agent claims its seat. If all come back, the generation goes on under its own number. Otherwise it fails like any
other, with the first absent member as its cause. A claim is only a parked request, so it needs no row.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from rdzv.protocol.errors import Conflict, Error, GroupFailed, StateLost
from rdzv.protocol.messages import Claim, MemberSpec, generated_name
from rendezvous.core.base.requests import OK, Reply, Request, Wait, WaitList
from rendezvous.core.base.timers import Timer
from rendezvous.core.jobs.job import Job
from rendezvous.core.jobs.launches import UNKNOWN_LAUNCH
from rendezvous.core.membership.causes import Cause
from rendezvous.core.membership.generation import Member
from rendezvous.core.membership.join_queue import Candidate
from rendezvous.core.sessions.session import LaneRequest, Session

RETURN_SECONDS = 15.0  # how long after the latest claim the others may take, unless their leases are longer
_NOT_BACK = "it did not return after the server lost its state"
_ABSENT_FOR_EACH_CLAIM_MAX = 1024  # so that one request cannot make the server build a large generation


class Claimant(NamedTuple):
    join: Candidate
    claim: Claim


class Reclaims(Wait):
    def __init__(self, job: Job) -> None:
        self._job = job
        self.by_session: dict[Session, Claimant] = {}
        self._by_rank: dict[int, Claimant] = {}
        self._names: set[str] = set()
        self._is_failing = False
        self._timer = Timer(self._resume)
        self._spares = WaitList("for the members to return to a server that lost its state")
        self._spares_timer = Timer(self.release_spares)

    def add(self, claimant: Claimant) -> None:
        """Of claims that cannot be of one generation, the later generation's count, or else the first."""
        claim, request = claimant.claim, claimant.join.request
        if request.session in self.by_session:
            raise Conflict("this member is already waiting to join")
        if self.by_session:
            first = next(iter(self.by_session.values()))
            agrees = (first.claim.generation, first.claim.size) == (claim.generation, claim.size)
            if claim.generation > first.claim.generation:
                self.refuse_all(superseded(self._job, first.claim))
            elif not agrees or claim.seat in self._by_rank or claimant.join.spec.name in self._names:
                raise superseded(self._job, claim)
        self.by_session[request.session] = self._by_rank[claim.seat] = claimant
        self._names.add(claimant.join.spec.name)
        self._is_failing |= claim.fault is not None
        request.wait = self
        self._job.membership.pause_sealing(True)
        context = self._job.context
        context.timers.cancel(self._timer)
        context.timers.set(self._timer, _return_deadline(request.session))
        self.resume_if_complete()

    def add_spare(self, request: LaneRequest) -> None:
        self._spares.add(request)
        self._job.context.timers.set(self._spares_timer, _return_deadline(request.session))

    def release_spares(self) -> None:
        self._job.context.timers.cancel(self._spares_timer)
        self._spares.answer_all(OK)

    def resume_if_complete(self) -> None:
        """Nobody waits for the absent if newcomers ask for their ranks, or could take them after a failure."""
        queue = self._job.membership.queue
        successors = len(queue) if self._is_failing else len(queue.by_requested_rank)
        if len(self.by_session) + successors >= self._size:
            self._resume()

    def refuse_all(self, error: Error) -> None:
        for claimant in self._take_all().values():
            claimant.join.request.answer(Reply.of_error(error))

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
    def _size(self) -> int:
        return next(iter(self.by_session.values())).claim.size

    def _take_all(self) -> dict[int, Claimant]:
        claimants, self._by_rank, self.by_session, self._names = self._by_rank, {}, {}, set()
        self._is_failing = False
        self._job.context.timers.cancel(self._timer)
        return claimants

    def _resume(self) -> None:
        try:
            workers = sum(each.join.spec.slots for each in self.by_session.values()) + self._size - len(self.by_session)
            self._job.context.limits.check("max_job_workers", workers, "the least number of the job's workers")
            if self._size > _ABSENT_FOR_EACH_CLAIM_MAX * len(self.by_session):
                raise StateLost(f"the server has lost its state, and nearly all of {self._job.title} is gone")
        except Error as error:
            self.refuse_all(error)
            self._job.membership.pause_sealing(False)
            return
        names, claimants = self._names, self._take_all()
        first = next(iter(claimants.values()))
        job, claim = self._job, first.claim
        job.first_member_came(first.join.policy)
        for claimant in claimants.values():
            job.participants.add(claimant.join.session)
        job.last_generation, job.restarts, job.outcome = claim.generation, claim.restarts, None
        job.log("generation_resumed", f"generation {claim.generation} was formed again from its agents' claims")
        generation = job.new_generation(claim.generation, claim.size)
        nobody = Session(self._job.session_scope, b"", 0, 0)
        for rank in range(generation.size):
            each = claimants.get(rank)
            session, spec = (each.join.session, each.join.spec) if each else (nobody, _unknown_member(rank, names))
            generation.members.append(Member(generation, rank, session, spec, stayed=False))
        absent = dict.fromkeys(member for member in generation.members if member.session is nobody)
        launches = [join.launch for join, _ in claimants.values() if join.launch] + [UNKNOWN_LAUNCH] * bool(absent)
        self._job.membership.adopt(first.join.job_spec, generation, absent, launches)

        now = self._job.context.now
        for claimant in claimants.values():
            claimant.join.request.commit(OK)
        announced = [  # a cause never changes
            Cause.of(claim.failed_rank, claim.fault, now)
            for *_, claim in claimants.values()
            if claim.fault is not None and claim.failed_rank is not None
        ]
        for cause in announced[:1] or [Cause(member.rank, "died", _NOT_BACK, now) for member in absent]:
            generation.report(cause)
        generation.announce()


def superseded(job: Job, claim: Claim) -> GroupFailed:
    reason = "the server lost track of it, and the job has gone on without this member"
    message = f"generation {claim.generation} of {job.title} ended: {reason}"
    return GroupFailed(message, kind="died", reason=reason, generation=claim.generation)


def _return_deadline(session: Session) -> float:
    return session.context.now + max(filter(math.isfinite, (RETURN_SECONDS, session.ttl, session.reconnect_grace)))


def _unknown_member(rank: int, taken_names: set[str]) -> MemberSpec:
    name = generated_name(True, rank, bytes(6))
    while name in taken_names:
        name += "?"
    return MemberSpec(name, "of unknown name", None, 0, None, 1, "default", (), is_agent=True)
