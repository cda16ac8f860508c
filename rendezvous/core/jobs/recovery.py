"""The requests with which an agent steers its job's recovery: to give up, to quit, to stop by plan, and to sit out."""

from __future__ import annotations

import logging

from rdzv.protocol.errors import JobClosed
from rendezvous.core.base.requests import OK, Reply
from rendezvous.core.base.wording import quote
from rendezvous.core.jobs.job import Job
from rendezvous.core.jobs.planned_stop import PlannedStop
from rendezvous.core.jobs.standing import Mark
from rendezvous.core.membership.causes import Cause
from rendezvous.core.membership.generation import Generation, Member
from rendezvous.core.sessions.session import LaneRequest


def give_up(job: Job, member: Member, reason: str, detail: str, exit_code: int) -> None:
    """A worker's exit code says that a restart is of no use. That outranks any other cause."""
    cause, generation = Cause(member.rank, "raised", reason, job.context.now, detail), member.generation
    if generation.ended:
        job.fail(cause.describe(member.spec), detail, exit_code=exit_code)
    else:
        generation.exit_code = exit_code
        generation.report(cause, final=True)
        generation.replace_cause(cause)
        generation.announce()


def quit_job(request: LaneRequest, job: Job, reason: str) -> None:
    """The user has ended this agent. With the last one the launch is over, and the next must not find its keys."""
    session, membership = request.session, job.membership
    member = membership.seats.by_session.get(session)
    if member is not None and len(membership.seats.by_session) == 1 and not membership.queue.by_session:
        member.generation.report(Cause(member.rank, "left", reason, job.context.now))
        member.generation.announce()
        if membership.job_spec is not None:
            job.launches.forget()  # No host of it can be late.
            job.fail("its last agent was stopped from the keyboard", "")
    else:
        membership.departed(session, "left", reason)
        has_had_seat = job.participants.generations.get(session) and session not in job.participants.kept_outcomes
        if has_had_seat and membership.job_spec is None:  # It had given up its seat already.
            job.kv.clear(Reply.of_error(JobClosed(f"{job.title} has no members any more")))
    request.commit(OK)


def plan_stop(job: Job, generation: Generation, cause: Cause) -> bool:
    """For the live generation. Returns whether its workers are asked to agree on a step."""
    workers, seconds = job.workers_membership, job.restart_rules.policy.stop_timeout
    if job.planned_stop is not None:
        if cause.kind == "left":
            job.planned_stop.note_leaver()
    elif seconds and workers is not None and workers.generation is not None and workers.generation.live:
        job.planned_stop = PlannedStop(generation, cause, seconds, job.recorder.stop)
        job.planned_stop.ask(workers)
    else:
        generation.report(cause)
    return job.planned_stop is not None


def note_check(request: LaneRequest, job: Job, host: str, problem: str | None) -> None:
    """An agent whose host fails its check gives up its seat. The answer is whether the job goes on without it."""
    session = request.session
    if kept := job.participants.kept_outcomes.get(session):
        request.answer(kept)
        return
    job.participants.add(session)  # so that it gets the outcome
    last = job.standing.unfit.pop(session, None)
    if problem is not None:
        job.standing.unfit[session] = Mark(host, problem, last.since if last else job.context.unix_time())
        job.membership.departed(session, "left", "its check failed")
        if last is None:
            job.log("check_failed", f"{host} takes no seat: {quote(problem)}", logging.WARNING)
    request.answer(Reply("ok", job.state == "running" or job.membership.backoff_seconds_left > 0))
