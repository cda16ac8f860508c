"""The start of a job, from 100 hosts to 16,000."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from loadtest import torchrun
from loadtest.figures import Figures, at_most, spread, table
from loadtest.run import prepare_for
from loadtest.side_by_side import stock_scripts
from loadtest.side_by_side.contenders import Cost, in_turn, on_rdzv, on_stock, typical
from loadtest.side_by_side.plot import plot

_SIZES = (100, 400, 1600, 4000, 16_000)
_SMALL, _LARGE = 1600, 16_000
_GROWTH_TARGET, _MEGABYTES_TARGET = 1.25, 250
_PLOT = Path("build/scale.svg")

_RDZV = "rdzv"
_LINES: dict[str, tuple[Callable[[int], Cost], tuple[int, ...]]] = {
    _RDZV: (on_rdzv, _SIZES),
    "TCPStore, O(n) recipe": (on_stock, _SIZES),
    "TCPStore, one-request barrier": (partial(on_stock, recipe=stock_scripts.linear_with_barrier), _SIZES),
    "TCPStore, old O(n²) recipe": (
        partial(on_stock, recipe=stock_scripts.quadratic),
        _SIZES[:2],
    ),  # larger sizes take minutes
}


def benchmark(runs: int) -> Figures:
    prepare_for(_LARGE)
    cases = {
        (name, hosts): partial(measure, hosts)
        for hosts in _SIZES
        for name, (measure, sizes) in _LINES.items()
        if hosts in sizes
    }
    costs = in_turn(cases, runs)
    lines = {name: {n: [cost.seconds for cost in costs[name, n]] for n in sizes} for name, (_, sizes) in _LINES.items()}
    c10d: list[float] = []
    while len(c10d) < runs and not torchrun.is_given_up(c10d):
        c10d.append(torchrun.start_up("c10d", _SIZES[0]))
    remark = ", stopped unfinished" if torchrun.is_given_up(c10d) else ""
    lines[f"torchrun's c10d rendezvous{remark}"] = {_SIZES[0]: c10d}
    plot(lines, _PLOT)

    rows = [
        (name, *(spread([1000 * each for each in line[hosts]], 0) if hosts in line else "" for hosts in _SIZES))
        for name, line in lines.items()
    ]
    for name, (_, sizes) in _LINES.items():
        cpu = (
            f"{1e6 * typical(costs[name, hosts]).server_cpu / hosts:.0f}" if hosts in sizes else "" for hosts in _SIZES
        )
        rows.append((f"{name}: server CPU, µs a host", *cpu))
    peaks = {hosts: max(cost.server_peak_bytes for cost in costs[_RDZV, hosts]) / 1e6 for hosts in _SIZES}
    rows.append((f"{_RDZV}: server peak, MB", *(f"{peak:.0f}" for peak in peaks.values())))

    def growth(of: Callable[[Cost], float]) -> float:
        return median(map(of, costs[_RDZV, _LARGE])) / _LARGE / (median(map(of, costs[_RDZV, _SMALL])) / _SMALL)

    span = f"at {_LARGE} over that at {_SMALL}"
    return f"{table(('Time, ms', *(f'{hosts} hosts' for hosts in _SIZES)), rows)}\n\nThe plot is in {_PLOT}.", {
        **at_most(f"a host's time {span}", growth(lambda cost: cost.seconds), _GROWTH_TARGET),
        **at_most(f"a host's CPU time {span}", growth(lambda cost: cost.server_cpu), _GROWTH_TARGET),
        **at_most(f"the server's MB at {_LARGE}", peaks[_LARGE], _MEGABYTES_TARGET),
    }
