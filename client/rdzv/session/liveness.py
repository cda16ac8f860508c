"""When a session must send a heartbeat, and when its server has been silent for too long."""

from __future__ import annotations

import math
from typing import NamedTuple

# Waking up costs the server several times what a heartbeat does. So each heartbeat is sent a little early, on a tick of
# the wall clock. Hosts whose clocks agree then send theirs together, and the server wakes once for many.
TICKS_PER_HEARTBEAT = 20
_HEARTBEAT_SECONDS_MAX = 30.0
_PONG_TIMEOUT_SECONDS_MIN = 1.0
_WELCOME_TIMEOUT_SECONDS_MIN = 5.0


class Lease(NamedTuple):
    """The server keeps a seat for `ttl` after the first of these times, and for `reconnect_grace` after the second."""

    confirmed_at: float  # when the latest request that the server has answered was sent
    dropped_at: float = math.inf  # when a connection first ended after that
    asked_at: float = math.inf  # when a heartbeat was first sent after that


class Liveness:
    def __init__(self, ttl: float, server_timeout: float, wall_clock_lead: float, keeps_lease: bool = False) -> None:
        """With `keeps_lease`, only an answer to a recent request puts the next heartbeat off."""
        self._keeps_lease = keeps_lease
        self._pings: list[float] = []  # when each that is unanswered was sent
        self._pinged_at = self._silent_since = self.connected_at = -math.inf
        self.lease = Lease(-math.inf)
        self._heartbeat = min(ttl / 3, server_timeout / 3, _HEARTBEAT_SECONDS_MAX)
        self._server_timeout = server_timeout
        self._wall_clock_lead = wall_clock_lead  # wall time minus monotonic time; all other times are monotonic
        self.welcomed = False  # on the present connection
        self.sent_at = self.heard_at = 0.0
        self.asked_at = math.inf  # when the oldest unanswered greeting or ping was sent
        self.unreachable_since = math.inf

    @property
    def heartbeat_at(self) -> float:
        """A ping is due when either side has not heard from the other for one interval."""
        if not self.welcomed:
            return math.inf
        if self.asked_at < math.inf:  # not early here, or it would be sent just before `reconnect_at`
            return self.sent_at + self._heartbeat
        due = min(self.sent_at, self.heard_at) + self._heartbeat
        if self._keeps_lease:
            if self._pinged_at < self.connected_at and self.lease.dropped_at < math.inf:
                return self.connected_at
            due = max(self.lease.confirmed_at, self._pinged_at, self.connected_at) + self._heartbeat
        return due - (due + self._wall_clock_lead) % (self._heartbeat / TICKS_PER_HEARTBEAT)

    @property
    def reconnect_at(self) -> float:
        least = _PONG_TIMEOUT_SECONDS_MIN if self.welcomed else _WELCOME_TIMEOUT_SECONDS_MIN
        return self.asked_at + max(self._heartbeat, least)

    @property
    def give_up_at(self) -> float:
        return math.inf if self.unreachable_since == math.inf else self._silent_since + self._server_timeout

    @property
    def next_check_at(self) -> float:
        return min(self.heartbeat_at, self.reconnect_at, self.give_up_at)

    def pinged(self, now: float) -> None:
        self.sent_at = self._pinged_at = now
        self._pings.append(now)
        self.lease = self.lease._replace(asked_at=min(self.lease.asked_at, now))
        self.asked_at = min(self.asked_at, now)
        if self.unreachable_since == math.inf:  # The server has been counting since the last heartbeat.
            self.unreachable_since, self._silent_since = now, max(self.heard_at, now - self._heartbeat)

    def ponged(self, is_seat_known: bool) -> None:
        sent_at = self._pings.pop(0) if self._pings else math.inf
        if is_seat_known:
            self.confirmed(sent_at)

    def confirmed(self, sent_at: float) -> None:
        """Any word of a lost seat comes before the answer to a request that was first sent on this connection."""
        if self._keeps_lease and max(self.connected_at, self.lease.confirmed_at) <= sent_at < math.inf:
            self.lease = Lease(sent_at, asked_at=min(self._pings, default=math.inf))

    def answered(self) -> None:
        self.asked_at = self.unreachable_since = math.inf

    def mark_unreachable(self, now: float) -> None:
        if self.unreachable_since == math.inf:
            self.unreachable_since = self._silent_since = now

    def connection_ended(self, now: float) -> None:
        self.welcomed, self.asked_at = False, math.inf
        self._pings.clear()
        self.lease = self.lease._replace(dropped_at=min(self.lease.dropped_at, now))
