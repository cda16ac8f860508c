"""`python -m loadtest.bench`: the figures of docs/performance.md. Run it on a machine that is otherwise idle."""

from __future__ import annotations

import sys

import click

from loadtest import recovery, start_up, torchrun

_BENCHMARKS = {"start-up": start_up.benchmark, "recovery": recovery.benchmark, "torchrun": torchrun.benchmark}


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(_BENCHMARKS)))
@click.option("--runs", type=click.IntRange(min=1), default=5, show_default=True)
def main(names: tuple[str, ...], runs: int) -> None:
    """Print medians with their ranges, and exit with 1 if a target is missed. With no name, all are run."""
    all_met = True
    for name in names or _BENCHMARKS:
        figures, verdicts = _BENCHMARKS[name](runs)
        click.echo(f"\n{figures}\n")
        for target, met in verdicts.items():
            click.echo(f"{'met' if met else 'MISSED'}: {target}")
            all_met &= met
    sys.exit(0 if all_met else 1)


if __name__ == "__main__":
    main(prog_name="python -m loadtest.bench")
