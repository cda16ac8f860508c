"""`python -m loadtest.bench`: the figures of docs/performance.md. Run it on a machine that is otherwise idle."""

from __future__ import annotations

import json
import subprocess
import sys
from collections.abc import Sequence
from statistics import median

import click

_SIZES = (100, 1000, 4000)
_SECONDS_TARGET, _MEGABYTES_TARGET = 2.0, 100


def spread(samples: Sequence[float], digits: int = 2) -> str:
    return f"{median(samples):.{digits}f} ({min(samples):.{digits}f}-{max(samples):.{digits}f})"


def verdict(claim: str, met: bool) -> bool:
    click.echo(f"{'met' if met else 'MISSED'}: {claim}")
    return met


def start_up(runs: int) -> bool:
    """Connect, get ranks and pass the exit barrier, with a fresh driver and server each time."""
    reports: dict[int, list[dict[str, float]]] = {hosts: [] for hosts in _SIZES}
    for _ in range(runs):
        for hosts in _SIZES:
            command = [sys.executable, "-m", "loadtest", "--hosts", str(hosts), "--barriers", "0", "--json", "--quiet"]
            reports[hosts].append(json.loads(subprocess.check_output(command)))

    def column(hosts: int, name: str, scale: float = 1) -> list[float]:
        return [(report[name] or float("nan")) * scale for report in reports[hosts]]

    click.echo("| Hosts | Seconds | ms a host | Server CPU, s | Driver CPU, s | Server peak, MB |")
    click.echo("| ---: " * 6 + "|")
    for hosts in _SIZES:
        cells = (
            spread(column(hosts, "seconds")),
            f"{median(column(hosts, 'seconds', 1000 / hosts)):.2f}",
            f"{median(column(hosts, 'server_cpu_seconds')):.2f}",
            f"{median(column(hosts, 'driver_cpu_seconds')):.2f}",
            f"{max(column(hosts, 'server_peak_memory_bytes', 1e-6)):.0f}",
        )
        click.echo(f"| {hosts} | {' | '.join(cells)} |")
    hosts = _SIZES[-1]
    fast = median(column(hosts, "seconds")) < _SECONDS_TARGET
    small = max(column(hosts, "server_peak_memory_bytes", 1e-6)) < _MEGABYTES_TARGET
    return verdict(f"{hosts} hosts in under {_SECONDS_TARGET:g} s", fast) & verdict(
        f"the server under {_MEGABYTES_TARGET} MB", small
    )


@click.command()
@click.option("--runs", type=click.IntRange(min=1), default=5, show_default=True)
def main(runs: int) -> None:
    """Print medians with their ranges, and exit with 1 if a target is missed."""
    sys.exit(0 if start_up(runs) else 1)


if __name__ == "__main__":
    main(prog_name="python -m loadtest.bench")
