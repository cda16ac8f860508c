"""A set of ranks, such as those that a barrier still waits for."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import chain


class RankSet:
    """Kept as ranges, so that its cost depends on how many ranks were taken out, not on the size of the job."""

    __slots__ = ("_bounds", "_ranges", "count")

    def __init__(self, bounds: Iterable[int]) -> None:
        self._bounds = list(bounds)
        self._ranges: tuple[int, ...] | None = None
        self.count = sum(self._bounds[1::2]) - sum(self._bounds[::2])

    @classmethod
    def all_but(cls, ranks: Iterable[int], size: int) -> RankSet:
        rest = cls((0, size) if size else ())
        for rank in sorted(ranks):
            rest.discard(rank)
        return rest

    def __len__(self) -> int:
        return self.count

    def __contains__(self, rank: int) -> bool:
        return bisect_right(self._bounds, rank) % 2 == 1

    def __iter__(self) -> Iterator[int]:
        bounds = iter(self._bounds)
        return chain.from_iterable(map(range, bounds, bounds))

    @property
    def ranges(self) -> tuple[int, ...]:
        """Waiters that time out together share one copy."""
        if self._ranges is None:
            self._ranges = tuple(self._bounds)
        return self._ranges

    def discard(self, rank: int) -> None:
        bounds = self._bounds
        end = bisect_right(bounds, rank)
        if end % 2 == 0:
            return
        is_first, is_last = rank == bounds[end - 1], rank + 1 == bounds[end]
        if is_first and is_last:
            del bounds[end - 1 : end + 1]
        elif is_first:
            bounds[end - 1] += 1
        elif is_last:
            bounds[end] -= 1
        else:
            bounds[end:end] = rank, rank + 1
        self.count -= 1
        self._ranges = None

    def within(self, span: range) -> Iterator[int]:
        first, last = bisect_right(self._bounds, span.start), bisect_right(self._bounds, span.stop)
        bounds = [span.start] * (first % 2) + self._bounds[first:last] + [span.stop] * (last % 2)
        return iter(RankSet(bounds))

    def first_not_in(self, start: int) -> int:
        """The lowest rank from `start` on that is not in the set."""
        end = bisect_right(self._bounds, start)
        return self._bounds[end] if end % 2 else start
