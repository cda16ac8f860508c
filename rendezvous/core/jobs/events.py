"""Gives each event of a job to one of the agents that have `--on-event`.

The first of them is the *deputy*, which also speaks for the job once the server is lost. None of this has rows: agents
subscribe again on each connection, and say which events they have had.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from rdzv.protocol.messages import JobEvent
from rendezvous.core.base.context import Context
from rendezvous.core.base.requests import Reply
from rendezvous.core.base.timers import Timer
from rendezvous.core.sessions.session import Session

_PENDING_MAX = 16
_SUBSCRIBE_SECONDS, _STALE_SECONDS = 1.0, 10.0


@dataclass
class _Pending:
    event: JobEvent
    since: float
    given_to: Session | None = None


class Events:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._subscribers: dict[Session, bool] = {}  # each with whether it runs the server
        self._pending: deque[_Pending] = deque(maxlen=_PENDING_MAX)  # until an agent says that it has had them
        self._deputy: Session | None = None
        self._has_told_end = False
        self._timer = Timer(self.settle)

    def subscribe(self, session: Session, runs_server: bool, had: Iterable[str]) -> None:
        self._subscribers[session], had = runs_server, set(had)
        self._pending = deque((each for each in self._pending if each.event.key not in had), _PENDING_MAX)
        for each in self._pending:
            if each.given_to is session:  # It was lost with a connection.
                session.send(Reply("event", each.event))
        if self._deputy is session:
            self._deputy = None
        self._choose_deputy()
        if self._pending:  # Another may be about to say that it has had them.
            self._context.timers.set(self._timer, self._context.now + _SUBSCRIBE_SECONDS)

    def died(self, session: Session) -> None:
        for each in self._pending:
            if each.given_to is session:
                each.given_to, each.since = None, self._context.now
        self.settle()

    def remove(self, session: Session) -> None:
        self._subscribers.pop(session, None)
        self._choose_deputy()

    def job_is_deserted(self) -> None:
        """What is still untold is no news to the next launch."""
        self._pending.clear()

    def job_begins(self) -> None:
        self._has_told_end = False

    def tell(self, event: JobEvent) -> None:
        if not event.is_end:
            self._pending.append(_Pending(event, self._context.now))
            self.settle()
        elif not self._has_told_end:  # There is no second try, so it goes to the one that is most surely alive.
            self._has_told_end = True
            connected = (each for each in self._subscribers if each.connection is not None)
            if (latest := max(connected, key=lambda each: each.heard_at, default=None)) is not None:
                latest.send(Reply("event", event))

    def settle(self) -> None:
        self._choose_deputy()
        for each in self._pending:
            if each.given_to is None and self._context.now < each.since + _STALE_SECONDS and self._deputy is not None:
                each.given_to = self._deputy
                self._deputy.send(Reply("event", each.event))

    def close(self) -> None:
        self._context.timers.cancel(self._timer)

    def _choose_deputy(self) -> None:
        deputy = None
        for session, runs_server in self._subscribers.items():
            if not session.is_silent:
                deputy = session
                if not runs_server:
                    break
        if deputy is not self._deputy:
            for each in filter(None, (self._deputy, deputy)):
                each.send(Reply("deputy", each is deputy))
            self._deputy = deputy
