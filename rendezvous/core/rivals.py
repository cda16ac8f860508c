"""Who stands in a candidate's way."""

from __future__ import annotations

from collections.abc import Reversible
from typing import TYPE_CHECKING, NamedTuple

from rdzv.protocol.messages import JobSpec
from rendezvous.core.generation import Member
from rendezvous.core.lobby import Candidate
from rendezvous.core.sessions import Session
from rendezvous.core.wording import who

if TYPE_CHECKING:
    from rendezvous.core.membership import Membership


class Rival(NamedTuple):
    session: Session
    conflict: str  # what the candidate is told if the rival turns out to be alive


def rival_of(candidate: Candidate, membership: Membership, terms: JobSpec) -> Rival | None:
    """Someone who joined on other terms, holds the name, or has requested the rank."""
    profile, name = candidate.profile, candidate.profile.name
    agrees = candidate.terms is terms
    if agrees and profile.rank is None and name not in membership.lobby.candidates and name not in membership.seated:
        return None
    title = membership.job.title
    if not agrees and (difference := _difference(candidate.terms, terms)):
        present: Reversible[Candidate | Member] = membership.lobby.candidates.values() or membership.seated.values()
        witness = next(reversed(present))
        return Rival(
            witness.session,
            f"{who(profile)} joined {title} with {difference[0]}, "
            f"but {who(witness.profile)} joined it with {difference[1]}",
        )
    holder = membership.lobby.candidates.get(name) or membership.seated.get(name)
    if holder is not None and holder.session is not candidate.session:
        return Rival(holder.session, f"the name {name!r} in {title} is held by {who(holder.profile)}")
    holder = None if profile.rank is None else _requester_of(profile.rank, membership)
    if holder is not None and holder.session is not candidate.session:
        return Rival(holder.session, f"{who(profile)} asked for rank {profile.rank}, held by {who(holder.profile)}")
    return None


def _difference(ours: JobSpec, theirs: JobSpec) -> tuple[str, str] | None:
    if ours.sizes != theirs.sizes:
        return ours.describe_size(), theirs.describe_size()
    if ours.agree_on and theirs.agree_on and ours.agree_on != theirs.agree_on:
        return ours.agree_on, theirs.agree_on
    return None


def _requester_of(rank: int, membership: Membership) -> Candidate | Member | None:
    if membership.generation is not None:
        member = membership.generation.members[rank]
        if member.profile.rank == rank and member.session.member is member:
            return member
    return membership.lobby.by_requested_rank.get(rank)
