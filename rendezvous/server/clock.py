"""A clock that stands still while the server does."""

from __future__ import annotations

import time

_LATENESS_ALLOWED_SECONDS = 0.1


class AwakeClock:
    """Monotonic time, less the time in which the server was paused or too busy to listen.

    The driver says when it expects to wake. If it wakes later, the delay is left out, so it counts against no lease.
    """

    def __init__(self) -> None:
        self._skipped = self._stops_at = time.monotonic()

    def now(self) -> float:
        real = time.monotonic()
        return (real if real < self._stops_at else self._stops_at) - self._skipped

    def catch_up(self) -> float:
        """Run again from here. Returns how long the clock has stood still."""
        stall = max(time.monotonic() - self._stops_at, 0.0)
        self._skipped += stall
        self._stops_at += stall
        return stall

    def expect_wake_up(self, delay: float) -> None:
        self._stops_at = max(self._stops_at, time.monotonic() + delay + _LATENESS_ALLOWED_SECONDS)
