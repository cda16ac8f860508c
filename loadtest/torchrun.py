"""The benchmark of the torchrun backend, beside c10d on an external store in the same run."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

from loadtest.figures import Figures, spread, table
from loadtest.processes import kill_tree, processes, read_line
from loadtest.server_process import server_process, stock_server

_FEW, _MANY = 64, 1000
_SPEED_UP_TARGET, _MANY_SECONDS_TARGET, _RECOVERY_RATIO_TARGET = 10, 10, 0.5
_BACKENDS = ("rdzv", "c10d")

_WORKER = """
import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
print(dist.get_world_size(), dist.get_rank(), flush=True)
for _ in range(6000):
    time.sleep(0.02)
    dist.all_reduce(torch.ones(1))
"""
# The best settings known for c10d. rdzv runs with its defaults.
_TUNED_CONF = "--rdzv-conf=is_host=0,keep_alive_interval=1,last_call_timeout=10"
_TUNED_VARIABLES = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def benchmark(runs: int) -> Figures:
    few: dict[str, list[float]] = {backend: [] for backend in _BACKENDS}
    recovery: dict[str, list[float]] = {backend: [] for backend in _BACKENDS}
    many = []
    for _ in range(runs):
        for backend in _BACKENDS:
            few[backend].append(start_up(backend, _FEW))
            recovery[backend].append(_recovery(backend))
        many.append(start_up("rdzv", _MANY))
    few_ratio, recovery_ratio = (median(each["rdzv"]) / median(each["c10d"]) for each in (few, recovery))
    rows = [
        (f"{_FEW} agents start up", spread(few["rdzv"]), spread(few["c10d"]), f"{few_ratio:.3f}"),
        (f"{_MANY} agents start up", spread(many), "not run", ""),
        ("Killed node to next `all_reduce`", *map(spread, recovery.values()), f"{recovery_ratio:.2f}"),
    ]
    return table(("Work", "rdzv, s", "c10d, s", "Ratio"), rows), {
        f"{_FEW} agents at least {_SPEED_UP_TARGET} times as fast as c10d": few_ratio <= 1 / _SPEED_UP_TARGET,
        f"{_MANY} agents in under {_MANY_SECONDS_TARGET} s": median(many) < _MANY_SECONDS_TARGET,
        "recovery in at most half the time of tuned c10d": recovery_ratio <= _RECOVERY_RATIO_TARGET,
    }


@contextmanager
def _endpoint_of(backend: str) -> Iterator[str]:
    with server_process() if backend == "rdzv" else stock_server() as server:
        yield server.endpoint


def start_up(backend: str, agents: int) -> float:
    with (
        _endpoint_of(backend) as endpoint,
        processes([sys.executable, "-m", "loadtest.torchrun_agents", backend, endpoint, str(agents)]) as (driver,),
    ):
        return float(read_line(driver))


def _recovery(backend: str) -> float:
    """Three agents of one gloo worker each. The node with the highest rank is killed."""
    tuned = backend == "c10d"
    with _endpoint_of(backend) as endpoint:
        command = [
            *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2:3", "--max-restarts=3", "--rdzv-id=job"),
            *(f"--rdzv-backend={backend}", f"--rdzv-endpoint={endpoint}", "--local-addr=127.0.0.1"),
            *([_TUNED_CONF] if tuned else []),
            *("--no-python", sys.executable, "-c", _WORKER),
        ]
        with processes(*[command] * 3, variables=_TUNED_VARIABLES if tuned else None) as agents:
            *survivors, victim = sorted(agents, key=read_line)
            began = time.perf_counter()
            kill_tree(victim)
            if sorted(map(read_line, survivors)) != ["2 0\n", "2 1\n"]:
                raise ChildProcessError(f"the survivors on {backend} did not form a group of two")
            return time.perf_counter() - began
