"""What an operator is shown of a job: one set of answers for `rdzv status`, the JSON API and the page.

Looking changes nothing. The costliest view is one short pass over the members.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from heapq import nsmallest
from itertools import chain
from typing import Any, TypeVar

from rdzv.protocol.framing import Reply
from rendezvous.core.generation import Member
from rendezvous.core.jobs import Job, Jobs
from rendezvous.core.lobby import Candidate
from rendezvous.core.meetings import Meeting
from rendezvous.core.rank_set import RankSet
from rendezvous.core.rounds import Round
from rendezvous.core.sessions import Holdup

T = TypeVar("T")
View = dict[str, Any]

JOB_STATES = ("forming", "running", "failing", "recovering", "finished", "failed", "idle")
RANK_STATES = {".": "running", "+": "arrived", "?": "awaited", "s": "silent", "x": "dead"}

_SHOWN = 10  # barriers, late members and generations in a job's overview


def summary(job: Job) -> View:
    membership, generation = job.membership, job.membership.generation
    terms, outcome = membership.terms, job.outcome and job.outcome.payload[2]
    waits = [wait for each in filter(None, (job, workers_of(job))) for wait in open_waits(each)]
    beginnings = [*(wait.opened_at for wait in waits), joining_since(job)]
    began_at = min((moment for moment in beginnings if moment is not None), default=None)
    return {
        "job": job.name,
        "state": state_of(job),
        "generation": job.last_generation,
        "size": len(generation.members) if generation else 0,
        "world_size": generation.world_size if generation else 0,
        "min_size": terms and terms.min_size,
        "max_size": terms and terms.max_size,
        "spares": spares_of(job),
        "restarts": membership.restarts,
        "open_barriers": len(waits),
        "waited_seconds": None if began_at is None else _age(job, began_at),
        "sessions": job.session_count,
        "keys": len(job.store.store.values),
        "bytes": job.account.used,
        "outcome": outcome and {name: outcome[name] for name in ("failed", "reason", "detail")},
    }


def overview(job: Job) -> View:
    workers = workers_of(job)
    return summary(job) | {
        "ranks": _rank_states(job, range(len(_seated(job)))),
        "joining": _joining(job),
        "barriers": barriers(job, 0, _SHOWN)["items"],
        "late": _late(job),
        "generations": history(job, 0, _SHOWN)["items"],
        "workers": workers and overview(workers),
    }


def jobs(all_jobs: Jobs, offset: int, limit: int) -> View:
    shown = sorted(name for name, job in all_jobs.by_name.items() if job.is_known)
    return _page(shown, offset, limit, lambda name: summary(all_jobs.by_name[name]))


def members(job: Job, offset: int, limit: int) -> View:
    """By rank, and then those who wait for a seat."""
    seated, candidates = _seated(job), job.membership.lobby.candidates
    on_page = seated[offset : offset + limit]
    states = _rank_states(job, range(offset, offset + len(on_page)))
    others = [each for each in candidates.values() if each.session.member is None]
    other_state = "spare" if state_of(job) == "running" else "joining"

    def describe(each: Member | Candidate) -> View:
        rank, profile = each.rank if isinstance(each, Member) else None, each.profile
        return {
            "rank": rank,
            "state": other_state if rank is None else RANK_STATES[states[rank - offset]],
            **{field: getattr(profile, field) for field in ("name", "host", "address", "slots", "role", "topology")},
            "silent_seconds": _age(job, each.session.heard_at),
            "activity": each.session.activity(),
        }

    everyone: list[Member | Candidate] = [*seated, *others]
    return _page(everyone, offset, limit, describe)


def barriers(job: Job, offset: int, limit: int) -> View:
    """Oldest first."""

    def describe(wait: Round | Meeting) -> View:
        return {
            "kind": wait.key.kind if isinstance(wait, Round) else "meeting",
            "title": wait.describe().removeprefix("in "),
            "size": wait.size,
            "arrived": wait.size - len(wait.absent) if isinstance(wait, Round) else len(wait.arrivals),
            **_holdup(job, wait.explain(), wait.opened_at),
        }

    return _page(sorted(open_waits(job), key=lambda wait: wait.opened_at), offset, limit, describe)


def history(job: Job, offset: int, limit: int) -> View:
    """Newest first."""
    endings: list[tuple[int, Reply | None]] = list(reversed(job.history.items()))
    if (generation := job.membership.generation) is not None and not generation.ended:
        endings.insert(0, (generation.number, None))

    def describe(item: tuple[int, Reply | None]) -> View:
        number, ending = item
        if ending is None:
            return {"generation": number, "state": state_of(job), "cause": None}
        name, message, details = ending.payload
        if name != "GroupFailed":
            return {"generation": number, "state": "finished", "cause": None}
        text = message.removeprefix(f"generation {number} of {job.title} ended: ")
        return {"generation": number, "state": "ended", "cause": {**details, "text": text}}

    return _page(endings, offset, limit, describe)


PAGED_VIEWS: dict[str, Callable[[Job, int, int], View]] = {"members": members, "barriers": barriers, "history": history}


def state_of(job: Job) -> str:
    generation = job.membership.generation
    if generation is not None:
        return "running" if generation.live else "recovering" if generation.ended else "failing"
    if job.membership.terms is not None:
        return "forming"
    if job.outcome is not None:
        return "failed" if job.outcome.payload[2]["failed"] else "finished"
    return "idle"


def spares_of(job: Job) -> int:
    return len(job.membership.lobby) if state_of(job) == "running" else 0


def workers_of(job: Job) -> Job | None:
    """The workers' job of the current generation, if any of them uses rdzv."""
    generation = job.membership.generation
    return job.children.get(generation.number) if generation is not None and not generation.ended else None


