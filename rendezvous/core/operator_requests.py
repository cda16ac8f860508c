"""The requests of those who look at a job, or end it, from outside."""

from __future__ import annotations

from collections.abc import Callable

from rdzv.protocol.errors import AuthError, InvalidRequest
from rdzv.protocol.framing import Reply
from rendezvous.core import status
from rendezvous.core.jobs import Jobs
from rendezvous.core.sessions import OK, Request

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
    if job.membership.terms is None and not job.meetings.open:
        state = "is not running on this server" if job.is_empty else f"is {status.state_of(job)}"
        raise InvalidRequest(f"there is nothing to abort: {job.title} {state}")
    job.membership.abort_from_outside(reason)
    request.commit(OK)
