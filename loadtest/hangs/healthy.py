"""A soak of healthy jobs with a short --hang-timeout. None may be restarted."""

from __future__ import annotations

import sys
import time
from typing import NamedTuple

from loadtest.figures import Figures, table
from loadtest.hangs.watching import agent_command, status_of
from loadtest.processes import processes, read_line
from loadtest.server_process import server_process
from rendezvous.operations import get_overview

KINDS = {"ddp": "DDP", "fsdp2": "FSDP2", "pipeline": "A pipeline", "uneven": "Uneven inputs and evaluation"}
_WORKERS, _SECONDS_A_RUN = 4, 60


class Soak(NamedTuple):
    epochs: int
    restarts: int
    hangs: int  # that were reported, and cleared
    slow_ranks: set[int]


def benchmark(runs: int) -> Figures:
    with server_process() as server:
        soaks = {kind: soak(server.endpoint, kind, runs * _SECONDS_A_RUN) for kind in KINDS}
    rows = [(KINDS[kind], *map(str, each[:3]), str(len(each.slow_ranks))) for kind, each in soaks.items()]
    titles = f"{_WORKERS} workers for {runs * _SECONDS_A_RUN} s", "Epochs", "Restarts", "Warnings", "Ranks called slow"
    return table(titles, rows), {"no job is restarted": not any(each.restarts for each in soaks.values())}


def soak(endpoint: str, kind: str, seconds: float) -> Soak:
    options = f"--nproc-per-node={_WORKERS}", "--hang-warning=5", "--hang-timeout=12"
    job, command = agent_command(
        endpoint, *options, sys.executable, "-m", "loadtest.hangs.healthy_job", kind, str(seconds)
    )
    hangs, slow_ranks = set(), set()
    with processes(command) as (agent,):
        while agent.poll() is None:
            time.sleep(0.5)
            status = status_of(endpoint, job, get_overview)
            hangs |= {status["hang"]["since"]} if status["hang"] else set()
            slow_ranks |= {each["rank"] for each in status["slow"]}
        restarts = status_of(endpoint, job, get_overview)["failures"]
        return Soak(0 if agent.returncode else int(read_line(agent).split()[-1]), restarts, len(hangs), slow_ranks)
