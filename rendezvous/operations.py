"""What the commands, and agents, ask of the server from outside a job."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Container, Coroutine
from functools import partial
from typing import Any, cast

from rdzv.protocol.messages import LIVE_GENERATION, PAGE_LENGTH_MAX, REASON_LENGTH_MAX, LogQuery, Member
from rdzv.session.arguments import clipped
from rdzv.session.calls import Operation, T, nothing
from rdzv.session.group_operations import decode_members
from rendezvous.core.views.shapes import (
    GenerationView,
    HostView,
    LogsView,
    Overview,
    Page,
    ServerView,
    StacksView,
    Summary,
    WholeJob,
)

Ask = Callable[[Operation[Any]], Awaitable[Any]]

_GENERATIONS_A_PAGE = 10  # each may have a long traceback and many stacks


def get_server() -> Operation[ServerView]:
    return _status("server")


def get_summary() -> Operation[Summary]:
    return _status("summary")


def get_overview() -> Operation[Overview]:
    return _status("job")


def get_stacks() -> Operation[StacksView]:
    return Operation("stacks", (), _as_it_is, quiet=True)


def get_logs(query: LogQuery) -> Operation[LogsView]:
    return Operation("logs", query, _as_it_is, quiet=True)


def get_view(view: str, of_workers: bool, offset: int, limit: int) -> Operation[Any]:
    return Operation("status", (view, of_workers, offset, limit), _as_it_is)


def get_hosts(generation: int, offset: int, limit: int = PAGE_LENGTH_MAX) -> Operation[Any]:
    return Operation("hosts", (generation, offset, limit), _as_it_is)


def find_members(word: str, offset: int, limit: int) -> Operation[Any]:
    return Operation("find", (word, offset, limit), _as_it_is)


def fetch_now(call: Callable[[Operation[Any]], Any], fetch: Callable[[Ask], Coroutine[None, None, T]]) -> T:
    """For a link that blocks. The coroutine then never pauses, and needs no event loop."""

    async def ask(operation: Operation[Any]) -> Any:
        return call(operation)

    try:
        fetch(ask).send(None)
    except StopIteration as done:
        return cast(T, done.value)
    raise AssertionError


async def fetch_jobs(ask: Ask) -> list[Summary]:
    """A job may move to the next page between two requests."""
    found: Page[Summary] = await _pages(ask, partial(_status, "jobs"))
    return list({each["job"]: each for each in found["items"]}.values())


async def fetch_job(ask: Ask, whole: bool, known: Container[int] | None = None) -> WholeJob:
    """Unless `whole`, it has only the first members, generations and hosts.

    A caller that gives the generations which it already knows fetches their hosts itself.
    """
    overview: Overview = await ask(get_overview())
    members = await _pages(ask, partial(_status, "members"), whole)
    job: WholeJob = {**overview, "members": members["items"], "member_count": members["total"]}
    if whole and job["standing_count"] > len(job["standing"]):
        job["standing"] = (await _pages(ask, partial(_status, "standing")))["items"]
    is_caught_up = any(each["generation"] in (known or ()) for each in job["generations"][-1:])
    if whole and job["generation_count"] > len(job["generations"]) and not is_caught_up:
        history = await _pages(ask, partial(_status, "history", limit=_GENERATIONS_A_PAGE))
        job["generations"] = list({each["generation"]: each for each in history["items"]}.values())
    for generation in filter(lacks_hosts, job["generations"] if whole and known is None else ()):
        generation["hosts"] = await fetch_hosts(ask, generation["generation"])
    return job


def lacks_hosts(generation: GenerationView) -> bool:
    return len(generation["hosts"]) < (generation["size"] or 0)


async def fetch_hosts(ask: Ask, generation: int) -> list[HostView]:
    return (await _pages(ask, partial(get_hosts, generation)))["items"]


def live_members() -> Operation[list[Member]]:
    """Waits until the job has a live generation."""
    return Operation("members", (LIVE_GENERATION,), decode_members)


def abort_job(reason: str, *, drop: bool = False) -> Operation[None]:
    return Operation("drop_job" if drop else "abort_job", (clipped(reason, REASON_LENGTH_MAX),), nothing)


def restart_job(reason: str) -> Operation[str]:
    """Its result, like those of the next two, is a sentence for the operator."""
    return Operation("restart_job", (clipped(reason, REASON_LENGTH_MAX),), str)


def cordon(host: str, reason: str) -> Operation[str]:
    return Operation("cordon", (host.strip(), clipped(reason, REASON_LENGTH_MAX)), str)


def uncordon(host: str) -> Operation[str]:
    return Operation("uncordon", (host.strip(),), str)


def standalone_barrier(name: str, size: int, rank: int | None, host: str) -> Operation[None]:
    return Operation("meet", (name, size, rank, host), nothing)


def _status(view: str, offset: int = 0, limit: int = PAGE_LENGTH_MAX) -> Operation[Any]:
    return get_view(view, False, offset, limit)


def _as_it_is(view: T) -> T:
    return view


async def _pages(ask: Ask, operation: Callable[[int], Operation[Any]], whole: bool = True) -> Page[Any]:
    found: Page[Any] = await ask(operation(0))
    while whole and found["next"] is not None:
        more: Page[Any] = await ask(operation(found["next"]))
        found = {**more, "items": found["items"] + more["items"]}
    return found