def open_waits(job: Job) -> Iterator[Round | Meeting]:
    return chain(_open_rounds(job), job.meetings.open.values())


def joining_since(job: Job) -> float | None:
    """When the wait for the next generation began, if there is one."""
    if state_of(job) not in ("forming", "recovering"):
        return None
    return job.membership.gathering_since


def _open_rounds(job: Job) -> Iterable[Round]:
    if (generation := job.membership.generation) is None:
        return ()
    return chain(chain.from_iterable(generation.rounds.open.values()), filter(None, [generation.rounds.exit]))


def _seated(job: Job) -> list[Member]:
    return job.membership.generation.members if job.membership.generation else []


def _rank_states(job: Job, ranks: range) -> str:
    """One character for each rank."""
    generation, candidates = job.membership.generation, job.membership.lobby.candidates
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
        if member.session.member is not member:
            states[rank] = "+" if generation.rounds.is_closing(member) and generation.live else "x"
        elif member.session.is_silent:
            states[rank] = "s"
        elif generation.ended:
            states[rank] = "+" if member.profile.name in candidates else "?"
    return "".join(states.values())


def _joining(job: Job) -> View | None:
    membership, began_at = job.membership, joining_since(job)
    if began_at is None or membership.terms is None:
        return None
    terms, arrived = membership.terms, len(membership.lobby)
    holdup, size = membership.who_is_missing(terms), terms.smallest
    if arrived >= size:
        size = max(terms.largest, arrived)
        if not holdup.absent:
            holdup = holdup._replace(
                text=f"enough have come: it starts when the last call of {terms.last_call:g} s ends"
            )
    return {"size": size, "arrived": arrived, **_holdup(job, holdup, began_at)}


def _holdup(job: Job, holdup: Holdup, began_at: float) -> View:
    text, ranges, absent = holdup
    return {
        "seconds": _age(job, began_at),
        "missing": [[start, stop - 1] for start, stop in zip(ranges[::2], ranges[1::2], strict=True)],
        "absent": [absentee._asdict() for absentee in absent],
        "text": text.partition("\n")[0].rstrip(":"),
    }


def _late(job: Job) -> list[View]:
    seated = job.membership.seated
    return [
        {"rank": m.rank, "name": name, "host": m.profile.host, "times": times, "seconds": round(seconds, 3)}
        for name, (times, seconds) in job.membership.lateness.worst(_SHOWN)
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
