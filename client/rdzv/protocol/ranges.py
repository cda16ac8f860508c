"""Sets of ranks as flat lists of half-open ranges: `[0, 3, 7, 8]` is 0, 1, 2 and 7."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence

_RANGES_SHOWN = 32


def to_ranges(sorted_ranks: Iterable[int]) -> list[int]:
    bounds: list[int] = []
    for rank in sorted_ranks:
        if bounds and bounds[-1] == rank:
            bounds[-1] = rank + 1
        else:
            bounds += (rank, rank + 1)
    return bounds


def merge_ranges(bounds: Sequence[int]) -> list[int]:
    """Of ranges in any order, which may overlap."""
    merged: list[int] = []
    for start, stop in sorted(_pairs(bounds)):
        if merged and start <= merged[-1]:
            merged[-1] = max(merged[-1], stop)
        else:
            merged += start, stop
    return merged


def from_ranges(bounds: Sequence[int]) -> list[int]:
    return [rank for start, stop in _pairs(bounds) for rank in range(start, stop)]


def in_ranges(rank: int, bounds: Sequence[int]) -> bool:
    return bisect_right(bounds, rank) % 2 == 1


def runs_of(bounds: Sequence[int]) -> list[list[int]]:
    """Each as its first rank and its last."""
    return [[start, stop - 1] for start, stop in _pairs(bounds)]


def format_ranges(bounds: Sequence[int]) -> str:
    """As text for messages: `0-2, 7`."""
    shown = _pairs(bounds[: 2 * _RANGES_SHOWN])
    text = ", ".join(str(start) if stop == start + 1 else f"{start}-{stop - 1}" for start, stop in shown)
    return text + ", ..." if len(bounds) > 2 * _RANGES_SHOWN else text


def _pairs(bounds: Sequence[int]) -> Iterator[tuple[int, int]]:
    return zip(bounds[::2], bounds[1::2], strict=True)
