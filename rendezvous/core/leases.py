"""When a session that has gone quiet is given up."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from rdzv.protocol.messages import SESSION_LINGER_SECONDS
from rendezvous.core.alarms import Alarm
from rendezvous.core.context import Context
from rendezvous.core.sessions import Session

_EXCUSE_SECONDS_MAX = 15.0


class Leases:
    """A connection lasts `ttl` of silence, a seat `reconnect_grace` without a connection, and the record of a
    session's requests ten minutes more."""

    def __init__(self, context: Context, cut_off: Callable[[Session], None], forget: Callable[[Session], None]) -> None:
        self._context = context
        self._cut_off = cut_off
        self._forget = forget
        self._alarms: dict[Session, Alarm] = {}
        self._stall_ended_at = -math.inf
        self._stall_seconds = 0.0

    def watch(self, session: Session) -> None:
        """Call when the session gains or loses its connection."""
        alarm = self._alarms.get(session)
        if alarm is None:
            alarm = self._alarms[session] = Alarm(partial(self._check, session))
        self._context.alarms.set(alarm, self._deadline(session))

    def unwatch(self, session: Session) -> None:
        self._context.alarms.cancel(self._alarms.pop(session))

    def excuse(self, stall_seconds: float) -> None:
        """The server was not listening. Clients that gave up their connections need time to make new ones."""
        now = self._context.now
        excuse_left = self._stall_ended_at + self._stall_seconds - now
        self._stall_ended_at = now
        self._stall_seconds = min(max(stall_seconds, excuse_left), _EXCUSE_SECONDS_MAX)

    def _deadline(self, session: Session) -> float:
        if session.connection is not None:
            return session.heard_at + session.ttl
        if session.member is None:
            return session.disconnected_at + SESSION_LINGER_SECONDS
        excused_until = self._stall_ended_at + min(self._stall_seconds, session.ttl)
        return max(session.disconnected_at + session.reconnect_grace, excused_until)

    def _check(self, session: Session) -> None:
        if self._context.now >= self._deadline(session):
            membership = session.job.membership
            if session.connection is not None:
                self._cut_off(session)
                membership.died(session, f"nothing heard from it for {session.ttl:g} s", session.heard_at)
            elif session.member is not None:
                reason = f"its connection closed and it was not back within {session.reconnect_grace:g} s"
                membership.died(session, reason, session.disconnected_at)
            else:
                self._forget(session)
                return
        self.watch(session)
