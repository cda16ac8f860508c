"""A clock that stands still while the server does."""

from __future__ import annotations

import time

_LATENESS_ALLOWED_SECONDS = 0.1


class AwakeClock:
    """Monotonic time, less the time in which the server was paused or too busy to listen.

    The driver promises a wake-up. If that comes late, the lateness is left out, so it counts against no lease.
    """

    def __init__(self) -> None:
        self._skipped = self._horizon = time.monotonic()

    def now(self) -> float:
        real = time.monotonic()
        return (real if real < self._horizon else self._horizon) - self._skipped

    def catch_up(self) -> float:
        """Run again from here. Returns how long the clock has stood still."""
        stall = max(time.monotonic() - self._horizon, 0.0)
        self._skipped += stall
        self._horizon += stall
        return stall

    def expect_wake_up(self, delay: float) -> None:
        self._horizon = max(self._horizon, time.monotonic() + delay + _LATENESS_ALLOWED_SECONDS)
