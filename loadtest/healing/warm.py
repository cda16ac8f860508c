"""The benchmark of a restart: from a SIGKILL until every worker of a DDP job has done its next optimizer step."""

from __future__ import annotations

import os
import signal
import time
import timeit
from statistics import median

import psutil

import rdzv
from loadtest.figures import Figures, at_most, spread, table
from loadtest.healing.cluster import FIRST_STEP, PLAIN_WORKER, SEATS, Cluster, running_cluster
from loadtest.processes import kill_tree
from loadtest.server_process import server_process

_WORKER = (PLAIN_WORKER, 10**6, 0.02)
_LAUNCHERS = {"`rdzv run --warm`": ["--warm"], "`rdzv run`": [], "torchrun": None}
_GRACE_SECONDS = 1.0
_IDLE_SECONDS, _IDLE_SHARE = 2.0, 0.02
_CALLS = 10**6


def benchmark(runs: int) -> Figures:
    workers: dict[str, list[float]] = {name: [] for name in _LAUNCHERS}
    hosts, memory = [], []
    for _ in range(runs):
        for name, flags in _LAUNCHERS.items():
            workers[name].append(restart_seconds(flags))
        with running_cluster(["--warm"], _WORKER, spares=1) as cluster:
            memory.append(_wait_for_standbys(cluster, SEATS + 1)[0].memory_full_info())
            began_at = time.monotonic()
            kill_tree(cluster.processes[cluster.worker_of(1)[0]])
            hosts.append(_seconds_to_next_step(cluster, began_at))
    warm, _, theirs = map(median, workers.values())
    calls = _should_stop_microseconds(runs)
    rows = [
        *((f"A worker is killed under {name}, s", spread(seconds)) for name, seconds in workers.items()),
        ("A host is killed, and a warm spare replaces it, s", spread(hosts)),
        ("A warm worker's own memory, MB", spread([each.uss / 1e6 for each in memory], 0)),
        ("With what it shares with the workers, MB", spread([each.rss / 1e6 for each in memory], 0)),
        ("A call of `should_stop`, µs", spread(calls)),
    ]
    return table(("Two hosts of one worker", "Result"), rows), {
        **at_most("the time of a warm restart over torchrun's", warm / theirs, 1 / 8),
        **at_most("the time of a warm restart, in seconds,", warm, 1),
        **at_most("the time to replace a host, in seconds,", median(hosts), _GRACE_SECONDS + 1),
        **at_most("the time of a call of should_stop, in µs,", median(calls), 1),
    }


def restart_seconds(rdzv_flags: list[str] | None) -> float:
    with running_cluster(rdzv_flags, _WORKER) as cluster:
        cluster.wait_for("reached step", 2)
        if rdzv_flags:
            _wait_for_standbys(cluster, SEATS)
        began_at = time.monotonic()
        os.kill(cluster.worker_of(1)[1], signal.SIGKILL)
        return _seconds_to_next_step(cluster, began_at)


def _seconds_to_next_step(cluster: Cluster, began_at: float) -> float:
    return cluster.wait_for(FIRST_STEP, SEATS, began_at)[-1][0].at - began_at


def _wait_for_standbys(cluster: Cluster, count: int) -> list[psutil.Process]:
    """An agent may say that it is ready before its worker's last imports, so this also waits until all are idle."""
    cluster.wait_for("ready for a warm start", count)
    family = [each for agent in cluster.processes.values() for each in psutil.Process(agent.pid).children(True)]
    standbys = [each for each in family if "RDZV_STANDBY_SOCKET" in each.environ()]
    before = -1.0
    while (used := sum(sum(each.cpu_times()[:2]) for each in standbys)) > before + count * _IDLE_SHARE * _IDLE_SECONDS:
        before = used
        time.sleep(_IDLE_SECONDS)
    return standbys


def _should_stop_microseconds(runs: int) -> list[float]:
    with server_process() as server, rdzv.join("job", size=1, endpoint=server.endpoint) as group:
        times = timeit.repeat("group.should_stop(7)", globals={"group": group}, repeat=runs, number=_CALLS)
    return [1e6 * seconds / _CALLS for seconds in times]
