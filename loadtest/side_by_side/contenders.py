"""The servers, each fresh for one start of a job, and what that start costs."""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from statistics import median
from typing import NamedTuple, TypeVar

from loadtest.processes import processes, read_line
from loadtest.server_process import ServerProcess, server_process, stock_server
from loadtest.side_by_side import native_scripts, stock_scripts
from loadtest.side_by_side.driver import Driver, Script

Name = TypeVar("Name")
Result = TypeVar("Result")

_BARE_SERVER = """
import asyncio, socket, uvloop
from rendezvous.server.system import raise_descriptor_limit
class Bare(asyncio.Protocol):
    def connection_made(self, transport):
        self.write = transport.write
    def data_received(self, data):
        self.write(b".")
raise_descriptor_limit()
loop, listener = uvloop.new_event_loop(), socket.create_server(("127.0.0.1", 0))
loop.run_until_complete(loop.create_server(Bare, sock=listener, backlog=65535))
print(listener.getsockname()[1], flush=True)
loop.run_forever()
"""
_BARE_REQUEST_BYTES = 1000  # so that each comes in one read, and gets one byte


class Cost(NamedTuple):
    seconds: float
    server_cpu: float
    driver_cpu: float
    server_peak_bytes: float


def typical(costs: Sequence[Cost]) -> Cost:
    return Cost(*map(median, zip(*costs, strict=True)))


def in_turn(cases: Mapping[Name, Callable[[], Result]], runs: int) -> dict[Name, list[Result]]:
    """Alternate between the cases, so that a slow period of the machine affects them all alike."""
    results: dict[Name, list[Result]] = {name: [] for name in cases}
    for _ in range(runs):
        for name, measure in cases.items():
            results[name].append(measure())
    return results


def cost_of(server: ServerProcess, driver: Driver, scripts: Sequence[Script]) -> Cost:
    gc.disable()
    try:
        server_cpu, driver_cpu, began = server.cpu_seconds(), time.process_time(), time.perf_counter()
        driver.run(scripts)
        seconds, driver_cpu = time.perf_counter() - began, time.process_time() - driver_cpu
    finally:
        gc.enable()
    return Cost(seconds, server.cpu_seconds() - server_cpu, driver_cpu, server.peak_memory_bytes() or float("nan"))


def native_server() -> AbstractContextManager[ServerProcess]:
    return server_process(token=native_scripts.TOKEN)


def on_rdzv(hosts: int) -> Cost:
    with native_server() as server, Driver(server.port, hosts) as driver:
        cost = cost_of(server, driver, native_scripts.start_up(hosts))
    native_scripts.check_assignments(driver.kept)
    return cost


def on_stock(hosts: int, recipe: Callable[[int], list[Script]] = stock_scripts.linear) -> Cost:
    with stock_server() as server, Driver(server.port, hosts) as driver:
        return cost_of(server, driver, recipe(hosts))


def on_bare_server(hosts: int, recipe: Callable[[int], list[Script]]) -> Cost:
    """The cost of the driver and the kernel alone: the same messages, to a server that answers each with a byte."""
    scripts: list[Script] = [
        [
            ((request if isinstance(request, bytes) else request(b""))[:_BARE_REQUEST_BYTES], b".")
            for request, _ in steps
        ]
        for steps in recipe(hosts)
    ]
    with processes([sys.executable, "-c", _BARE_SERVER]) as (process,):
        server = ServerProcess(process.pid, f"127.0.0.1:{read_line(process).strip()}")
        with Driver(server.port, hosts) as driver:
            return cost_of(server, driver, scripts)
