"""The limit on an agent's wait for a server that is away. In the exit barrier, it waits for live peers for ever."""

from __future__ import annotations

import time
from collections.abc import Callable

from rdzv.protocol.errors import Unavailable
from rdzv.session.base_group import BaseGroup

POLL_SECONDS = 0.25
_OUTAGE_SECONDS_MIN = 2.0  # A heartbeat that is unanswered for a shorter time does not show that the server is away.


class OutageTimer:
    """Times the server's outages from now on. `on_outage` is called at the start of each."""

    def __init__(self, group: BaseGroup, timeout: float, on_outage: Callable[[], object]) -> None:
        self._liveness = group._session._liveness
        self._reconnect = group._session.reconnect
        self._timeout = timeout
        self._on_outage = on_outage
        self._started_at = time.monotonic()
        self._is_outage = False

    def has_expired(self) -> bool:
        """Call it every `POLL_SECONDS`. It goes by the session's heartbeats, so it sends nothing."""
        seconds = time.monotonic() - max(self._liveness.unreachable_since, self._started_at)
        was_outage, self._is_outage = self._is_outage, seconds >= _OUTAGE_SECONDS_MIN
        if self._is_outage and not was_outage:
            self._on_outage()
        return self._is_outage and seconds >= self._timeout

    def error(self) -> Unavailable:
        return self._reconnect.unavailable(self._timeout, time.monotonic())
