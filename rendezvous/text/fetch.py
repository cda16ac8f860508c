"""Gathers the whole of a job's status from the server's pages, over a link of either front end."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator
from functools import partial

from rdzv.session.operation import Operation
from rdzv.session.status_operations import get_hosts, get_status
from rendezvous.text.tables import View

_GENERATIONS_A_PAGE = 10  # each may have a long traceback and many stacks
_Steps = Generator[Operation[View], View, View]


def fetch_job(call: Callable[[Operation[View]], View], whole: bool = True) -> View:
    """Unless `whole`, it has only the first members, generations and hosts."""
    steps = _job(whole)
    try:
        operation = next(steps)
        while True:
            operation = steps.send(call(operation))
    except StopIteration as done:
        return dict(done.value)


async def fetch_job_aio(call: Callable[[Operation[View]], Awaitable[View]]) -> View:
    steps = _job(whole=True)
    try:
        operation = next(steps)
        while True:
            operation = steps.send(await call(operation))
    except StopIteration as done:
        return dict(done.value)


def _job(whole: bool) -> _Steps:
    job = yield get_status("job")
    if job["state"] == "unknown":
        return job
    members = yield from _pages(lambda offset: get_status("members", offset=offset), whole)
    job |= {"members": members["items"], "member_count": members["total"]}
    if whole and job["standing_count"] > len(job["standing"]):
        job["standing"] = (yield from _pages(lambda offset: get_status("standing", offset=offset)))["items"]
    if whole and job["generation_count"] > len(job["generations"]):
        history = yield from _pages(lambda offset: get_status("history", offset=offset, limit=_GENERATIONS_A_PAGE))
        job["generations"] = list({each["generation"]: each for each in history["items"]}.values())
    for generation in job["generations"] if whole else ():
        if len(generation["hosts"]) < (generation["size"] or 0):
            generation["hosts"] = (yield from _pages(partial(get_hosts, generation["generation"])))["items"]
    return job


def _pages(operation: Callable[[int], Operation[View]], whole: bool = True) -> _Steps:
    found = yield operation(0)
    items = list(found["items"])
    while whole and found["next"] is not None:
        found = yield operation(found["next"])
        items += found["items"]
    return found | {"items": items}
