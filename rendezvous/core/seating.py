"""The making of a new generation's members out of those in the lobby."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import NamedTuple

from rdzv.protocol.framing import Reply
from rdzv.protocol.messages import RankAssignment
from rendezvous.core.generation import Generation, Member
from rendezvous.core.lobby import Lobby
from rendezvous.core.ranks import assign_seats, column, order_members
from rendezvous.core.sessions import Session


class Seating(NamedTuple):
    members: dict[str, Member]  # by name
    ranks: dict[str, int]
    first_seat: RankAssignment


def seat_members(
    generation: Generation,
    size: int,
    lobby: Lobby,
    last_ranks: Mapping[str, int],
    survivors: Container[Session],
    restarts: int,
) -> Seating:
    """Take `size` candidates out of the lobby, and answer each with its seat."""
    profiles = [candidate.profile for candidate in lobby.candidates.values()]
    ordered = order_members(profiles, size, last_ranks, len(last_ranks))
    seats, names = assign_seats(ordered, generation.number, restarts), column("name", ordered)
    ranks, members = dict(zip(names, range(size), strict=True)), {}
    keeps_rows, only_this = generation.context.keeps_rows, (generation.number,)
    for name, candidate in lobby.take(ranks).items():  # in order of arrival, as they lie in memory
        session, rank = candidate.session, ranks[name]
        member = members[name] = Member(generation, rank, session, candidate.profile, session in survivors)
        session.member, session.candidate = member, None
        session.generations = session.generations[-1:] + only_this
        if keeps_rows:
            member.save()
            session.save()
        candidate.request.commit(Reply("ok", seats[rank]))
    generation.members += map(members.__getitem__, names)
    return Seating(members, ranks, seats[0])
