"""What holds of a job between any two steps.

A check is one pass over the state. The server runs it on each job that it restores, and the tests after every step.
"""

from __future__ import annotations

from collections import Counter

from rendezvous.core.base.limits import ENTRY_BYTES
from rendezvous.core.jobs.job import Job
from rendezvous.core.jobs.named_job import NamedJob
from rendezvous.core.membership.generation import Generation


class BrokenInvariant(Exception):
    """A fault in rdzv itself. The state cannot be trusted."""


def check_job(job: NamedJob) -> None:
    claimants, membership = job.reclaims.by_session, job.membership
    is_parked = all(each.join.request.wait is job.reclaims for each in claimants.values())
    _require(job, is_parked and not (claimants and membership.generation), "a claim outlives its request or its use")
    _require(job, membership.is_paused == bool(claimants), "it seals during a claim, or is paused without one")
    for child in job.children.values():
        _require(child, child.sessions or not child.is_orphan, "it outlives its agents and its sessions")
    for each in job.with_children():
        _require(each, each.account.used >= 0, "more memory was freed than was held")
        _check_sessions(each)
        _check_membership(each)
        if each.membership.generation is not None:
            _check_generation(each, each.membership.generation)


def _require(job: Job, condition: object, finding: str) -> None:
    if not condition:
        raise BrokenInvariant(f"{job.title}: {finding}")


def _check_sessions(job: Job) -> None:
    participants = job.participants
    holders = Counter(request.kept for session in job.sessions for request in session.lanes.values())
    holders.update(participants.kept_outcomes.values())
    large = {reply: count for reply, count in holders.items() if reply and reply.size > ENTRY_BYTES}
    _require(job, large == job.session_scope.holders, "a shared reply is kept for others than those who hold it")
    is_current = participants.kept_outcomes.keys() <= participants.generations.keys() <= job.sessions.keys()
    _require(
        job,
        is_current and job.viewers | job.standing.unfit.keys() <= job.sessions.keys(),
        "it remembers a session that has ended",
    )
    waits = (request.wait for each in job.sessions if each.connection is None for request in each.parked())
    _require(job, all(wait and wait.outlasts_caller for wait in waits), "a wait outlives its connection")


def _check_membership(job: Job) -> None:
    membership, queue, seats = job.membership, job.membership.queue, job.membership.seats
    is_deserted = not seats.by_name and not queue
    _require(job, (membership.job_spec is None) == is_deserted, "it has a size without members, or the reverse")
    is_indexed = seats.by_session == {member.session: member for member in seats.by_name.values()}
    _require(job, is_indexed and seats.awaited.keys() <= seats.by_name.keys(), "its lists of seats disagree")
    is_current = all(member.generation is membership.generation for member in seats.by_name.values())
    _require(job, is_current, "a seat is of an older generation")
    unblocked = {
        each.spec.name: each for each in queue.by_session.values() if not (each.blocker or each in queue.cordoned)
    }
    is_cordoned = job.standing.is_cordoned
    is_sorted = all(is_cordoned(each.spec) for each in queue.cordoned) and not any(
        is_cordoned(each.spec) for each in unblocked.values()
    )
    _require(job, is_sorted, "a cordoned host could get a seat, or the reverse")
    _require(
        job, job.planned_stop is None or job.state in ("running", "failing"), "a planned stop outlives its generation"
    )
    _require(job, unblocked == queue.by_name, "its lists of candidates disagree")
    is_parked = all(each.request.wait is each for each in queue.by_session.values())
    _require(job, is_parked, "a candidate has no join waiting")
    has_joined = seats.by_session.keys() | queue.by_session.keys() <= job.participants.generations.keys()
    _require(job, has_joined, "a member or a candidate has no session that asked to join")


def _check_generation(job: Job, generation: Generation) -> None:
    members, rounds, seats = generation.members, generation.rounds, job.membership.seats
    _require(job, job.membership.job_spec is not None, "it has a generation and no size")
    _require(job, generation.number <= job.last_generation, "a generation number would be used twice")
    _require(job, members and [m.rank for m in members] == list(range(generation.size)), "its ranks have a hole")
    _require(job, generation.live == (generation.cause is None and not generation.ended), "it is live with a cause")
    is_in_history = generation.number in job.history.endings
    _require(job, generation.ended == is_in_history, "its history and its generation disagree")
    _require(job, not (generation.ended and (rounds.open or rounds.exit)), "an ended generation has an open round")
    for member in members:
        if member not in seats:
            has_left_early = generation.live and not rounds.is_closing(member.rank)
            _require(job, not has_left_early, f"it is live without rank {member.rank}")
            has_gone = member.session not in job.sessions
            _require(job, not (has_gone and member.session.lanes), f"rank {member.rank} has gone, and keeps a request")
    is_open = all(0 < len(each.absent) < each.size for each in rounds if each is not rounds.exit)
    _require(job, is_open, "a round is empty or full")
