"""Holds a worker at the step of a planned stop until its SIGTERM has come.

If it trained on, it would be in a collective of the next step when the others' handlers save or exit.
"""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType

_SIGNAL_SECONDS = 5.0  # Its agent may pass on another signal, or a script in between may swallow it.
_POLL_SECONDS = 0.01


def wait_for_sigterm(ask: Callable[[], object]) -> None:
    """`ask` returns once the signal is on its way. The program's own handler runs as it would have."""
    handler, has_come = signal.getsignal(signal.SIGTERM), False
    if threading.current_thread() is not threading.main_thread() or handler in (None, signal.SIG_IGN):
        ask()
        return

    def note(number: int, frame: FrameType | None) -> None:
        nonlocal has_come
        has_come = True
        signal.signal(signal.SIGTERM, handler)
        assert callable(handler)
        handler(number, frame)

    try:
        if callable(handler):
            signal.signal(signal.SIGTERM, note)
        ask()
        give_up_at = time.monotonic() + _SIGNAL_SECONDS
        while not has_come and time.monotonic() < give_up_at:
            time.sleep(_POLL_SECONDS)
    finally:
        if signal.getsignal(signal.SIGTERM) is note:
            signal.signal(signal.SIGTERM, handler)
