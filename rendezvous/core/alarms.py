"""Every deadline of the server, in one heap."""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable

_STALE_ENTRIES_MIN = 1024


class Alarm:
    """Calls `ring` once, no later than asked. It may ring early, so `ring` checks and sets it again."""

    __slots__ = ("due", "ring", "ticket")

    def __init__(self, ring: Callable[[], None]) -> None:
        self.ring = ring
        self.due = math.inf
        self.ticket = 0


class Alarms:
    def __init__(self) -> None:
        self._heap: list[tuple[float, int]] = []
        self._by_ticket: dict[int, Alarm] = {}
        self.last_ticket = 0

    @property
    def next_due(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def set(self, alarm: Alarm, due: float) -> None:
        """Only ever moves an alarm earlier, so a deadline that keeps receding costs nothing."""
        if due >= alarm.due:
            return
        self.cancel(alarm)
        self.last_ticket += 1
        alarm.due, alarm.ticket = due, self.last_ticket
        self._by_ticket[alarm.ticket] = alarm
        heapq.heappush(self._heap, (due, alarm.ticket))
        if len(self._heap) > 2 * len(self._by_ticket) + _STALE_ENTRIES_MIN:
            self._heap = sorted(entry for entry in self._heap if entry[1] in self._by_ticket)

    def cancel(self, alarm: Alarm) -> None:
        self._by_ticket.pop(alarm.ticket, None)
        alarm.due = math.inf

    def cancel_all_after(self, ticket: int) -> None:
        for alarm in [alarm for alarm in self._by_ticket.values() if alarm.ticket > ticket]:
            self.cancel(alarm)

    def ring_due(self, now: float) -> None:
        while self._heap and self._heap[0][0] <= now:
            alarm = self._by_ticket.pop(heapq.heappop(self._heap)[1], None)
            if alarm is not None:
                alarm.due = math.inf
                alarm.ring()
