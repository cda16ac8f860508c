"""How the benchmarks print what they measured."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median


def spread(samples: Sequence[float]) -> str:
    return f"{median(samples):.2f} ({min(samples):.2f}-{max(samples):.2f})"


def table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (titles, ["---"] * len(titles), *rows))
