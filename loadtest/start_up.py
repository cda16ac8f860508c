"""The benchmark of a job's start: connect, get ranks and pass the exit barrier."""

from __future__ import annotations

import json
import subprocess
import sys
from statistics import median

from loadtest.figures import Figures, spread, table

_SIZES = (100, 1000, 4000)
_SECONDS_TARGET, _MEGABYTES_TARGET = 2.0, 100


def report_of(hosts: int, *options: str) -> dict[str, float]:
    command = [sys.executable, "-m", "loadtest", f"--hosts={hosts}", "--barriers=0", "--json", "--quiet", *options]
    return dict(json.loads(subprocess.check_output(command)))


def benchmark(runs: int) -> Figures:
    """Each run has a fresh driver and server."""
    reports: dict[int, list[dict[str, float]]] = {hosts: [] for hosts in _SIZES}
    for _ in range(runs):
        for hosts in _SIZES:
            reports[hosts].append(report_of(hosts))

    def column(hosts: int, name: str, scale: float = 1) -> list[float]:
        return [float("nan") if report[name] is None else report[name] * scale for report in reports[hosts]]

    rows = [
        (
            str(hosts),
            spread(column(hosts, "seconds")),
            f"{median(column(hosts, 'seconds', 1000 / hosts)):.2f}",
            f"{median(column(hosts, 'server_cpu_seconds')):.2f}",
            f"{median(column(hosts, 'driver_cpu_seconds')):.2f}",
            f"{max(column(hosts, 'server_peak_memory_bytes', 1e-6)):.0f}",
        )
        for hosts in _SIZES
    ]
    hosts = _SIZES[-1]
    seconds, megabytes = median(column(hosts, "seconds")), max(column(hosts, "server_peak_memory_bytes", 1e-6))
    return table(("Hosts", "Seconds", "ms a host", "Server CPU, s", "Driver CPU, s", "Server peak, MB"), rows), {
        f"{hosts} hosts start in under {_SECONDS_TARGET:g} s": seconds < _SECONDS_TARGET,
        f"the server stays under {_MEGABYTES_TARGET} MB": megabytes < _MEGABYTES_TARGET,
    }
