"""The benchmark of a launch on one host: from the command until its workers run, beside torchrun."""

from __future__ import annotations

import sys
import time
from statistics import median

from loadtest.figures import Figures, at_most, spread, table
from loadtest.processes import processes, read_line
from rdzv.host import free_port

_WORKERS = 4
_WORKER = "import os, time; os.write(1, b'running\\n'); time.sleep(60)"
_LAUNCHERS = {"rdzv run": ("rendezvous.cli.main", "run"), "torchrun": ("torch.distributed.run",)}
_LINES = {"--standalone": ("--standalone",), "static": ("--master-port", str(free_port()))}
_RATIO_MAX = 0.5


def benchmark(runs: int) -> Figures:
    rows = []
    verdicts: dict[str, bool] = {}
    for name, flags in _LINES.items():
        ours, theirs = zip(
            *([_launch(*each, *flags) for each in _LAUNCHERS.values()] for _ in range(runs)), strict=True
        )
        ratio = median(ours) / median(theirs)
        rows.append((name, spread(ours), spread(theirs), f"{ratio:.2f}"))
        verdicts |= at_most(f"the time of a {name} launch over torchrun's", ratio, _RATIO_MAX)
    return table((f"Until {_WORKERS} workers run", *(f"{name}, s" for name in _LAUNCHERS), "Ratio"), rows), verdicts


def _launch(*arguments: str) -> float:
    worker = ["--no-python", sys.executable, "-c", _WORKER]
    began = time.perf_counter()
    with processes([sys.executable, "-m", *arguments, "--nproc-per-node", str(_WORKERS), *worker]) as (launcher,):
        for _ in range(_WORKERS):
            read_line(launcher)
        return time.perf_counter() - began
