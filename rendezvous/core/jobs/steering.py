"""The requests that steer a job: an operator's to end it, restart it or keep a host out, and an agent's to give up."""

from __future__ import annotations

import logging
from collections.abc import Callable
from difflib import get_close_matches

from rdzv.protocol.errors import Error, InvalidRequest, JobClosed
from rdzv.protocol.messages import Fault
from rendezvous.core.base.requests import OK, Reply
from rendezvous.core.base.wording import counted, listing, quote
from rendezvous.core.jobs.job import Job
from rendezvous.core.jobs.named_job import NamedJob
from rendezvous.core.jobs.registry import JobRegistry
from rendezvous.core.membership.causes import Cause
from rendezvous.core.membership.generation import Member
from rendezvous.core.membership.standing import Mark, is_same_host
from rendezvous.core.sessions.session import LaneRequest, Session

_COMPARED_HOSTS_MAX = 200  # A comparison is slow, and other jobs wait meanwhile.


def abort_job(request: LaneRequest, job: Job, reason: str) -> None:
    if not job.is_in_use:
        state = "is not running on this server" if job.is_empty else f"is {job.state}"
        raise InvalidRequest(f"there is nothing to abort: {job.title} {state}")
    job.abort_from_outside(reason)
    request.commit(OK)


def drop_job(
    request: LaneRequest, job: NamedJob, reason: str, jobs: JobRegistry, evict: Callable[[Session, Error], None]
) -> None:
    """Abort the job, and free its sessions too, its record, and any of its rows that are kept aside."""
    others = [session for each in job.with_children() for session in each.sessions if session is not request.session]
    is_remembered = job.name in jobs.set_aside or job.name in jobs.records.by_name or job.standing.cordoned
    if not (job.is_in_use or others or is_remembered):
        raise InvalidRequest(f"there is nothing to drop: {job.title} holds no keys and no sessions on this server")
    job.abort_from_outside(reason)
    text = f"an operator dropped it{': ' * bool(reason)}{reason}"
    for session in others:
        evict(session, JobClosed(f"{job.title} failed: {text}", True, text))
    job.standing.forget("cordoned")
    jobs.drop_set_aside(job.name)
    jobs.records.remove(job.name)
    request.commit(OK)


def restart_job(request: LaneRequest, job: NamedJob, reason: str) -> None:
    if job.state != "running":
        raise InvalidRequest(f"there is nothing to restart: {job.title} is {job.state}")
    how = _plan_restart(job, f"an operator asked for a restart{': ' * bool(reason)}{reason}")
    request.commit(Reply("ok", f"{job.title} restarts {how}"))


def cordon(request: LaneRequest, job: NamedJob, host: str, reason: str) -> None:
    """A name that the job does not know is cordoned too, since that host may yet come."""
    membership = job.membership
    specs = {each.session: each.spec for each in membership.seats.by_name.values()}
    specs |= {each.session: each.spec for each in membership.queue.by_session.values()}
    hosts = {spec.host.casefold() for spec in specs.values()} | {m.host.casefold() for m in job.standing.unfit.values()}
    matches = sorted(each for each in hosts if is_same_host(each, host))
    if len(matches) > 1 and host.casefold() not in matches:
        raise InvalidRequest(f"{host} could be any of {listing(matches, len(matches))}: give the whole name")
    job.standing.cordon(host, reason)
    job.log("host_cordoned", f"an operator cordoned {host}")
    clauses = [f"{host} is cordoned"]
    if not matches:
        clauses.append(f"{job.title} has no host of that name now{_suggestion(host, hosts)}")
    is_seated = any(job.standing.is_cordoned(each.spec) for each in membership.seats.by_name.values())
    if is_seated and job.state == "running":
        how = _plan_restart(job, f"an operator cordoned {host}{': ' * bool(reason)}{reason}")
        clauses.append(f"{job.title} stops {how}, to go on without it")
    others = sum(not job.standing.is_cordoned(spec) for spec in specs.values())
    if membership.job_spec is not None and (lack := membership.job_spec.smallest - others) > 0:
        clauses.append(f"the job then lacks {counted(lack, 'host')}, and waits for as long as its --join-timeout")
    membership.standing_changed()
    request.commit(Reply("ok", "; ".join(clauses)))


def uncordon(request: LaneRequest, job: NamedJob, host: str) -> None:
    """It also takes a host off the bench."""
    marked = {name for marks in job.standing.marks.values() for name in marks}
    if not any(is_same_host(each, host) for each in marked):
        raise InvalidRequest(f"{host} is neither cordoned nor benched in {job.title}{_suggestion(host, marked)}")
    states = job.standing.forget_host(host)
    job.log("host_uncordoned", f"an operator uncordoned {host}")
    job.membership.standing_changed()
    request.commit(Reply("ok", f"{host} was {' and '.join(states)}, and may take a seat again"))


def _plan_restart(job: NamedJob, reason: str) -> str:
    assert job.membership.generation is not None
    is_planned = job.plan_stop(job.membership.generation, Cause(-1, "resize", reason, job.context.now))
    return "once the workers that call should_stop have stopped" if is_planned else "now"


def _suggestion(host: str, known: set[str]) -> str:
    typed = host.casefold()
    same_machine = [name for name in known if name.partition(".")[0] == typed.partition(".")[0]]
    matches = same_machine or get_close_matches(typed, sorted(known)[:_COMPARED_HOSTS_MAX], n=1)
    return f" (did you mean {min(matches)}?)" if matches else ""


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
