"""The requests with which an agent steers its job's recovery: to give up, to quit, and to sit out."""

from __future__ import annotations

import logging

from rdzv.protocol.errors import JobClosed
from rdzv.protocol.messages import Fault
from rendezvous.core.base.requests import OK, Reply
from rendezvous.core.base.wording import quote
from rendezvous.core.jobs.named_job import NamedJob
from rendezvous.core.jobs.standing import Mark
from rendezvous.core.membership.causes import Cause
from rendezvous.core.membership.generation import Member
from rendezvous.core.sessions.session import LaneRequest, Session


def give_up(job: NamedJob, member: Member, fault: Fault, exit_code: int) -> None:
    """A worker's exit code says that a restart is of no use. That outranks any other cause."""
    cause, generation = Cause.of(member.rank, fault, job.context.now), member.generation
    if generation.ended:
        job.fail(cause.describe(member.spec), fault.detail, exit_code=exit_code)
    else:
        generation.exit_code = exit_code
        generation.report(cause, final=True)
        generation.replace_cause(cause)
        generation.announce()


def quit_job(request: LaneRequest, job: NamedJob, reason: str) -> None:
    """The user has ended this agent. With the last one the launch is over, and the next must not find its keys."""
    session, membership = request.session, job.membership
    member = membership.seats.by_session.get(session)
    if member is not None and len(membership.seats.by_session) == 1 and not membership.queue.by_session:
        member.report(Fault("left", reason))
        member.generation.announce()
        if membership.job_spec is not None:
            job.launches.forget()  # No host of it can be late.
            job.fail("its last agent was stopped from the keyboard", "")
    else:
        job.member_left(session, Fault("left", reason))
        has_had_seat = job.participants.generations.get(session) and session not in job.participants.kept_outcomes
        if has_had_seat and not (membership.seats.by_name or membership.queue):  # It had given up its seat already.
            job.kv.clear(Reply.of_error(JobClosed(f"{job.title} has no members any more")))
    request.commit(OK)


def note_check(session: Session, job: NamedJob, host: str, problem: str | None) -> None:
    """An agent whose host fails its check gives up its seat."""
    job.participants.add(session)  # so that it gets the outcome
    last = job.standing.unfit.pop(session, None)
    if problem is not None:
        job.standing.unfit[session] = Mark(host, problem, last.since if last else job.context.unix_time())
        job.member_left(session, Fault("left", "its check failed"))
        if last is None:
            job.log("check_failed", f"{host} takes no seat: {quote(problem)}", logging.WARNING)
