"""What is told of those who wait beside a live generation: to them, and to its members."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from rdzv.protocol.framing import Reply
from rendezvous.core.alarms import Alarm
from rendezvous.core.generation import Generation
from rendezvous.core.lobby import Candidate

if TYPE_CHECKING:
    from rendezvous.core.membership import Membership

_STANDBY = {state: Reply("standby", state) for state in (True, False)}
_DELAY_SECONDS = 0.05  # so that a wave of newcomers costs each member one message


def tell_standby(candidates: Iterable[Candidate], standby: bool) -> None:
    for candidate in candidates:
        candidate.session.send(_STANDBY[standby])


class WaitingCount:
    """How many could be admitted now, as the members last heard."""

    def __init__(self, membership: Membership) -> None:
        self._membership = membership
        self._context = membership.job.context
        self._alarm = Alarm(self.tell)
        self.told = 0

    def event(self, generation: Generation) -> Reply:
        return Reply("waiting", (generation.number, self.told))

    def tell_soon(self) -> None:
        self._context.alarms.set(self._alarm, self._context.now + _DELAY_SECONDS)

    def tell(self) -> None:
        membership = self._membership
        generation, terms = membership.generation, membership.terms
        if generation is None or terms is None or not generation.live:
            return
        size, is_finishing = len(generation.members), generation.rounds.exit is not None
        waiting = 0 if is_finishing else terms.usable(size + len(membership.lobby)) - size
        if waiting != self.told:
            self.told = waiting
            event = self.event(generation)
            for member in generation.members:
                member.session.send(event)

    def reset(self) -> None:
        self.told = 0
        self._context.alarms.cancel(self._alarm)
