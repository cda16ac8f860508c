"""Folds the lines of output that are equal across ranks, and keeps each rank's order as far as that can be."""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rdzv.protocol.ranges import merge_ranges

_Key = tuple[int, str, int]  # a generation, a text, and how often its source has had that text before


class Line(NamedTuple):
    generation: int
    text: str
    ranks: Sequence[int]  # as ranges
    at: float  # when it was first written. On the wire, it is an age.


@dataclass(slots=True)
class _Folded:
    at: float
    bounds: list[int] = field(default_factory=list)
    followers: set[_Key] = field(default_factory=set)
    leaders: int = 0


class Folding:
    def __init__(self) -> None:
        self._lines: dict[_Key, _Folded] = {}
        self.text_length = 0

    def __len__(self) -> int:
        return len(self._lines)

    def add(self, lines: Iterable[Line]) -> None:
        """Of one rank or one host, in their order."""
        seen, before = Counter[tuple[int, str]](), None
        for generation, text, ranks, at in lines:
            key = generation, text, seen[generation, text]
            seen[generation, text] += 1
            if (folded := self._lines.get(key)) is None:
                folded = self._lines[key] = _Folded(at)
                self.text_length += len(text)
            folded.at = min(folded.at, at)
            folded.bounds += ranks
            if before is not None and key not in before.followers:
                before.followers.add(key)
                folded.leaders += 1
            before = folded

    def last(self, count: int) -> list[Line]:
        keys = list(self._in_order())[-count:]
        return [Line(*key[:2], merge_ranges(self._lines[key].bounds), self._lines[key].at) for key in keys]

    def _in_order(self) -> Iterator[_Key]:
        """The earliest line whose leaders have all come. Where ranks disagree on the order, simply the earliest."""
        by_time = sorted(self._lines, key=lambda key: (key[0], self._lines[key].at))
        places, leaders = {key: place for place, key in enumerate(by_time)}, [self._lines[k].leaders for k in by_time]
        ready = [place for place, count in enumerate(leaders) if not count]
        for earliest in range(len(by_time)):
            while leaders[earliest] >= 0:
                place = heapq.heappop(ready) if ready else earliest
                leaders[place] = -1
                yield by_time[place]
                for follower in map(places.__getitem__, self._lines[by_time[place]].followers):
                    leaders[follower] -= 1
                    if not leaders[follower]:
                        heapq.heappush(ready, follower)
