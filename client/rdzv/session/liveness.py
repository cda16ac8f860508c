"""When a session must send a heartbeat, and when its server has been silent for too long."""

from __future__ import annotations

import math

# Waking a server costs it several times what a heartbeat does. So one goes out a little early, at one of a few moments
# of the wall clock, and those of hosts whose clocks agree arrive together.
MOMENTS_A_HEARTBEAT = 20
_HEARTBEAT_SECONDS_MAX = 30.0
_PONG_PATIENCE_SECONDS_MIN = 1.0
_WELCOME_PATIENCE_SECONDS_MIN = 5.0


class Liveness:
    def __init__(self, ttl: float, server_timeout: float, wall_clock_lead: float) -> None:
        self._heartbeat = min(ttl / 3, server_timeout / 3, _HEARTBEAT_SECONDS_MAX)
        self._server_timeout = server_timeout
        self._wall_clock_lead = wall_clock_lead  # over the monotonic clock, by which all times here go
        self.welcomed = False  # on the present connection
        self.sent_at = self.heard_at = 0.0
        self.asked_at = math.inf  # when the greeting or ping went out that is still unanswered
        self.unreachable_since = math.inf

    @property
    def heartbeat_at(self) -> float:
        """The server must hear from us, and we from it."""
        if not self.welcomed:
            return math.inf
        if self.asked_at < math.inf:  # never early, or it would go out an instant before `reconnect_at`
            return self.sent_at + self._heartbeat
        due = min(self.sent_at, self.heard_at) + self._heartbeat
        return due - (due + self._wall_clock_lead) % (self._heartbeat / MOMENTS_A_HEARTBEAT)

    @property
    def reconnect_at(self) -> float:
        least = _PONG_PATIENCE_SECONDS_MIN if self.welcomed else _WELCOME_PATIENCE_SECONDS_MIN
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
        self.lost_touch(now)

    def answered(self) -> None:
        self.asked_at = self.unreachable_since = math.inf

    def lost_touch(self, now: float) -> None:
        self.unreachable_since = min(self.unreachable_since, now)

    def connection_ended(self) -> None:
        self.welcomed, self.asked_at = False, math.inf
