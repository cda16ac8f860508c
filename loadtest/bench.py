"""`python -m loadtest.bench`: the figures of docs/performance.md. Run it on a machine that is otherwise idle."""

from __future__ import annotations

import sys
from importlib import import_module

import click

from loadtest.figures import report

# Imported on demand, since no one environment need have both PyTorch and Dask.
_MODULES = {
    "side-by-side": "side_by_side.start",
    "million": "million.sizes",
    "groups": "groups.replay",
    "running": "side_by_side.running",
    "latency": "side_by_side.latency",
    "launch": "launch",
    "network": "network",
    "recovery": "recovery",
    "durability": "durability",
    "probe": "hangs.probe",
    "hangs": "hangs.scale",
    "healthy": "hangs.healthy",
    "stalls": "hangs.stalls",
    "warm": "healing.warm",
    "snapshots": "healing.snapshots",
    "chaos": "healing.chaos",
    "torchrun": "torchrun",
    "dask": "dask_memory",
}
_BY_DEFAULT = [name for name in _MODULES if name not in ("chaos", "dask", "healthy", "stalls")]


@click.command()
@click.argument("names", nargs=-1, type=click.Choice(list(_MODULES)))
@click.option("--runs", type=click.IntRange(min=1), default=5, show_default=True)
def main(names: tuple[str, ...], runs: int) -> None:
    """Print medians and ranges, and exit with 1 if a target is missed. The soaks and dask run only by name."""
    all_met = True
    for name in names or _BY_DEFAULT:
        all_met &= report(import_module(f"loadtest.{_MODULES[name]}").benchmark(runs))
    sys.exit(0 if all_met else 1)


if __name__ == "__main__":
    main(prog_name="python -m loadtest.bench")
