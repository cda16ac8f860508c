"""The pieces of all text for a terminal: tables, times, ranks, and another host's words made safe to print."""

from __future__ import annotations

import re
import time
from collections.abc import Iterator, Sequence

from rdzv.protocol.ranges import format_ranges
from rendezvous.core.views.shapes import RanksView

# Control characters but for tab and newline, and those that reorder text.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def escape_controls(text: str) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def one_line(text: str) -> str:
    return escape_controls(text).replace("\n", "\\n")


def table(titles: Sequence[str], rows: Sequence[Sequence[object]], indent: str = "") -> Iterator[str]:
    lines = [[one_line(str(cell)) for cell in row] for row in (titles, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for cells in lines:
        yield (indent + "  ".join(cell.ljust(width) for cell, width in zip(cells, widths, strict=True))).rstrip()


def duration(seconds: float) -> str:
    minutes = int(seconds // 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {int(seconds % 60)} s" if minutes else f"{seconds:.1f} s"


def time_of_day(unix_time: float) -> str:
    """In the reader's time zone, as an agent's lines are."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))


def rank_list(pairs: Sequence[Sequence[int]]) -> str:
    return format_ranges([end for first, last in pairs for end in (first, last + 1)])


def named_ranks(view: RanksView, pairs_max: int = 8) -> str:
    pairs, count = view["ranks"][:pairs_max], view["count"]
    is_cut = sum(last + 1 - first for first, last in pairs) < count
    return f"rank {rank_list(pairs)}" if count == 1 else f"{count} ranks ({rank_list(pairs)}{', ...' * is_cut})"
