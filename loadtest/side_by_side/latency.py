"""What one real client waits for: its import, a `get`, and a barrier while a large job starts."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import median, quantiles

import msgpack

import rdzv
from loadtest.figures import Figures, at_most, spread, table
from loadtest.processes import processes, read_line
from loadtest.run import prepare_for
from loadtest.server_process import stock_server
from loadtest.side_by_side import native_scripts
from loadtest.side_by_side.contenders import in_turn, native_server
from loadtest.side_by_side.driver import Driver
from loadtest.side_by_side.native_scripts import TOKEN

_GET_TARGET, _IMPORT_TARGET, _BARRIER_MS_TARGET = 1.5, 1.0, 100
_STORMS_PER_RUN, _IMPORTS_PER_RUN = 4, 10
_BEFORE_A_GET = {"get": "a `get`", "set": "a `set`", "pause": "a pause of 30 ms"}

_GETS = """
import sys, time
endpoint, between = sys.argv[1:]
{open_store}
store.set("key", "value")
took = []
for _ in range(100 if between == "pause" else 3000):
    began = time.perf_counter()
    value = store.get("key")
    took.append(time.perf_counter() - began)
    assert value == b"value"
    if between == "set":
        store.set("other", "value")
    elif between == "pause":
        time.sleep(0.03)
print(sorted(took)[len(took) // 2])
"""
_OPEN_NATIVE = "import rdzv; store = rdzv.Store('job', endpoint=endpoint)"
_OPEN_STOCK = "import torch.distributed as dist; store = dist.TCPStore('127.0.0.1', int(endpoint.split(':')[1]))"
_PROGRAM = """
import asyncio, json, signal, sys, time, rdzv.aio
async def pass_barriers(spans):
    groups = await asyncio.gather(*(rdzv.aio.join("small", size=4, endpoint=sys.argv[1]) for _ in range(4)))
    print(flush=True)
    while True:
        spans.append([time.monotonic(), float("inf")])
        await asyncio.gather(*(group.barrier() for group in groups))
        spans[-1][1] = time.monotonic()
        await asyncio.sleep(0.002)
async def main():
    asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, (stop := asyncio.Event()).set)
    task = asyncio.create_task(pass_barriers(spans := []))
    await stop.wait()
    print(json.dumps(task.result() if task.done() else spans), flush=True)
asyncio.run(main())
"""


def benchmark(runs: int, hosts: int = 4000) -> Figures:
    prepare_for(hosts)
    modules = {name: partial(_import_milliseconds, name) for name in ("rdzv", "asyncio")}
    ours, theirs = in_turn(modules, runs * _IMPORTS_PER_RUN).values()
    cases = {
        (between, is_native): partial(_get_microseconds, is_native, between)
        for between in _BEFORE_A_GET
        for is_native in (True, False)
    }
    gets = in_turn(cases, runs)
    barriers = [took for _ in range(runs * _STORMS_PER_RUN) for took in _barrier_milliseconds(hosts)]
    percentile = quantiles(barriers, n=100, method="inclusive")[98] if len(barriers) > 1 else barriers[0]
    rows = [
        ('`python -c "import rdzv"`, ms', f"{spread(ours, 0)}; asyncio {spread(theirs, 0)}"),
        *(
            (
                f"A `get` after {what}, µs",
                f"{spread(gets[between, True], 0)}; TCPStore {spread(gets[between, False], 0)}",
            )
            for between, what in _BEFORE_A_GET.items()
        ),
        (
            f"A barrier of 4 while {hosts} hosts start, ms",
            f"median {median(barriers):.0f}, 99th percentile {percentile:.0f}, "
            f"worst of {len(barriers)} {max(barriers):.0f}",
        ),
    ]
    verdicts = at_most("the time of the import over asyncio's", median(ours) / median(theirs), _IMPORT_TARGET)
    for between, what in _BEFORE_A_GET.items():
        ratio = median(gets[between, True]) / median(gets[between, False])
        verdicts |= at_most(f"a `get` after {what} over TCPStore's", ratio, _GET_TARGET)
    verdicts |= at_most("the ms of the small job's 99th percentile", percentile, _BARRIER_MS_TARGET)
    return table(("Work", "Result"), rows), verdicts


def _import_milliseconds(module: str) -> float:
    """Without `site`, whose `.pth` files may import much of what either needs."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    environment["PYTHONPATH"] = os.pathsep.join(str(Path(str(each.__file__)).parents[1]) for each in (rdzv, msgpack))
    began = time.perf_counter()
    subprocess.run([sys.executable, "-S", "-c", f"import {module}"], env=environment, check=True)
    return 1000 * (time.perf_counter() - began)


def time_gets(endpoint: str, is_native: bool, between: str) -> float:
    """The median, in microseconds."""
    command = [sys.executable, "-c", _GETS.format(open_store=_OPEN_NATIVE if is_native else _OPEN_STOCK)]
    with processes([*command, endpoint, between], variables={"RDZV_TOKEN": native_scripts.TOKEN}) as (client,):
        return 1e6 * float(read_line(client))


def _get_microseconds(is_native: bool, between: str) -> float:
    with native_server() if is_native else stock_server() as server:
        return time_gets(server.endpoint, is_native, between)


def _barrier_milliseconds(hosts: int) -> list[float]:
    """The durations of a small job's barriers that overlap one large job's start."""
    scripts = native_scripts.start_up(hosts)
    with native_server() as server, Driver(server.port, hosts) as driver, small_job(server.endpoint) as waits:
        began_at = time.monotonic()
        driver.run(scripts)
        ended_at = time.monotonic()
    return [1000 * each for each in waits(began_at, ended_at)]


@contextmanager
def small_job(endpoint: str) -> Iterator[Callable[[float, float], list[float]]]:
    """Once it has ended, the function gives the seconds that each of its barriers took between two moments."""
    spans: list[list[float]] = []

    def waits(start: float, stop: float) -> list[float]:
        return [min(ended, stop) - max(began, start) for began, ended in spans if began < stop and ended > start]

    with processes([sys.executable, "-c", _PROGRAM, endpoint], variables={"RDZV_TOKEN": TOKEN}) as (process,):
        read_line(process)
        yield waits
        process.send_signal(signal.SIGUSR1)
        spans += json.loads(read_line(process))
