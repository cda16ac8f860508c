"""Sessions that have said goodbye, and may yet be heard from.

A client that gave up a connection has sent its requests again on the next. If the first then arrives after all, it
would open the session anew, and those requests would take effect twice.
"""

from __future__ import annotations

from rdzv.protocol.messages import SESSION_LINGER_SECONDS
from rendezvous.core.alarms import Alarm
from rendezvous.core.context import Context

_SWEEP_SECONDS = 10.0


class Farewells:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.kept_until: dict[bytes, float] = {}  # oldest first
        self._alarm = Alarm(self._sweep)

    def add(self, session_id: bytes) -> None:
        context = self._context
        kept_until = self.kept_until[session_id] = context.now + SESSION_LINGER_SECONDS
        context.save(("farewell", session_id), (True,))
        context.alarms.set(self._alarm, kept_until)
        if len(self.kept_until) > context.limits.max_sessions:
            self._forget(next(iter(self.kept_until)))

    def _sweep(self) -> None:
        now = self._context.now
        for session_id, kept_until in list(self.kept_until.items()):
            if kept_until > now:
                self._context.alarms.set(self._alarm, max(kept_until, now + _SWEEP_SECONDS))
                return
            self._forget(session_id)

    def _forget(self, session_id: bytes) -> None:
        del self.kept_until[session_id]
        self._context.drop(("farewell", session_id))
