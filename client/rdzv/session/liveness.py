"""When a session must send a heartbeat, and when its server has been silent for too long."""

from __future__ import annotations

import math

# Waking up costs the server several times what a heartbeat does. So each heartbeat is sent a little early, on a tick of
# the wall clock. Hosts whose clocks agree then send theirs together, and the server wakes once for many.
TICKS_PER_HEARTBEAT = 20
_HEARTBEAT_SECONDS_MAX = 30.0
_PONG_TIMEOUT_SECONDS_MIN = 1.0
_WELCOME_TIMEOUT_SECONDS_MIN = 5.0


class Liveness:
    def __init__(self, ttl: float, server_timeout: float, wall_clock_lead: float) -> None:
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
        return due - (due + self._wall_clock_lead) % (self._heartbeat / TICKS_PER_HEARTBEAT)

    @property
    def reconnect_at(self) -> float:
        least = _PONG_TIMEOUT_SECONDS_MIN if self.welcomed else _WELCOME_TIMEOUT_SECONDS_MIN
        return self.asked_at + max(self._heartbeat, least)

    @property
    def give_up_at(self) -> float:
        return self.unreachable_since + self._server_timeout

    @property
    def next_check_at(self) -> float:
        return min(self.heartbeat_at, self.reconnect_at, self.give_up_at)

    def pinged(self, now: float) -> None:
        self.sent_at = now
        self.asked_at = min(self.asked_at, now)
        self.mark_unreachable(now)

    def answered(self) -> None:
        self.asked_at = self.unreachable_since = math.inf

    def mark_unreachable(self, now: float) -> None:
        self.unreachable_since = min(self.unreachable_since, now)

    def connection_ended(self) -> None:
        self.welcomed, self.asked_at = False, math.inf
