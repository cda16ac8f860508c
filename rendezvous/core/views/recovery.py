"""The views of a job's hosts that are held back from a seat, and of a stop that is planned."""

from __future__ import annotations

from collections.abc import Iterator

from rendezvous.core.jobs.job import Job
from rendezvous.core.jobs.standing import Mark, is_same_host
from rendezvous.core.views.pages import View, page


def marks(job: Job) -> Iterator[tuple[str, Mark]]:
    yield from (("unfit", mark) for mark in job.standing.unfit_marks())
    for state, by_host in job.standing.marks.items():
        yield from ((state, mark) for mark in by_host.values())


def standing(job: Job, offset: int, limit: int) -> View:
    found = list(marks(job))
    seated = {member.spec.host.casefold() for member in job.membership.seats.by_name.values()} if found else set()

    def describe(each: tuple[str, Mark]) -> View:
        state, (host, reason, since) = each
        has_seat = job.state == "running" and any(is_same_host(host, each) for each in seated)
        return {"host": host, "state": state, "reason": reason, "since": round(since, 3), "has_seat": has_seat}

    return page(found, offset, limit, describe)


def planned_stop(job: Job) -> View | None:
    stop, generation = job.planned_stop, job.membership.generation
    if stop is None or generation is None:
        return None
    return {
        "reason": stop.cause.describe(generation.members[stop.cause.rank].spec),
        "after_step": stop.last_position and stop.last_position[1],
        "seconds": round(job.context.now - stop.asked_at, 3),
    }
