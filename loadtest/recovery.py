"""The benchmark of recovery: from a SIGKILL until everyone is in the next generation. All settings are defaults."""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from statistics import median

import rdzv
import rdzv.aio
from loadtest.figures import Figures, spread, table
from loadtest.hosts import CheckFailed
from loadtest.processes import processes, read_line
from loadtest.run import prepare_for, run_on_new_loop
from loadtest.server_process import server_process

_AGENTS, _WORKERS_PER_AGENT, _HOSTS = 3, 2, 4000
_WORKER = ("sh", "-c", "echo $$$$; exec sleep 60")  # A launcher reads two as one.
_VICTIM = (
    "import rdzv, sys, time; rdzv.join('job', size=int(sys.argv[1]), endpoint=sys.argv[2], host='a'); time.sleep(60)"
)


def benchmark(runs: int) -> Figures:
    cases: list[tuple[str, float, Callable[[], float]]] = [
        ("A worker is killed under `rdzv run`", 0.3, partial(_gang_recovery, kill_node=False)),
        ("A node is killed under `rdzv run`", 1.5, partial(_gang_recovery, kill_node=True)),
        (f"One of {_HOSTS} hosts is killed, and a spare replaces it", 3, _spare_promotion),
    ]
    rows, verdicts = [], {}
    for title, target, measure in cases:
        samples = [measure() for _ in range(runs)]
        rows.append((title, spread(samples), f"{target:g}"))
        verdicts[f"{title}: within {target:g} s"] = median(samples) < target
    return table(("Event", "Seconds", "Target"), rows), verdicts


def _gang_recovery(kill_node: bool) -> float:
    """Ends when every worker of the next generation is running, which is after the seal."""

    def worker_pids(agents: list[subprocess.Popen[str]]) -> list[int]:
        return [int(read_line(agent).split()[-1]) for agent in agents for _ in range(_WORKERS_PER_AGENT)]

    with server_process() as server:
        options = ["--job", "job", "--endpoint", server.endpoint, "--nnodes", f"2:{_AGENTS}", "--max-restarts=1"]
        command = [sys.executable, "-m", "rendezvous.cli.main", "run", *options]
        with processes(*[[*command, "--nproc-per-node", str(_WORKERS_PER_AGENT), *_WORKER]] * _AGENTS) as agents:
            first_worker = worker_pids(agents)[0]
            began = time.perf_counter()
            os.kill(agents[0].pid if kill_node else first_worker, signal.SIGKILL)
            worker_pids(agents[1:] if kill_node else agents)
            return time.perf_counter() - began


def _spare_promotion() -> float:
    prepare_for(_HOSTS)
    with (
        server_process() as server,
        processes([sys.executable, "-c", _VICTIM, str(_HOSTS), server.endpoint]) as (victim,),
    ):
        return run_on_new_loop(_replace(victim, server.endpoint))


async def _replace(victim: subprocess.Popen[str], endpoint: str) -> float:
    async def survive(group: rdzv.aio.Group) -> rdzv.aio.Group:
        failed: asyncio.Future[rdzv.Error] = asyncio.get_running_loop().create_future()
        group.on_failure(failed.set_result)
        failure, following = await failed, await group.rejoin()
        if not isinstance(failure, rdzv.GroupFailed) or failure.rank != 0 or following.rank != group.rank:
            raise CheckFailed(f"rank {group.rank} became {following.rank} after: {failure}")
        return following

    join = partial(rdzv.aio.join, "job", size=_HOSTS, endpoint=endpoint, timeout=60)
    groups = await asyncio.gather(*(join(host=f"node{index}") for index in range(1, _HOSTS)))
    recovering = asyncio.gather(join(host="spare"), *map(survive, groups))
    await groups[0].store.check([])  # time for the spare to arrive
    began = time.perf_counter()
    victim.kill()
    groups = await recovering
    seconds = time.perf_counter() - began
    if groups[0].rank != 0:
        raise CheckFailed(f"the spare got rank {groups[0].rank}, not the hole")
    await asyncio.gather(*(group.close() for group in groups))
    return seconds
