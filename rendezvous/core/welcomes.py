"""The answer to a greeting, which a joining member gets in one write with its seat if that comes soon.

A write costs the server more than all else that it does for a greeting.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING

from rdzv.protocol.framing import Reply
from rdzv.protocol.messages import VERSION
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
        self._welcome = 0, Reply("welcome", (VERSION, context.limits.max_frame_bytes))
        self._held: deque[tuple[float, list[Session]]] = deque()  # since when, oldest first
        self._alarm = Alarm(self._release_due)

    def send(self, session: Session, connection: int) -> None:
        self._context.batch.sends[connection] = [self._welcome]
        session.told_at = self._context.now

    def hold_back(self, session: Session) -> None:
        """Take a welcome out of the batch, if it is all that a new session is about to be told."""
        context, held, connection = self._context, self._held, session.connection
        replies = context.batch.sends.get(connection or 0)
        if replies and replies[-1] is self._welcome and session.attempt == 1 and session.ttl >= _TTL_SECONDS_MIN:
            session.held_back = context.batch.sends.pop(connection or 0)
            if not held or context.now > held[-1][0] + _STEP_SECONDS:
                held.append((context.now, []))
                context.alarms.set(self._alarm, context.now + _HOLD_SECONDS)
            held[-1][1].append(session)

    def _release_due(self) -> None:
        context, held = self._context, self._held
        while held and held[0][0] + _HOLD_SECONDS <= context.now:
            for session in held.popleft()[1]:
                if session.held_back is not None and session.connection is not None:
                    context.batch.sends[session.connection], session.held_back = session.held_back, None
        if held:
            context.alarms.set(self._alarm, held[0][0] + _HOLD_SECONDS)
