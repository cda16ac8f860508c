"""An old generation can change nothing. A request that does not get past a check here is answered or parked here."""

from __future__ import annotations

from rdzv.protocol.errors import InvalidRequest, JobClosed
from rendezvous.core.base.requests import OK, Reply
from rendezvous.core.jobs.job import Job
from rendezvous.core.jobs.named_job import NamedJob
from rendezvous.core.membership.generation import Generation, Member
from rendezvous.core.sessions.session import LaneRequest


def live_member(request: LaneRequest, job: Job, number: int, is_close: bool = False) -> Member | None:
    """The sender, if it is a member of this generation and that is live."""
    member = job.membership.seats.by_session.get(request.session)
    if member is not None and member.generation.number == number and member.generation.live:
        return member
    if number not in job.participants.generations.get(request.session, ()):
        raise InvalidRequest(f"this session is not a member of generation {number}")
    if (ending := job.ending_of(number)) is None:
        assert job.membership.generation is not None
        job.membership.generation.held.add(request)
    else:
        request.answer(OK if is_close and isinstance(ending, JobClosed) else Reply.of_error(ending))
    return None


def unended_member(request: LaneRequest, job: Job, number: int) -> Member | None:
    """The sender, also while its generation is failing. Unlike the others here, it leaves the request to the caller."""
    member = job.membership.seats.by_session.get(request.session)
    return member if member is not None and member.generation.number == number and not member.generation.ended else None


def unended_generation(request: LaneRequest, job: Job, number: int) -> Generation | None:
    """For a relay or a bridge, which speaks for a worker over a session that is no member."""
    if not 0 < number <= job.last_generation:
        raise InvalidRequest(f"{job.title} has no generation {number}")
    if ending := job.ending_of(number):
        request.answer(Reply.of_error(ending))
        return None
    return job.membership.generation


def named(job: Job) -> NamedJob:
    if not isinstance(job, NamedJob):
        raise InvalidRequest("a worker's session cannot do this, which is for its agent or an operator")
    return job
