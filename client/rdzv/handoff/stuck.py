"""Finds a thread that stays in one call of a library, for the calls that no abort reaches."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from types import FrameType

LOOK_SECONDS = 0.25


class StuckThreads:
    """`is_suspect` is given a thread's id and its innermost Python frame."""

    def __init__(self, is_suspect: Callable[[int, FrameType], bool]) -> None:
        self._is_suspect = is_suspect
        # By thread, function and instruction. To keep a frame would keep its variables from being freed.
        self._since: dict[tuple[int, str, int], float] = {}

    def longest(self) -> tuple[float, str]:
        """How many seconds a suspect has been seen in one place, and the name of its function. Call it regularly."""
        now = time.monotonic()
        places = [
            (thread, frame.f_code.co_name, frame.f_lasti)
            for thread, frame in sys._current_frames().items()
            if self._is_suspect(thread, frame)
        ]
        self._since = {place: self._since.get(place, now) for place in places}
        return max(((now - since, function) for (_, function, _), since in self._since.items()), default=(0, ""))


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
