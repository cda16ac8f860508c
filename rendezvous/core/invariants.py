"""What holds of a core between any two steps.

A check is one pass over the state. The server runs it on each job that it restores, and the tests after every step.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from itertools import chain

from rendezvous.core.generation import Generation
from rendezvous.core.jobs import Job
from rendezvous.core.limits import ENTRY_BYTES


class BrokenInvariant(Exception):
    """A fault in rdzv itself. The state cannot be trusted."""


def check_jobs(jobs: Iterable[Job]) -> None:
    for job in jobs:
        for each in job.with_children():
            _check_sessions(each)
            _check_membership(each)
            if each.membership.generation is not None:
                _check_generation(each, each.membership.generation)
        for number, child in job.children.items():
            _require(child, child.sessions or not job.ending_of(number), "it outlives its agents and its sessions")


def _require(job: Job, condition: object, finding: str) -> None:
    if not condition:
        raise BrokenInvariant(f"{job.title}: {finding}")


def _check_sessions(job: Job) -> None:
    holders = Counter(request.kept for session in job.sessions for request in session.lanes.values())
    holders.update(session.outcome for session in job.sessions)
    shared = {reply: count for reply, count in holders.items() if reply and reply.size > ENTRY_BYTES}
    _require(job, shared == job.replies._holders, "a shared reply is kept for others than those who hold it")
    for session in job.sessions:
        member, candidate = session.member, session.candidate
        is_seated = member is None or job.membership.seated.get(member.profile.name) is member
        _require(job, is_seated, "a session is a member without a seat")
        _require(job, candidate is None or candidate.request.wait is candidate, "a candidate has no join waiting")
        for request in session.parked():
            assert request.wait is not None
            _require(job, session.connection is not None or request.wait.stands, "a wait outlives its connection")


def _check_membership(job: Job) -> None:
    membership = job.membership
    lobby, seated = membership.lobby.candidates, membership.seated
    _require(
        job, (membership.terms is None) == (not seated and not lobby), "it has terms without members, or the reverse"
    )
    for name, member in seated.items():
        is_current = member.generation is membership.generation and member.session.member is member
        _require(job, is_current and member.session in job.sessions, f"the seat of {name!r} has no session")
    for name, candidate in lobby.items():
        _require(job, candidate.session.candidate is candidate, f"{name!r} is in the lobby without a session")


def _check_generation(job: Job, generation: Generation) -> None:
    members, rounds = generation.members, generation.rounds
    _require(job, job.membership.terms is not None, "it has a generation and no terms")
    _require(job, generation.number <= job.last_generation, "a generation number would be used twice")
    _require(job, members and [m.rank for m in members] == list(range(len(members))), "its ranks have a hole")
    _require(job, generation.live == (generation.cause is None and not generation.ended), "it is live with a cause")
    _require(job, generation.ended == (generation.number in job.history), "its history and its generation disagree")
    _require(job, not (generation.ended and (rounds.open or rounds.exit)), "an ended generation has an open round")
    for member in members:
        has_left_early = member.session.member is not member and not rounds.is_closing(member)
        _require(job, not (generation.live and has_left_early), f"it is live without rank {member.rank}")
        has_gone = member.session not in job.sessions
        _require(job, not (has_gone and member.session.lanes), f"rank {member.rank} has gone, and keeps a request")
    for round_ in chain.from_iterable(rounds.open.values()):
        _require(job, 0 < len(round_.absent) < round_.size, f"a round {round_.describe()} is empty or full")
