"""The ids of sessions that have lately ended after a reconnection.

A client that gives up on a connection sends its requests again on the next. If the first connection reached the server
after the session's end, it would open the session anew, and those requests would take effect twice.
"""

from __future__ import annotations

from rdzv.protocol.messages import SESSION_LINGER_SECONDS
from rendezvous.core.base.context import Context
from rendezvous.core.base.timers import Timer

_SWEEP_SECONDS = 10.0


class TombstoneRecorder:
    def added(self, session_id: bytes) -> None: ...
    def removed(self, session_id: bytes) -> None: ...


class Tombstones:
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
