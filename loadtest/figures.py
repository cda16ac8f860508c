"""How the benchmarks print what they measured."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import median

import click

Figures = tuple[str, dict[str, bool]]  # a table, and whether each target is met


def spread(samples: Sequence[float], decimals: int = 2) -> str:
    return f"{median(samples):.{decimals}f} ({min(samples):.{decimals}f}-{max(samples):.{decimals}f})"


def at_most(what: str, amount: float, target: float) -> dict[str, bool]:
    return {f"{what} is at most {target:g} ({amount:.2f})": amount <= target}


def report(figures: Figures) -> bool:
    """Returns whether every target is met."""
    text, verdicts = figures
    click.echo(f"\n{text}\n")
    for target, met in verdicts.items():
        click.echo(f"{'met' if met else 'MISSED'}: {target}")
    return all(verdicts.values())


def table(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (titles, ["---"] * len(titles), *rows))
