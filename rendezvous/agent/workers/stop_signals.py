"""The signals that tell an agent to stop."""

from __future__ import annotations

import asyncio
import signal
import time
from collections.abc import Callable, Iterable

from rendezvous.agent.console import Console

KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
# One Ctrl-C often arrives twice: from the terminal, which signals a whole group, and from a wrapper.
_DUPLICATE_SECONDS = 2.0


def is_ignored(number: signal.Signals) -> bool:
    """As HUP is under nohup, and INT in a shell's background job. It then stays so, for the workers too."""
    return signal.getsignal(number) == signal.SIG_IGN


def handle_stop_signals(
    numbers: Iterable[signal.Signals],
    stop: Callable[[signal.Signals], None],
    kill: Callable[[], None],
    console: Console,
) -> None:
    """Calls `stop` for the first of them, and `kill` for a second Ctrl-C. A scheduler may repeat its TERM."""
    first_received_at: dict[signal.Signals, float] = {}

    def on_signal(number: signal.Signals) -> None:
        if not first_received_at:
            stop(number)
        now = time.monotonic()
        if number not in first_received_at:
            first_received_at[number] = now
        elif number not in KEYBOARD_SIGNALS:
            console.say(f"got {number.name} again: the workers still have their time to stop, which SIGKILL would end")
        elif now - first_received_at[number] >= _DUPLICATE_SECONDS:
            kill()
        else:
            console.say(
                f"got {number.name} again: to kill the workers, repeat it {_DUPLICATE_SECONDS:g} s after the first"
            )

    for number in numbers:
        if not is_ignored(number):
            asyncio.get_running_loop().add_signal_handler(number, on_signal, number)
