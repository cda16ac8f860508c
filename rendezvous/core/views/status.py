"""What an operator is shown of a job: one set of answers for `rdzv status`, the JSON API and the page.

A view changes nothing. The costliest view is one short pass over the members.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import nsmallest
from itertools import chain
from typing import Any, TypeVar

from rdzv.protocol.errors import GroupFailed, InvalidRequest
from rendezvous.core.base.limits import Limits
from rendezvous.core.base.rank_set import RankSet
from rendezvous.core.base.requests import WaitReport
from rendezvous.core.jobs.job import Job
from rendezvous.core.jobs.registry import JobRegistry
from rendezvous.core.membership.generation import Ending, Member
from rendezvous.core.membership.join_queue import Candidate
from rendezvous.core.sync.round import Round
from rendezvous.core.sync.standalone import StandaloneBarrier

T = TypeVar("T")
View = dict[str, Any]

RANK_STATES = {".": "running", "+": "arrived", "?": "awaited", "s": "silent", "x": "dead"}

_SHOWN = 10  # barriers, late members and generations in a job's overview


def summary(job: Job) -> View:
    membership, generation = job.membership, job.membership.generation
    job_spec, outcome = membership.job_spec, job.outcome
    waits = [wait for each in filter(None, (job, workers_of(job))) for wait in open_waits(each)]
    beginnings = [*(wait.opened_at for wait in waits), joining_since(job)]
    began_at = min((moment for moment in beginnings if moment is not None), default=None)
    return {
        "job": job.name,
        "state": job.state,
        "generation": job.last_generation,
        "size": len(generation.members) if generation else 0,
        "world_size": generation.world_size if generation else 0,
        "min_size": job_spec and job_spec.min_size,
        "max_size": job_spec and job_spec.max_size,
        "spares": spares_of(job),
        "restarts": job.restarts,
        "open_barriers": len(waits),
        "waited_seconds": None if began_at is None else _age(job, began_at),
        "sessions": job.session_count,
        "keys": len(job.kv.store.values),
        "bytes": job.account.used,
        "outcome": outcome and {"failed": outcome.failed, "reason": outcome.reason, "detail": outcome.detail},
    }


def overview(job: Job) -> View:
    workers = workers_of(job)
    return summary(job) | {
        "ranks": _rank_states(job, range(len(_members(job)))),
        "joining": _joining(job),
        "barriers": barriers(job, 0, _SHOWN)["items"],
        "late": _late(job),
        "generations": history(job, 0, _SHOWN)["items"],
        "workers": workers and overview(workers),
    }


def jobs(all_jobs: JobRegistry, offset: int, limit: int) -> View:
    shown = sorted(name for name, job in all_jobs.by_name.items() if job.is_known)
    return _page(shown, offset, limit, lambda name: summary(all_jobs.by_name[name]))


def members(job: Job, offset: int, limit: int) -> View:
    """By rank, and then those who wait for a seat."""
    seated, candidates = _members(job), job.membership.queue.by_name
    on_page = seated[offset : offset + limit]
    states = _rank_states(job, range(offset, offset + len(on_page)))
    others = [each for each in candidates.values() if each.session not in job.membership.seats.by_session]
    other_state = "spare" if job.state == "running" else "joining"

    def describe(each: Member | Candidate) -> View:
        rank, spec = each.rank if isinstance(each, Member) else None, each.spec
        return {
            "rank": rank,
            "state": other_state if rank is None else RANK_STATES[states[rank - offset]],
            **{field: getattr(spec, field) for field in ("name", "host", "address", "slots", "role", "topology")},
            "silent_seconds": _age(job, each.session.heard_at),
            "activity": each.session.activity(),
        }

    everyone: list[Member | Candidate] = [*seated, *others]
    return _page(everyone, offset, limit, describe)


def barriers(job: Job, offset: int, limit: int) -> View:
    """Oldest first."""

    def describe(wait: Round | StandaloneBarrier) -> View:
        return {
            "kind": wait.key.kind if isinstance(wait, Round) else "meeting",
            "title": wait.describe().removeprefix("in "),
            "size": wait.size,
            "arrived": wait.size - len(wait.absent) if isinstance(wait, Round) else len(wait.arrivals),
            **_wait_view(job, wait.explain(), wait.opened_at),
        }

    return _page(sorted(open_waits(job), key=lambda wait: wait.opened_at), offset, limit, describe)


def history(job: Job, offset: int, limit: int) -> View:
    """Newest first."""
    endings: list[tuple[int, Ending | None]] = list(reversed(job.history.endings.items()))
    if (generation := job.membership.generation) is not None and not generation.ended:
        endings.insert(0, (generation.number, None))

    def describe(item: tuple[int, Ending | None]) -> View:
        number, ending = item
        if ending is None:
            return {"generation": number, "state": job.state, "cause": None}
        if not isinstance(ending, GroupFailed):
            return {"generation": number, "state": "finished", "cause": None}
        _, message, details = ending.to_wire()
        text = message.removeprefix(f"generation {number} of {job.title} ended: ")
        return {"generation": number, "state": "ended", "cause": {**details, "text": text}}

    return _page(endings, offset, limit, describe)


PAGED_VIEWS: dict[str, Callable[[Job, int, int], View]] = {"members": members, "barriers": barriers, "history": history}


def of_job(job: Job, view: str, of_workers: bool, offset: int, limit: int) -> View:
    """The view that the operation `status` names."""
    shown = workers_of(job) if of_workers else job
    if shown is None:
        raise InvalidRequest(f"{job.title} has no workers that use rdzv")
    if view in PAGED_VIEWS:
        return PAGED_VIEWS[view](shown, offset, limit)
    found = summary(shown) if view == "summary" else overview(shown)
    return found if shown.is_known else found | {"state": "unknown"}


def server(facts: View, limits: Limits, connections: int) -> View:
    return facts | {
        "descriptors": limits.descriptors,
        "max_job_members": limits.max_job_members,
        "connections": connections,
    }


def spares_of(job: Job) -> int:
    return len(job.membership.queue) if job.state == "running" else 0


def workers_of(job: Job) -> Job | None:
    """The workers' job of the current generation, if any of them uses rdzv."""
    generation = job.membership.generation
    return job.children.get(generation.number) if generation is not None and not generation.ended else None


