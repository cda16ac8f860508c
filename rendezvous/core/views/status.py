"""What an operator is shown of a job: one set of answers for `rdzv status`, the JSON API and the page.

A view changes nothing. The costliest view is one short pass over the members.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from heapq import nlargest, nsmallest
from itertools import chain, islice
from typing import cast

from rdzv.protocol.errors import Absentee, InvalidRequest
from rdzv.protocol.messages import MemberSpec
from rdzv.protocol.ranges import runs_of
from rendezvous.core.base.limits import Limits
from rendezvous.core.base.rank_set import RankSet
from rendezvous.core.base.requests import WaitReport
from rendezvous.core.base.wording import DETAILED_MEMBERS
from rendezvous.core.jobs.hangs.stacks import Ranks
from rendezvous.core.jobs.job import Job
from rendezvous.core.jobs.registry import JobRegistry
from rendezvous.core.membership.generation import Member, ProcessManagerWait
from rendezvous.core.membership.join_queue import Candidate
from rendezvous.core.membership.standing import Mark, is_same_host
from rendezvous.core.sync.round import Round
from rendezvous.core.sync.standalone import StandaloneBarrier
from rendezvous.core.views import hangs, record, shapes
from rendezvous.core.views.shapes import RANK_STATES, Overview, Page, Summary, page

OpenWait = Round | StandaloneBarrier | ProcessManagerWait

_SHOWN = 10  # barriers, late members and generations in a job's overview


def state_of(job: Job) -> tuple[str, str | None]:
    """With the reason, if it has ended without finishing."""
    state, outcome = job.state, job.outcome if job.is_known else record.outcome(job)
    has_nobody = job.membership.job_spec is None and not (job.standing.unfit or job.membership.queue.cordoned)
    if has_nobody and state != "recovering" and (desertion := job.record and job.record.desertion):
        return "failed" if desertion.has_failed else "stopped", desertion.reason
    if outcome is not None and (state in ("finished", "failed") or not job.is_known):
        return ("failed", outcome.reason) if outcome.failed else ("finished", None)
    return state, None


def summary(job: Job) -> Summary:
    membership, generation = job.membership, job.membership.generation
    job_spec, (state, reason) = membership.job_spec, state_of(job)
    outcome = job.outcome if job.is_known else record.outcome(job) or job.outcome
    waits = [wait for each in filter(None, (job, job.workers_job)) for wait in open_waits(each)]
    beginnings = [*(wait.opened_at for wait in waits), joining_since(job)]
    began_at = min((moment for moment in beginnings if moment is not None), default=None)
    return {
        "job": job.name,
        "state": state,
        "reason": reason,
        "generation": job.last_generation if job.is_known else record.last_generation(job),
        "of_agents": membership.of_agents,
        "size": len(generation.members) if generation else 0,
        "world_size": generation.world_size if generation else 0,
        "min_size": job_spec and job_spec.min_size,
        "max_size": job_spec and job_spec.max_size,
        "spares": spares_of(job),
        "joined": None if joining_since(job) is None else len(membership.queue),
        "restarts": record.restarts(job) if state in shapes.ENDED_STATES else job.restarts,
        "open_barriers": len(waits),
        "waited_seconds": None if began_at is None else _age(job, began_at),
        "sessions": job.session_count,
        "keys": len(job.kv.store.values),
        "bytes": job.account.used,
        "outcome": None
        if outcome is None
        else cast(shapes.Outcome, outcome.to_wire()[2] | {"launch_ids": job.launch_ids}),
        "hang": hangs.current(job, with_stacks=False),
        **record.times(job),
    }


def overview(job: Job) -> Overview:
    workers, ranks = job.workers_job, _rank_states(job, range(len(_members(job))))
    generations, hosts = record.history(job, 0, _SHOWN), standing(job, 0, DETAILED_MEMBERS)
    return {
        **summary(job),
        "ranks": ranks,
        "unseated": "".join(_state_without_seat(job, each.spec) for each in _unseated(job)),
        "timeline": record.timeline(job),
        "silent": _silent(job, ranks),
        "hang": hangs.current(job, with_stacks=True),
        "slow": hangs.slow(job),
        "planned_stop": _planned_stop(job),
        "standing": hosts["items"],
        "standing_count": hosts["total"],
        "key_waits": _key_waits(job),
        "joining": _joining(job),
        "barriers": barriers(job, 0, _SHOWN)["items"],
        "late": _late(job),
        "generations": generations["items"],
        "generation_count": generations["total"],
        "workers": None if workers is None else overview(workers),
    }


def jobs(all_jobs: JobRegistry, offset: int, limit: int) -> Page[Summary]:
    shown = sorted({name for name, job in all_jobs.by_name.items() if job.is_known} | all_jobs.records.by_name.keys())
    return page(shown, offset, limit, lambda name: summary(cast(Job, all_jobs.for_view(name))))


def members(job: Job, offset: int, limit: int, find: str = "") -> Page[shapes.MemberView]:
    """By rank, and then those who wait for a seat. `find` is a rank of either kind, or in a host or a name."""
    seated = _members(job)
    span = range(len(seated)) if find else range(len(seated))[offset : offset + limit]
    states = _rank_states(job, span)

    def describe(each: Member | Candidate) -> shapes.MemberView:
        rank, spec = each.rank if isinstance(each, Member) else None, each.spec
        return {
            "rank": rank,
            "worker_ranks": _worker_ranks(each) if isinstance(each, Member) else None,
            "state": RANK_STATES[_state_without_seat(job, spec) if rank is None else states[rank - span.start]],
            "name": spec.name,
            "host": spec.host,
            "address": spec.address,
            "slots": spec.slots,
            "role": spec.role,
            "topology": spec.topology,
            "silent_seconds": _age(job, each.session.heard_at),
            "activity": each.session.activity(),
        }

    everyone: list[Member | Candidate] = [*seated, *_unseated(job)]
    return page(_matching(everyone, find) if find else everyone, offset, limit, describe)


def _unseated(job: Job) -> list[Candidate]:
    """Those who wait for a seat, but for members of the last generation, which are shown in their places."""
    queue, generation = job.membership.queue, job.membership.generation
    waiting = [*queue.by_name.values(), *queue.cordoned]
    placed = {each.session for each in generation.members} if waiting and generation and generation.ended else set()
    return [each for each in waiting if each.session not in placed]


def _state_without_seat(job: Job, spec: MemberSpec) -> str:
    if job.standing.is_cordoned(spec):
        return "c"
    return "j" if job.state != "running" else "b" if job.standing.is_benched(spec) else "_"


def barriers(job: Job, offset: int, limit: int) -> Page[shapes.BarrierView]:
    """Oldest first."""

    def describe(wait: OpenWait) -> shapes.BarrierView:
        if isinstance(wait, ProcessManagerWait):
            size = _members(job)[0].generation.world_size
            arrived = size - len(RankSet(wait.report.missing))
            return {"kind": "pmi", "title": "MPI's start or end", **_wait_view(job, size, arrived, *wait)}
        arrived = wait.size - len(wait.absent) if isinstance(wait, Round) else len(wait.arrivals)
        return {
            "kind": wait.key.kind if isinstance(wait, Round) else "meeting",
            "title": wait.describe().removeprefix("in "),
            **_wait_view(job, wait.size, arrived, wait.explain(), wait.opened_at),
        }

    return page(sorted(open_waits(job), key=lambda wait: wait.opened_at), offset, limit, describe)


def marks(job: Job) -> Iterator[tuple[str, Mark]]:
    yield from (("unfit", mark) for mark in job.standing.unfit.values())
    for state, by_host in job.standing.marks.items():
        yield from ((state, mark) for mark in by_host.values())


def standing(job: Job, offset: int, limit: int) -> Page[shapes.StandingView]:
    found = list(marks(job))
    seated = {member.spec.host.casefold() for member in job.membership.seats.by_name.values()} if found else set()

    def describe(each: tuple[str, Mark]) -> shapes.StandingView:
        state, (host, reason, since, _) = each
        has_seat = job.state == "running" and any(is_same_host(host, each) for each in seated)
        return {"host": host, "state": state, "reason": reason, "since": round(since, 3), "has_seat": has_seat}

    return page(found, offset, limit, describe)


def _planned_stop(job: Job) -> shapes.StopView | None:
    stop, generation = job.planned_stop, job.membership.generation
    if stop is None or generation is None:
        return None
    return {
        "reason": stop.cause.describe(generation.members[stop.cause.rank].spec),
        "after_step": stop.last_position and stop.last_position[1],
        "seconds": round(job.context.now - stop.asked_at, 3),
    }


PAGED_VIEWS: dict[str, Callable[[Job, int, int], object]] = {
    "members": members,
    "barriers": barriers,
    "history": record.history,
    "standing": standing,
}


def of_job(job: Job, view: str, of_workers: bool, offset: int, limit: int) -> object:
    """The view that the operation `status` names."""
    shown = job.workers_job if of_workers else job
    if shown is None:
        raise InvalidRequest(f"{job.title} has no workers that use rdzv")
    if view in PAGED_VIEWS:
        return PAGED_VIEWS[view](shown, offset, limit)
    found = summary(shown) if view == "summary" else overview(shown)
    # A sidecar reads the summary for the outcome, which a job's name keeps for a shorter time than its record.
    is_known = shown.is_known or (view == "job" and job.root.record is not None)
    return found if is_known else {**found, "state": "unknown", "reason": None, "outcome": None}


def server(facts: dict[str, object], limits: Limits, connections: int) -> shapes.ServerView:
    own = {"descriptors": limits.descriptors, "max_job_members": limits.max_job_members, "connections": connections}
    return cast(shapes.ServerView, facts | own)


def spares_of(job: Job) -> int:
    queue = job.membership.queue
    benched = sum(job.standing.is_benched(each.spec) for each in queue.by_name.values()) if job.standing.benched else 0
    return len(queue) - benched if job.state == "running" else 0


def open_waits(job: Job) -> Iterator[OpenWait]:
    generation = job.membership.generation
    manager = None if generation is None else generation.process_manager
    in_mpi = None if manager is None else manager.open_wait()
    return chain(_open_rounds(job), job.standalone_barriers.open.values(), [in_mpi] if in_mpi else ())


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
            waiting = job.membership.queue.by_session.get(member.session)
            is_done = generation.rounds.is_closing(rank) and generation.live
            states[rank] = "c" if waiting in job.membership.queue.cordoned else "+" if is_done or waiting else "x"
        elif member.session.is_silent:
            states[rank] = "s"
        elif generation.ended:
            states[rank] = "+" if member.spec.name in candidates else "?"
    if job.root.watch is not None and (hang := job.root.watch.hang) is not None:
        suspects = (
            generation.member_of(each.rank) for each in hang.diagnosis.suspects if each.rank < generation.world_size
        )
        states.update({rank: "!" for rank in suspects if states.get(rank) in (".", "+", "?")})
    return "".join(states.values())


def _joining(job: Job) -> shapes.JoiningView | None:
    membership, began_at = job.membership, joining_since(job)
    if began_at is None or (job_spec := membership.job_spec) is None:
        return None
    view = _wait_view(job, job_spec.largest, len(membership.queue), membership.who_is_missing(job_spec), began_at)
    seconds = membership.last_call_seconds_left
    return {**view, "needed": job_spec.smallest, "last_call_seconds": seconds and round(seconds, 3)}


def _wait_view(job: Job, size: int, arrived: int, report: WaitReport, began_at: float) -> shapes.WaitView:
    text, ranges, absent = report
    return {
        "size": size,
        "arrived": arrived,
        "seconds": _age(job, began_at),
        "missing": runs_of(ranges),
        "absent": list(map(_absent, absent)),
        "text": text.partition("\n")[0].rstrip(":"),
    }


def _absent(absentee: Absentee) -> shapes.AbsentView:
    return cast(shapes.AbsentView, absentee._asdict())


def _worker_ranks(member: Member) -> list[int]:
    ranks = member.generation.worker_ranks(member.rank)
    return [ranks[0], ranks[-1]]


def _matching(everyone: list[Member | Candidate], find: str) -> list[Member | Candidate]:
    """The members with that rank or node rank come before those whose names merely hold its digits."""
    word, first = find.casefold(), everyone[0] if everyone else None
    found: list[Member | Candidate] = []
    if isinstance(first, Member) and word.isdecimal() and int(word) < first.generation.world_size:
        ranks = dict.fromkeys([first.generation.member_of(int(word)), int(word)])
        found += [everyone[rank] for rank in ranks if rank < first.generation.size]
    named = (each for each in everyone if word in f"{each.spec.host}\n{each.spec.name}".casefold())
    return found + [each for each in named if each not in found]


def _silent(job: Job, states: str) -> list[shapes.SilentView]:
    silent = (member for member, state in zip(_members(job), states, strict=True) if state == "s")
    return [
        {**_absent(member.generation.absentee(member.rank)), "worker_ranks": _worker_ranks(member)}
        for member in islice(silent, DETAILED_MEMBERS if "s" in states else 0)
    ]


def _key_waits(job: Job) -> list[shapes.KeyWaitView]:
    """Those with the most waiters first. A client that has not joined has no rank."""
    waiters: dict[str, list[Member | None]] = defaultdict(list)
    for session in job.sessions if job.waits_account.used else ():
        for request in session.parked():
            if request.wait is not None and request.wait.is_for_keys:
                waiters[request.wait.describe()].append(job.membership.seats.by_session.get(session))
    return [
        {
            "title": title,
            "count": len(found),
            "ranks": runs_of(Ranks.of(member.rank for member in found if member).ranges),
            "hosts": list(islice({member.spec.host: None for member in found if member}, _SHOWN)),
        }
        for title, found in nlargest(_SHOWN, waiters.items(), key=lambda item: len(item[1]))
    ]


def _late(job: Job) -> list[shapes.LateView]:
    seated = job.membership.seats.by_name
    return [
        {"rank": m.rank, "name": name, "host": m.spec.host, "times": times, "seconds": round(seconds, 3)}
        for name, (times, seconds) in job.lateness.worst(_SHOWN)
        if (m := seated.get(name))
    ]


def _age(job: Job, moment: float) -> float:
    return round(job.context.now - moment, 3)
