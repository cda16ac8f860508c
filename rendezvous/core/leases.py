"""When a session that has gone quiet is given up."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from rdzv.protocol.messages import SESSION_LINGER_SECONDS
from rendezvous.core.alarms import Alarm
from rendezvous.core.context import Context
from rendezvous.core.sessions import Session

_EXCUSE_SECONDS_MAX = 15.0
# A client takes up to two heartbeats of 30 s to give up on a frozen server, and some seconds more to find the next.
_FRESH_LEASE_SECONDS_MIN, _FRESH_LEASE_SECONDS_MAX = 15.0, 75.0
_FAR_SECONDS = 2.0


class _Cohort(NamedTuple):
    """Sessions whose deadlines are far off, and within one second, share an early alarm."""

    sessions: dict[Session, None]
    alarm: Alarm


class Leases:
    """A connection lasts `ttl` of silence, a seat `reconnect_grace` without a connection, and the record of a
    session's requests ten minutes more."""

    def __init__(self, context: Context, cut_off: Callable[[Session], None], forget: Callable[[Session], None]) -> None:
        self._context = context
        self._cut_off = cut_off
        self._forget = forget
        self._cohorts: dict[float, _Cohort] = {}  # by when they are looked at next
        self._stall_ended_at = self._queue_ends_at = -math.inf
        self._stall_seconds = 0.0
        self._restored: set[Session] = set()  # those that have not been back since

    def watch(self, session: Session) -> None:
        """Call when the session gains or loses its connection."""
        if self._restored and session.connection is not None:
            self._restored.discard(session)
        due = self._deadline(session)
        if due >= session.lease_check_at:
            return
        if due > self._context.now + _FAR_SECONDS:
            due -= due % 1
        if session.lease_check_at < math.inf:
            self._leave_cohort(session)
        if due not in self._cohorts:
            self._cohorts[due] = _Cohort({}, Alarm(partial(self._check_cohort, due)))
            self._context.alarms.set(self._cohorts[due].alarm, due)
        self._cohorts[due].sessions[session], session.lease_check_at = None, due

    def watch_restored(self, session: Session) -> None:
        self._restored.add(session)
        self.watch(session)

    def unwatch(self, session: Session) -> None:
        self._restored.discard(session)
        if session.lease_check_at < math.inf:
            self._leave_cohort(session)

    def excuse(self, stall_seconds: float) -> None:
        """The server was not listening. Clients that gave up their connections need time to make new ones."""
        now = self._context.now
        excuse_left = self._stall_ended_at + self._stall_seconds - now
        self._stall_ended_at = now
        self._stall_seconds = min(max(stall_seconds, excuse_left), _EXCUSE_SECONDS_MAX)

    def allow_for_queue(self, seconds: float) -> None:
        """A member may have reconnected in time and be behind a crowd. So its grace is longer by the crowd's wait.

        That allowance runs down with the clock, which leaves time to read the last of the crowd.
        """
        self._queue_ends_at = max(self._queue_ends_at, self._context.now + min(seconds, _EXCUSE_SECONDS_MAX))

    def _deadline(self, session: Session) -> float:
        if session.connection is not None:
            return session.heard_at + session.ttl
        if session.member is None:
            return session.disconnected_at + SESSION_LINGER_SECONDS
        excused_until = self._stall_ended_at + min(self._stall_seconds, session.ttl)
        queue_seconds = max(self._queue_ends_at - self._context.now, 0)
        return max(session.disconnected_at + self._grace(session) + queue_seconds, excused_until)

    def _grace(self, session: Session) -> float:
        if session not in self._restored:
            return session.reconnect_grace
        return max(session.reconnect_grace, min(max(session.ttl, _FRESH_LEASE_SECONDS_MIN), _FRESH_LEASE_SECONDS_MAX))

    def _leave_cohort(self, session: Session) -> None:
        cohort = self._cohorts[session.lease_check_at]
        del cohort.sessions[session]
        if not cohort.sessions:
            self._context.alarms.cancel(self._cohorts.pop(session.lease_check_at).alarm)
        session.lease_check_at = math.inf

    def _check_cohort(self, due: float) -> None:
        for session in self._cohorts.pop(due).sessions:
            session.lease_check_at = math.inf
            self._check(session)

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