def open_waits(job: Job) -> Iterator[Round | StandaloneBarrier]:
    return chain(_open_rounds(job), job.standalone_barriers.open.values())


def joining_since(job: Job) -> float | None:
    """When the wait for the next generation began, if there is one."""
    if job.state not in ("forming", "recovering"):
        return None
    return job.membership.joining_since


def _open_rounds(job: Job) -> Iterable[Round]:
    return () if job.membership.generation is None else job.membership.generation.rounds


def _members(job: Job) -> list[Member]:
    return job.membership.generation.members if job.membership.generation else []


def _rank_states(job: Job, ranks: range) -> str:
    """One character for each rank."""
    generation, candidates = job.membership.generation, job.membership.queue.by_name
    if generation is None:
        return ""
    states = dict.fromkeys(ranks, ".")
    rounds = nsmallest(_SHOWN, _open_rounds(job), key=lambda round_: round_.opened_at)
    for round_ in rounds:
        states.update(dict.fromkeys(RankSet(round_.key.ranges or (0, round_.size)).within(ranks), "+"))
    for round_ in rounds:
        states.update(dict.fromkeys(round_.absent.within(ranks), "?"))
    for rank in ranks:
        member = generation.members[rank]
        if member not in job.membership.seats:
            states[rank] = "+" if generation.rounds.is_closing(rank) and generation.live else "x"
        elif member.session.is_silent:
            states[rank] = "s"
        elif generation.ended:
            states[rank] = "+" if member.spec.name in candidates else "?"
    return "".join(states.values())


def _joining(job: Job) -> View | None:
    membership, began_at = job.membership, joining_since(job)
    if began_at is None or membership.job_spec is None:
        return None
    job_spec, arrived = membership.job_spec, len(membership.queue)
    report, size = membership.who_is_missing(job_spec), job_spec.smallest
    if arrived >= size:
        size = max(job_spec.largest, arrived)
        if not report.absent:
            report = report._replace(
                text=f"enough have come: it starts when the last call of {job_spec.last_call:g} s ends"
            )
    return {"size": size, "arrived": arrived, **_wait_view(job, report, began_at)}


def _wait_view(job: Job, report: WaitReport, began_at: float) -> View:
    text, ranges, absent = report
    return {
        "seconds": _age(job, began_at),
        "missing": [[start, stop - 1] for start, stop in zip(ranges[::2], ranges[1::2], strict=True)],
        "absent": [absentee._asdict() for absentee in absent],
        "text": text.partition("\n")[0].rstrip(":"),
    }


def _late(job: Job) -> list[View]:
    seated = job.membership.seats.by_name
    return [
        {"rank": m.rank, "name": name, "host": m.spec.host, "times": times, "seconds": round(seconds, 3)}
        for name, (times, seconds) in job.lateness.worst(_SHOWN)
        if (m := seated.get(name))
    ]


def _page(items: Sequence[T], offset: int, limit: int, describe: Callable[[T], View]) -> View:
    end = offset + limit
    return {
        "items": list(map(describe, items[offset:end])),
        "total": len(items),
        "next": end if end < len(items) else None,
    }


def _age(job: Job, moment: float) -> float:
    return round(job.context.now - moment, 3)
