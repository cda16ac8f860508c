"""The start of a job, on each server in turn."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from contextlib import closing
from statistics import median
from typing import NamedTuple

from loadtest.figures import spread, table
from loadtest.run import prepare_for
from loadtest.server_process import ServerProcess, server_process, stock_server
from loadtest.side_by_side import native_scripts, stock_scripts
from loadtest.side_by_side.driver import Driver, Script
from rdzv.host import free_port

_HOSTS = 4000
_NATIVE_TARGET, _PORT_TARGET = 0.75, 1.25


class _Cost(NamedTuple):
    seconds: float
    server_cpu: float
    driver_cpu: float


def benchmark(runs: int) -> tuple[str, dict[str, bool]]:
    prepare_for(_HOSTS)
    recipes = stock_scripts.Recipes(_HOSTS)
    cases: dict[str, Callable[[], _Cost]] = {
        "TCPStore, torchrun's recipe": lambda: _on_stock(recipes.linear),
        "TCPStore, with its one-request barrier": lambda: _on_stock(recipes.linear_with_barrier),
        "rdzv": _native,
        "rdzv's `--tcpstore-port`, torchrun's recipe": lambda: _on_tcpstore_port(recipes.linear),
    }
    samples: dict[str, list[_Cost]] = {name: [] for name in cases}
    for _ in range(runs):
        for name, measure in cases.items():
            samples[name].append(measure())
    rows = [(name, *map(spread, zip(*costs, strict=True))) for name, costs in samples.items()]
    stock, _, native, port = (_Cost(*map(median, zip(*costs, strict=True))) for costs in samples.values())
    ratios = {
        "rdzv's time": (native.seconds / stock.seconds, _NATIVE_TARGET),
        "rdzv's CPU time": (native.server_cpu / stock.server_cpu, _NATIVE_TARGET),
        "the port's time": (port.seconds / stock.seconds, _PORT_TARGET),
    }
    return table((f"{_HOSTS} hosts", "Seconds", "Server CPU, s", "Driver CPU, s"), rows), {
        f"{name} is at most {target:g} of TCPStore's ({ratio:.2f})": ratio <= target
        for name, (ratio, target) in ratios.items()
    }


def _on_stock(script_of: Callable[[int], Script]) -> _Cost:
    with stock_server() as server:
        return _measure(server, server.port, map(script_of, range(_HOSTS)))


def _on_tcpstore_port(script_of: Callable[[int], Script]) -> _Cost:
    port = free_port()
    with server_process([f"--tcpstore-port={port}"]) as server:
        return _measure(server, port, map(script_of, range(_HOSTS)))


def _native() -> _Cost:
    recipes = native_scripts.Recipes(_HOSTS)
    with server_process(token=native_scripts.TOKEN) as server:
        cost = _measure(server, server.port, map(recipes.start_up, range(_HOSTS)))
    recipes.check_seats()
    return cost


def _measure(server: ServerProcess, port: int, scripts: Iterable[Script]) -> _Cost:
    def clocks() -> _Cost:
        return _Cost(time.perf_counter(), server.cpu_seconds(), time.process_time())

    with closing(Driver(port, _HOSTS)) as driver:
        before = clocks()
        driver.run(scripts)
        return _Cost(*(end - start for start, end in zip(before, clocks(), strict=True)))
