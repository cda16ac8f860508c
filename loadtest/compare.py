"""`python -m loadtest.compare COMMIT`: the server of this checkout beside that of an earlier commit, in one run."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from statistics import median

import click

from loadtest.figures import Figures, at_most, report, spread, table
from loadtest.run import prepare_for
from loadtest.server_process import server_process
from loadtest.side_by_side import native_scripts
from loadtest.side_by_side.contenders import cost_of, in_turn, typical
from loadtest.side_by_side.driver import Driver

_ROOT = Path(__file__).parent.parent
_PARTS = "client", "rendezvous", "loadtest"
_MEASURE = "import json, pathlib, loadtest.compare as its; print(json.dumps(its._measure(pathlib.Path.cwd(), {})))"
_BARRIERS = 5
_RATIO_MAX = 1.05


def compare(earlier: Path, runs: int, hosts: int) -> Figures:
    """Each ratio is the median of those of neighbouring runs, since the machine's speed drifts."""
    prepare_for(hosts)
    before, now = in_turn({tree: partial(_measure_in, tree, hosts) for tree in (earlier, _ROOT)}, runs).values()
    rows = []
    verdicts: dict[str, bool] = {}
    for name in now[0]:
        ratio = median(new[name] / old[name] for old, new in zip(before, now, strict=True))
        rows.append((name, *(spread([run[name] for run in each], 1) for each in (before, now)), f"{ratio:.3f}"))
        verdicts |= at_most(f"the ratio of {name!r}", ratio, _RATIO_MAX)
    return table((f"{hosts} hosts", "Before", "Now", "Ratio"), rows), verdicts


def _measure_in(tree: Path, hosts: int) -> dict[str, float]:
    """Each commit brings its own driver, since the protocol may have changed."""
    command, variables = [sys.executable, "-c", _MEASURE.format(hosts)], os.environ | {"PYTHONPATH": "client"}
    return dict(json.loads(subprocess.check_output(command, cwd=tree, env=variables)))


def _measure(tree: Path, hosts: int) -> dict[str, float]:
    fresh_server = partial(server_process, token=native_scripts.TOKEN, tree=tree)
    with fresh_server() as server, Driver(server.port, hosts) as driver:
        start = cost_of(server, driver, native_scripts.start_up(hosts))
    with fresh_server() as server, Driver(server.port, hosts) as driver:
        driver.run(native_scripts.joins(hosts))
        calls = [native_scripts.call(2 + number, "barrier", "default", []) for number in range(_BARRIERS)]
        barrier = typical([cost_of(server, driver, [[call]] * hosts) for call in calls])
    return {
        "Start-up, ms": 1000 * start.seconds,
        "Start-up, ms of server CPU": 1000 * start.server_cpu,
        "A barrier, ms": 1000 * barrier.seconds,
        "A barrier, ms of server CPU": 1000 * barrier.server_cpu,
        "The server's peak, MB": start.server_peak_bytes / 1e6,
    }


@click.command()
@click.argument("commit")
@click.option("--runs", type=click.IntRange(min=1), default=30, show_default=True)
@click.option("--hosts", type=click.IntRange(min=2), default=4000, show_default=True)
def main(commit: str, runs: int, hosts: int) -> None:
    """Exit with 1 if start-up, a barrier or memory costs over 5% more than at COMMIT."""
    with tempfile.TemporaryDirectory() as earlier:
        archive = subprocess.run(["git", "archive", commit, *_PARTS], cwd=_ROOT, capture_output=True)
        if archive.returncode:
            raise click.BadParameter(archive.stderr.decode().strip(), param_hint="COMMIT")
        subprocess.run(["tar", "-x", "-C", earlier], input=archive.stdout, check=True)
        sys.exit(0 if report(compare(Path(earlier), runs, hosts)) else 1)


if __name__ == "__main__":
    main(prog_name="python -m loadtest.compare")
