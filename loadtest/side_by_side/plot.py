"""Time against hosts, as the README shows it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import StrMethodFormatter


def plot(lines: Mapping[str, Mapping[int, Sequence[float]]], path: Path) -> None:
    """Each line has the seconds of every run, by the number of hosts. The first is highlighted."""
    figure = Figure(figsize=(7.5, 4.8), layout="constrained")
    axes = figure.subplots()
    for position, (name, runs) in enumerate(lines.items()):
        middles = [median(seconds) for seconds in runs.values()]
        ranges = [[abs(end(each) - median(each)) for each in runs.values()] for end in (min, max)]
        width, marker = (1.2 if position else 2.5), "osD^v"[position]
        axes.errorbar(list(runs), middles, ranges, label=name, marker=marker, markersize=4, linewidth=width)
    axes.set(xscale="log", yscale="log", xlabel="Hosts, simulated on loopback", ylabel="Seconds")
    axes.set_title("Connect, get ranks, pass the exit barrier")
    axes.set_xticks(sorted({hosts for runs in lines.values() for hosts in runs}))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    path.parent.mkdir(exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "rdzv"}):
        figure.savefig(path, metadata={"Date": None})
