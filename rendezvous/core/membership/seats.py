"""Which members of the latest generation still have a right to a seat in the next."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rendezvous.core.membership.generation import Member
from rendezvous.core.sessions.session import Session


class Seats:
    """A member is seated from the seal until it dies, leaves, or fails to rejoin in time."""

    def __init__(self) -> None:
        self.by_name: dict[str, Member] = {}
        self.by_session: dict[Session, Member] = {}
        self.awaited: dict[str, Member] = {}  # the seated who have not yet asked to rejoin, by name
        self.last_ranks: dict[str, int] = {}  # of all members of the latest generation, seated or not
        self.kept_until = math.inf

    def __contains__(self, member: Member) -> bool:
        return self.by_session.get(member.session) is member

    def silent_ranks(self) -> Iterator[int]:
        return (member.rank for member in self.by_name.values() if member.session.is_silent)

    def add(self, member: Member) -> None:
        name = member.spec.name
        self.by_name[name] = self.by_session[member.session] = self.awaited[name] = member

    def remove(self, member: Member) -> None:
        del self.by_name[member.spec.name], self.by_session[member.session]
        self.awaited.pop(member.spec.name, None)
        member.generation.recorder.member_unseated(member)
