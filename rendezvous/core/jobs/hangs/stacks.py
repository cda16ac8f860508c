"""The stacks of a whole job, with equal ones merged."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rdzv.protocol.ranges import merge_ranges
from rdzv.protocol.reports import Stack

_DISTINCT_MAX = 4096
_RANGES_MAX = 64


class Ranks(NamedTuple):
    """A set of ranks, for showing. Of a scattered one, only the first ranges are kept."""

    size: int
    ranges: Sequence[int]

    @classmethod
    def of(cls, ranks: Iterable[int]) -> Ranks:
        return cls.of_runs(range(rank, rank + 1) for rank in ranks)

    @classmethod
    def of_runs(cls, runs: Iterable[range]) -> Ranks:
        """Its cost does not grow with a run's length, since one member may stand for a million workers."""
        bounds = merge_ranges([end for run in runs for end in (run.start, run.stop)])
        return cls(sum(bounds[1::2]) - sum(bounds[::2]), bounds[: 2 * _RANGES_MAX])


class MergedStack(NamedTuple):
    ranks: Ranks
    host: str  # of its lowest rank
    title: str
    frames: str


class MergedStacks(NamedTuple):
    stacks: Sequence[MergedStack] = ()  # the smallest set first
    left_out: int = 0

    @property
    def weight(self) -> int:
        return sum(map(_weight, self.stacks))


class StackMerger:
    def __init__(self) -> None:
        self._ranks: dict[tuple[str, str], list[range]] = {}
        self._firsts: dict[tuple[str, str], tuple[int, str]] = {}
        self.left_out = 0

    def weight_of_new(self, stacks: Iterable[Stack]) -> int:
        return sum(len(each.title) + len(each.frames) for each in stacks if each[:2] not in self._ranks)

    def add(self, stack: Stack, host: str) -> None:
        runs = [stack.ranks] if isinstance(stack.ranks, range) else [range(each, each + 1) for each in stack.ranks]
        key, first = (stack.title, stack.frames), (min(run.start for run in runs), host)
        if key in self._ranks or len(self._ranks) < _DISTINCT_MAX:
            self._ranks.setdefault(key, []).extend(runs)
            self._firsts[key] = min(self._firsts.get(key, first), first)
        else:
            self.left_out += 1

    def merged(self, bytes_max: int, first_rank: int = -1) -> MergedStacks:
        """What does not fit is left out from the middle: the largest set shows what most ranks do."""
        stacks = [MergedStack(Ranks.of_runs(runs), self._firsts[key][1], *key) for key, runs in self._ranks.items()]
        stacks.sort(key=lambda each: (each.ranks.size, each.ranks.ranges[0] != first_rank, each.ranks.ranges[0]))
        main_threads = [each for each in stacks if not each.title]
        kept: set[int] = set()
        for each in (*stacks[:1], *main_threads[-1:], *stacks):
            if id(each) not in kept and _weight(each) <= bytes_max:
                kept.add(id(each))
                bytes_max -= _weight(each)
        return MergedStacks([each for each in stacks if id(each) in kept], self.left_out + len(stacks) - len(kept))


def _weight(stack: MergedStack) -> int:
    return 100 + len(stack.host) + len(stack.title) + len(stack.frames) + 5 * len(stack.ranks.ranges)
