"""When a silent or disconnected session loses its connection, its seat and at last its record."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple, Protocol

from rdzv.protocol.messages import SESSION_LINGER_SECONDS
from rendezvous.core.base.context import Context
from rendezvous.core.base.timers import Timer
from rendezvous.core.sessions.session import Session

_ALLOWANCE_SECONDS_MAX = 15.0
# A client takes up to two heartbeats of 30 s to give up on a frozen server, and some seconds more to find the next.
_FRESH_LEASE_SECONDS_MIN, _FRESH_LEASE_SECONDS_MAX = 15.0, 75.0
_FAR_SECONDS = 2.0
_SWEEP_SECONDS = 10.0


class LeaseOwner(Protocol):
    def holds_seat(self, session: Session) -> bool: ...
    def hang_up(self, session: Session) -> None: ...
    def declare_dead(self, session: Session, reason: str, at: float) -> None: ...
    def end(self, session: Session) -> None: ...


class _Cohort(NamedTuple):
    """Sessions whose deadlines are far off and in one second. They share a timer, as thousands come at once."""

    sessions: dict[Session, None]
    timer: Timer


class Leases:
    """A connection lasts through `ttl` of silence. Without one, a session keeps its seat for `reconnect_grace`, and is
    remembered for ten minutes."""

    def __init__(self, context: Context, owner: LeaseOwner) -> None:
        self._context = context
        self._owner = owner
        self._cohorts: dict[float, _Cohort] = {}  # by when they are looked at next
        self._stall_ended_at = self._queue_ends_at = -math.inf
        self._stall_seconds = 0.0
        self._restored: set[Session] = set()  # restored from rows, and not connected since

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
        if (cohort := self._cohorts.get(due)) is None:
            cohort = self._cohorts[due] = _Cohort({}, Timer(partial(self._check_cohort, due)))
            self._context.timers.set(cohort.timer, due)
        cohort.sessions[session], session.lease_check_at = None, due

    def watch_restored(self, session: Session) -> None:
        self._restored.add(session)
        self.watch(session)

    def unwatch(self, session: Session) -> None:
        self._restored.discard(session)
        if session.lease_check_at < math.inf:
            self._leave_cohort(session)

    def allow_for_stall(self, stall_seconds: float) -> None:
        """The server was not listening. Clients that gave up their connections need time to make new ones."""
        now = self._context.now
        allowance_left = self._stall_ended_at + self._stall_seconds - now
        self._stall_ended_at = now
        self._stall_seconds = min(max(stall_seconds, allowance_left), _ALLOWANCE_SECONDS_MAX)

    def allow_for_queue(self, seconds: float) -> None:
        """A member that reconnected in time may still be in the accept queue, so its grace grows by the queue's wait.

        The allowance shrinks as time passes, which leaves time to read the last connection in the queue.
        """
        self._queue_ends_at = max(self._queue_ends_at, self._context.now + min(seconds, _ALLOWANCE_SECONDS_MAX))

    def _deadline(self, session: Session) -> float:
        if session.connection is not None:
            return session.heard_at + session.ttl
        if not self._owner.holds_seat(session):
            return session.disconnected_at + SESSION_LINGER_SECONDS
        allowed_until = self._stall_ended_at + min(self._stall_seconds, session.ttl)
        queue_seconds = max(self._queue_ends_at - self._context.now, 0)
        return max(session.disconnected_at + self._grace(session) + queue_seconds, allowed_until)

    def _grace(self, session: Session) -> float:
        if session not in self._restored:
            return session.reconnect_grace
        return max(session.reconnect_grace, min(max(session.ttl, _FRESH_LEASE_SECONDS_MIN), _FRESH_LEASE_SECONDS_MAX))

    def _leave_cohort(self, session: Session) -> None:
        cohort = self._cohorts[session.lease_check_at]
        del cohort.sessions[session]
        if not cohort.sessions:
            self._context.timers.cancel(self._cohorts.pop(session.lease_check_at).timer)
        session.lease_check_at = math.inf

    def _check_cohort(self, due: float) -> None:
        for session in self._cohorts.pop(due).sessions:
            session.lease_check_at = math.inf
            self._check(session)

    def _check(self, session: Session) -> None:
        if self._context.now >= self._deadline(session):
            if session.connection is not None:
                self._owner.hang_up(session)
                self._owner.declare_dead(session, f"nothing heard from it for {session.ttl:g} s", session.heard_at)
            elif self._owner.holds_seat(session):
                event = "the server was restarted" if session in self._restored else "its connection closed"
                reason = f"{event} and it was not back within {self._grace(session):g} s"
                self._owner.declare_dead(session, reason, session.disconnected_at)
            else:
                self._owner.end(session)
                return
        self.watch(session)


class TombstoneRecorder:
    def added(self, session_id: bytes) -> None: ...
    def removed(self, session_id: bytes) -> None: ...


class Tombstones:
    """The ids of sessions that have lately ended after a reconnection.

    If an earlier connection reached the server only now, it would open the session anew, and repeat its requests.
    """

    def __init__(self, context: Context, recorder: TombstoneRecorder) -> None:
        self._context = context
        self._recorder = recorder
        self.kept_until: dict[bytes, float] = {}  # oldest first
        self._timer = Timer(self._sweep)

    def add(self, session_id: bytes) -> None:
        context = self._context
        kept_until = self.kept_until[session_id] = context.now + SESSION_LINGER_SECONDS
        self._recorder.added(session_id)
        context.timers.set(self._timer, kept_until)
        if len(self.kept_until) > context.limits.max_sessions:
            self._forget(next(iter(self.kept_until)))

    def _sweep(self) -> None:
        now = self._context.now
        for session_id, kept_until in list(self.kept_until.items()):
            if kept_until > now:
                self._context.timers.set(self._timer, max(kept_until, now + _SWEEP_SECONDS))
                return
            self._forget(session_id)

    def _forget(self, session_id: bytes) -> None:
        del self.kept_until[session_id]
        self._recorder.removed(session_id)
