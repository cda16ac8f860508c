"""How often, and for how long, each member has kept the others waiting in a barrier. This is not stored."""

from __future__ import annotations

import heapq
from collections.abc import Container
from typing import NamedTuple


class Record(NamedTuple):
    times: int = 0
    seconds: float = 0.0


class Lateness:
    def __init__(self) -> None:
        self._records: dict[str, Record] = {}  # by name, since a rank can change

    def note(self, name: str, seconds: float) -> None:
        times, total = self._records.get(name, Record())
        self._records[name] = Record(times + 1, total + seconds)

    def keep_only(self, names: Container[str]) -> None:
        self._records = {name: record for name, record in self._records.items() if name in names}

    def worst(self, count: int) -> list[tuple[str, Record]]:
        return heapq.nlargest(count, self._records.items(), key=lambda item: item[1])
