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
# A client takes up to two heartbeats of 30 s to give up on a frozen server, and some seconds more to find the next.
_FRESH_LEASE_SECONDS_MIN, _FRESH_LEASE_SECONDS_MAX = 15.0, 75.0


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
        self._restored: set[Session] = set()  # those that have not been back since

    def watch(self, session: Session) -> None:
        """Call when the session gains or loses its connection."""
        if session.connection is not None:
            self._restored.discard(session)
        alarm = self._alarms.get(session)
        if alarm is None:
            alarm = self._alarms[session] = Alarm(partial(self._check, session))
        self._context.alarms.set(alarm, self._deadline(session))

    def watch_restored(self, session: Session) -> None:
        self._restored.add(session)
        self.watch(session)

    def unwatch(self, session: Session) -> None:
        self._restored.discard(session)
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
        return max(session.disconnected_at + self._grace(session), excused_until)

    def _grace(self, session: Session) -> float:
        if session not in self._restored:
            return session.reconnect_grace
        return max(session.reconnect_grace, min(max(session.ttl, _FRESH_LEASE_SECONDS_MIN), _FRESH_LEASE_SECONDS_MAX))

    def _check(self, session: Session) -> None:
        if self._context.now >= self._deadline(session):
            membership = session.job.membership
            if session.connection is not None:
                self._cut_off(session)
                membership.died(session, f"nothing heard from it for {session.ttl:g} s", session.heard_at)
            elif session.member is not None:
                event = "the server was restarted" if session in self._restored else "its connection closed"
                reason = f"{event} and it was not back within {self._grace(session):g} s"
                membership.died(session, reason, session.disconnected_at)
            else:
                self._forget(session)
                return
        self.watch(session)
