"""The answer to a greeting, which a joining member gets in one write with its seat if that comes soon.

A write costs the server more than all else that it does for a greeting.
"""

from __future__ import annotations

import math
from collections import deque
from typing import TYPE_CHECKING

from rdzv.protocol.framing import Reply
from rdzv.protocol.messages import FEATURES, VERSION
from rendezvous.core.alarms import Alarm

if TYPE_CHECKING:
    from rendezvous.core.context import Context
    from rendezvous.core.sessions import Session

_HOLD_SECONDS = 1.0  # a client waits for at least five
_TTL_SECONDS_MIN = 6 * _HOLD_SECONDS  # it sends no heartbeat until it is welcomed
_STEP_SECONDS = 0.05


class Welcomes:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.welcome = 0, Reply("welcome", (VERSION, context.limits.max_frame_bytes, FEATURES))
        self._held: deque[tuple[float, list[Session]]] = deque()  # since when, oldest first
        self._next_step_at = -math.inf
        self._alarm = Alarm(self._release_due)

    def hold_back(self, session: Session) -> None:
        """Take a welcome out of the batch, if it is all that a new session is about to be told."""
        sends, connection = self._context.batch.sends, session.connection
        if connection not in sends or sends[connection][-1] is not self.welcome:
            return
        if session.attempt == 1 and session.ttl >= _TTL_SECONDS_MIN:
            session.held_back = sends.pop(connection)
            if (now := self._context.now) >= self._next_step_at:
                self._next_step_at = now + _STEP_SECONDS
                self._held.append((now, []))
                self._context.alarms.set(self._alarm, now + _HOLD_SECONDS)
            self._held[-1][1].append(session)

    def _release_due(self) -> None:
        context, held = self._context, self._held
        while held and held[0][0] + _HOLD_SECONDS <= context.now:
            for session in held.popleft()[1]:
                if session.held_back is not None and session.connection is not None:
                    context.batch.sends[session.connection], session.held_back = session.held_back, None
        if held:
            context.alarms.set(self._alarm, held[0][0] + _HOLD_SECONDS)
