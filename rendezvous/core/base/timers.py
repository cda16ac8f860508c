"""Every deadline of the core, in one heap."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterator

_STALE_ENTRIES_MIN = 1024


class Timer:
    """Runs `callback` once, no later than asked. It may run early, so the callback checks and sets it again."""

    __slots__ = ("callback", "due", "id")

    def __init__(self, callback: Callable[[], None]) -> None:
        self.callback = callback
        self.due = math.inf
        self.id = 0


class TimerQueue:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int]] = []
        self._by_id: dict[int, Timer] = {}
        self.last_id = 0

    @property
    def next_due(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def set(self, timer: Timer, due: float) -> None:
        """Only ever moves a timer earlier, so a deadline that is put off again and again costs nothing."""
        if due >= timer.due:
            return
        self.cancel(timer)
        self.last_id += 1
        timer.due, timer.id = due, self.last_id
        self._by_id[timer.id] = timer
        heapq.heappush(self._heap, (due, timer.id))
        if len(self._heap) > 2 * len(self._by_id) + _STALE_ENTRIES_MIN:
            self._heap = sorted(entry for entry in self._heap if entry[1] in self._by_id)

    def cancel(self, timer: Timer) -> None:
        self._by_id.pop(timer.id, None)
        timer.due = math.inf

    def cancel_all_after(self, timer_id: int) -> None:
        for timer in [timer for timer in self._by_id.values() if timer.id > timer_id]:
            self.cancel(timer)

    def take_due(self, now: float) -> Iterator[Timer]:
        while self._heap and self._heap[0][0] <= now:
            if (timer := self._by_id.pop(heapq.heappop(self._heap)[1], None)) is not None:
                timer.due = math.inf
                yield timer
