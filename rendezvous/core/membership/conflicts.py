"""What is in a candidate's way: a member that has its name or its rank or joined on other terms, or a limit."""

from __future__ import annotations

from collections.abc import Mapping, Reversible

from rdzv.protocol.errors import Conflict, OtherLaunch
from rdzv.protocol.messages import PLANNED_STOP_SECONDS, RESTARTS_WITHOUT_LIMIT, JobSpec, Policy
from rendezvous.core.base.limits import Limits
from rendezvous.core.base.wording import rank_noun, who
from rendezvous.core.membership.generation import Generation, Member, Seats
from rendezvous.core.membership.join_queue import Blocker, Candidate, JoinQueue
from rendezvous.core.membership.ranks import order_members


def find_other_terms(
    candidate: Candidate, job_spec: JobSpec, policy: Policy, is_stranger: bool, queue: JoinQueue, seats: Seats
) -> Blocker | None:
    """`is_stranger` says that the candidate is an agent of another launch than the members'."""
    difference = _difference(candidate, job_spec, policy)
    if difference is None and (rival := _of_another_launch(candidate, queue)) is not None:
        text = f"{who(rival.spec)} has joined {candidate.session.scope.job.title} with another RDZV_LAUNCH_ID"
        return Blocker(rival.session, OtherLaunch(f"{text}: give each launch a name of its own"))
    if difference is None and not is_stranger:
        return None
    present: Reversible[Candidate | Member] = queue.by_name.values() or seats.by_name.values()
    other, title = next(reversed(present)), candidate.session.scope.job.title
    if difference is None:
        text = f"{title} is in use by a launch with another command or id: give this one a name of its own"
        return Blocker(other.session, OtherLaunch(f"{text}, or pass --spare if this host is meant for that job"))
    ours, theirs = difference
    text = f"{who(candidate.spec)} joined {title} with {ours}, but {who(other.spec)} joined it with {theirs}"
    return Blocker(other.session, Conflict(text))


def find_holder(candidate: Candidate, queue: JoinQueue, seats: Seats, generation: Generation | None) -> Blocker | None:
    spec, name = candidate.spec, candidate.spec.name
    holder = queue.by_name.get(name) or seats.by_name.get(name)
    if holder is not None and holder.session is not candidate.session:
        title = candidate.session.scope.job.title
        return Blocker(holder.session, Conflict(f"the name {name!r} in {title} is held by {who(holder.spec)}"))
    holder = None if spec.rank is None else _requester_of(spec.rank, queue, seats, generation)
    if holder is not None and holder.session is not candidate.session:
        text = f"{who(spec)} asked for {rank_noun(spec.is_agent)} {spec.rank}, held by {who(holder.spec)}"
        return Blocker(holder.session, Conflict(text))
    return None


def other_restart_rules(candidate: Candidate, theirs: JobSpec, policy: Policy) -> tuple[str, str] | None:
    """Its own and the job's, where they differ. A member that does not give a rule goes by the job's."""
    rules: list[tuple[str, float | None, float | None]] = [
        ("max_restarts", candidate.job_spec.max_restarts, theirs.max_restarts)
    ]
    rules += zip(Policy._fields, candidate.policy or (), policy, strict=False)
    differing = [
        (_setting(name, own, candidate.spec.is_agent), _setting(name, other, candidate.spec.is_agent))
        for name, own, other in rules
        if own != other and own is not None and other is not None
    ]
    return (", ".join(each[0] for each in differing), ", ".join(each[1] for each in differing)) if differing else None


def _of_another_launch(candidate: Candidate, queue: JoinQueue) -> Candidate | None:
    """Those in the queue agree with each other, so one comparison is enough."""

    def given_id(each: Candidate) -> str | None:
        return each.launch.launch_id if each.launch and each.launch.is_id_given and not each.launch.is_spare else None

    other = next(filter(given_id, queue.by_name.values()), None) if given_id(candidate) else None
    return other if other is not None and given_id(other) != given_id(candidate) else None


def _difference(candidate: Candidate, theirs: JobSpec, policy: Policy) -> tuple[str, str] | None:
    ours = candidate.job_spec
    if ours.sizes != theirs.sizes:
        return ours.describe_size(), theirs.describe_size()
    if ours.agree_on and theirs.agree_on and ours.agree_on != theirs.agree_on:
        return ours.agree_on, theirs.agree_on
    return other_restart_rules(candidate, theirs, policy) if candidate.spec.is_agent else None


def _setting(name: str, value: float, as_flag: bool) -> str:
    if isinstance(value, bool):
        return f"{'no ' * value}--no-bench" if as_flag else f"{name}={value}"
    if as_flag and (name, value) == ("stop_timeout", PLANNED_STOP_SECONDS):
        return "no --stop-timeout"
    text = "inf" if value == RESTARTS_WITHOUT_LIMIT else f"{value:.10g}"
    return f"--{name.replace('_', '-')} {text}" if as_flag else f"{name}={text}"


def _requester_of(
    rank: int, queue: JoinQueue, seats: Seats, generation: Generation | None
) -> Candidate | Member | None:
    if generation is not None and (member := generation.members[rank]).spec.rank == rank and member in seats:
        return member
    return queue.by_requested_rank.get(rank)


def check_newcomer(limits: Limits, job_spec: JobSpec, slots: int, queue: JoinQueue, running: Generation | None) -> None:
    """A newcomer that would be a spare is checked again by `check_seal`, when it is about to get a seat."""
    members, workers = len(queue.by_name), queue.workers
    if running is not None:
        members, workers = members + running.size, workers + running.world_size
    if members >= job_spec.max_size:
        members = workers = 0
    still_to_come = job_spec.min_size - members - 1 if members < job_spec.min_size else 0
    if (least := workers + slots + still_to_come) > limits.max_job_workers:
        limits.check("max_job_workers", least, "the least number of the job's workers")


def check_seal(limits: Limits, size: int, queue: JoinQueue, last_ranks: Mapping[str, int]) -> None:
    if queue.workers > limits.max_job_workers:
        specs = [candidate.spec for candidate in queue.by_name.values()]
        workers = sum(spec.slots for spec in order_members(specs, size, last_ranks, len(last_ranks)))
        limits.check("max_job_workers", workers, "the number of the job's workers")
