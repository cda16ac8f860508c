"""The benchmark of the torchrun backend, beside c10d on an external store in the same run."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import median

from loadtest.figures import Figures, spread, table
from loadtest.processes import C10D_CONF, C10D_VARIABLES, kill_tree, processes, read_line
from loadtest.server_process import server_process, stock_server

_TIMEOUT_SECONDS = 60.0  # on a slow machine, c10d's agents can take many minutes
_FEW, _MANY = 32, 64  # They share one GIL, and each of rdzv's starts a guard process.
_SPEED_UP_TARGET, _RECOVERY_RATIO_TARGET = 10, 0.5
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


def benchmark(runs: int) -> Figures:
    start_ups = {agents: {backend: list[float]() for backend in _BACKENDS} for agents in (_FEW, _MANY)}
    recovery: dict[str, list[float]] = {backend: [] for backend in _BACKENDS}
    for _ in range(runs):
        for backend in _BACKENDS:
            for agents, seconds in start_ups.items():
                if not is_given_up(seconds[backend]):
                    seconds[backend].append(start_up(backend, agents))
            recovery[backend].append(_recovery(backend))
    many_ratio, recovery_ratio = (median(each["rdzv"]) / median(each["c10d"]) for each in (start_ups[_MANY], recovery))
    rows = [
        *(_start_up_row(agents, **seconds) for agents, seconds in start_ups.items()),
        ("Killed node to next `all_reduce`", *map(spread, recovery.values()), f"{recovery_ratio:.2f}"),
    ]
    return table(("Work", "rdzv, s", "c10d, s", "Ratio"), rows), {
        f"{_MANY} agents at least {_SPEED_UP_TARGET} times as fast as c10d": many_ratio <= 1 / _SPEED_UP_TARGET,
        "recovery in at most half the time of tuned c10d": recovery_ratio <= _RECOVERY_RATIO_TARGET,
    }


def is_given_up(start_ups: Sequence[float]) -> bool:
    """Whether most runs timed out, so that their median is only a lower bound."""
    return bool(start_ups) and median(start_ups) >= _TIMEOUT_SECONDS


def _start_up_row(agents: int, rdzv: Sequence[float], c10d: Sequence[float]) -> tuple[str, ...]:
    cells = (f"over {_TIMEOUT_SECONDS:g}" if is_given_up(each) else spread(each) for each in (rdzv, c10d))
    ratio = f"{'under ' if is_given_up(c10d) else ''}{median(rdzv) / median(c10d):.3f}"
    return f"{agents} agents start up", *cells, ratio


@contextmanager
def _endpoint_of(backend: str) -> Iterator[str]:
    with server_process() if backend == "rdzv" else stock_server() as server:
        yield server.endpoint


def start_up(backend: str, agents: int, timeout: float = _TIMEOUT_SECONDS) -> float:
    command = [sys.executable, "-m", "loadtest.torchrun_agents", backend]
    with (
        _endpoint_of(backend) as endpoint,
        processes([*command, endpoint, str(agents), str(timeout)]) as (driver,),
    ):
        return float(read_line(driver))


def _recovery(backend: str) -> float:
    """Three agents of one gloo worker each. The node with the highest rank is killed."""
    tuned = backend == "c10d"
    with _endpoint_of(backend) as endpoint:
        command = [
            *(sys.executable, "-m", "torch.distributed.run", "--nnodes=2:3", "--max-restarts=3", "--rdzv-id=job"),
            *(f"--rdzv-backend={backend}", f"--rdzv-endpoint={endpoint}", "--local-addr=127.0.0.1"),
            *([C10D_CONF] if tuned else []),
            *("--no-python", sys.executable, "-c", _WORKER),
        ]
        with processes(*[command] * 3, variables=C10D_VARIABLES if tuned else None) as agents:
            *survivors, victim = sorted(agents, key=read_line)
            began = time.perf_counter()
            kill_tree(victim)
            if sorted(map(read_line, survivors)) != ["2 0\n", "2 1\n"]:
                raise ChildProcessError(f"the survivors on {backend} did not form a group of two")
            return time.perf_counter() - began
