"""Finds a thread that stays in one call of a library, for the calls that cannot be aborted."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from types import FrameType

STUCK_POLL_SECONDS = 0.25


class StuckThreads:
    """`may_be_stuck` selects the threads to watch, by their id and innermost Python frame."""

    def __init__(self, may_be_stuck: Callable[[int, FrameType], bool]) -> None:
        self._may_be_stuck = may_be_stuck
        # By thread, function and instruction. Holding the frame itself would keep its variables alive.
        self._since: dict[tuple[int, str, int], float] = {}

    def longest(self) -> tuple[float, str]:
        """The longest that a watched thread has stayed at one instruction, and its function. Call it regularly."""
        now = time.monotonic()
        positions = [
            (thread, frame.f_code.co_name, frame.f_lasti)
            for thread, frame in sys._current_frames().items()
            if self._may_be_stuck(thread, frame)
        ]
        self._since = {each: self._since.get(each, now) for each in positions}
        return max(((now - since, function) for (_, function, _), since in self._since.items()), default=(0, ""))


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
