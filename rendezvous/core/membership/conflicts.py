"""Whether another member is in a candidate's way: it has the name or the rank, or joined with another size."""

from __future__ import annotations

from collections.abc import Reversible

from rdzv.protocol.messages import JobSpec
from rendezvous.core.base.wording import who
from rendezvous.core.membership.generation import Generation, Member
from rendezvous.core.membership.join_queue import Blocker, Candidate, JoinQueue
from rendezvous.core.membership.seats import Seats


def find_blocker(
    candidate: Candidate, job_spec: JobSpec, queue: JoinQueue, seats: Seats, generation: Generation | None
) -> Blocker | None:
    spec, name = candidate.spec, candidate.spec.name
    agrees = candidate.job_spec is job_spec
    if agrees and spec.rank is None and name not in queue.by_name and name not in seats.by_name:
        return None
    title = candidate.session.scope.job.title
    if not agrees and (difference := _difference(candidate.job_spec, job_spec)):
        present: Reversible[Candidate | Member] = queue.by_name.values() or seats.by_name.values()
        other = next(reversed(present))
        text = f"{who(spec)} joined {title} with {difference[0]}, but {who(other.spec)} joined it with {difference[1]}"
        return Blocker(other.session, text)
    holder = queue.by_name.get(name) or seats.by_name.get(name)
    if holder is not None and holder.session is not candidate.session:
        return Blocker(holder.session, f"the name {name!r} in {title} is held by {who(holder.spec)}")
    holder = None if spec.rank is None else _requester_of(spec.rank, queue, seats, generation)
    if holder is not None and holder.session is not candidate.session:
        return Blocker(holder.session, f"{who(spec)} asked for rank {spec.rank}, held by {who(holder.spec)}")
    return None


def _difference(ours: JobSpec, theirs: JobSpec) -> tuple[str, str] | None:
    if ours.sizes != theirs.sizes:
        return ours.describe_size(), theirs.describe_size()
    if ours.agree_on and theirs.agree_on and ours.agree_on != theirs.agree_on:
        return ours.agree_on, theirs.agree_on
    return None


def _requester_of(
    rank: int, queue: JoinQueue, seats: Seats, generation: Generation | None
) -> Candidate | Member | None:
    if generation is not None and (member := generation.members[rank]).spec.rank == rank and member in seats:
        return member
    return queue.by_requested_rank.get(rank)
