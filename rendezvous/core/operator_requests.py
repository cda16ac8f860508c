"""The requests of those who look at a job, or end it, from outside."""

from __future__ import annotations

from collections.abc import Callable

from rdzv.protocol.errors import AuthError, Error, InvalidRequest, JobClosed
from rdzv.protocol.framing import Reply
from rendezvous.core import status
from rendezvous.core.jobs import Jobs
from rendezvous.core.sessions import OK, Request, Session

_VIEW_BYTES = 64 * 1024  # a guess, for back-pressure alone


def look(
    request: Request,
    jobs: Jobs,
    describe_server: Callable[[], dict[str, object]],
    view: str,
    of_workers: bool,
    offset: int,
    limit: int,
) -> None:
    session = request.session
    job = status.workers_of(session.job) if of_workers else session.job
    if view == "server":
        found = describe_server()
    elif view == "jobs":
        if not session.opens_all:
            raise AuthError("a job's token cannot list the jobs: name the job")
        found = status.jobs(jobs, offset, limit)
    elif job is None:
        raise InvalidRequest(f"{session.job.title} has no workers that use rdzv")
    elif view in status.PAGED_VIEWS:
        found = status.PAGED_VIEWS[view](job, offset, limit)
    else:
        found = status.summary(job) if view == "summary" else status.overview(job)
        if not job.is_known:
            found["state"] = "unknown"
    request.answer(Reply("ok", found, _VIEW_BYTES))


def abort_job(request: Request, reason: str) -> None:
    job = request.session.job
    if not job.is_in_use:
        state = "is not running on this server" if job.is_empty else f"is {status.state_of(job)}"
        raise InvalidRequest(f"there is nothing to abort: {job.title} {state}")
    job.membership.abort_from_outside(reason)
    request.commit(OK)


def drop_job(request: Request, jobs: Jobs, dismiss: Callable[[Session, Error], None], reason: str) -> None:
    """Abort the job, and free its sessions too, and any of its rows that are kept aside."""
    job = request.session.job
    if job.parent is not None:
        raise InvalidRequest("a worker's session cannot drop a job")
    others = [session for each in job.with_children() for session in each.sessions if session is not request.session]
    if not (job.is_in_use or others or job.name in jobs.set_aside):
        raise InvalidRequest(f"there is nothing to drop: {job.title} holds no keys and no sessions on this server")
    job.membership.abort_from_outside(reason)
    text = f"an operator dropped it{': ' * bool(reason)}{reason}"
    for session in others:
        dismiss(session, JobClosed(f"{job.title} failed: {text}", True, text))
    jobs.drop_set_aside(job.name)
    request.commit(OK)
