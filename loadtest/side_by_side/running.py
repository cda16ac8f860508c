"""What a large job costs once it runs: a barrier, its heartbeats, and collectives."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Callable
from functools import partial
from statistics import median

from loadtest.figures import Figures, at_most, spread, table
from loadtest.run import prepare_for
from loadtest.server_process import stock_server
from loadtest.side_by_side import native_scripts, stock_scripts
from loadtest.side_by_side.contenders import Cost, cost_of, in_turn, native_server, typical
from loadtest.side_by_side.driver import Driver, Script

_BARRIERS = 10
_NOISE = 0.1
_IDLE_PERCENT_TARGET, _GROWTH_MEGABYTES_TARGET = 5, 100


def benchmark(runs: int, hosts: int = 4000, heartbeat: float = native_scripts.TTL_SECONDS / 3) -> Figures:
    prepare_for(hosts)
    barriers = in_turn({"rdzv": partial(_native_barrier, hosts), "TCPStore": partial(_stock_barrier, hosts)}, runs)
    idle = [_idle_percent(hosts, heartbeat) for _ in range(runs)]
    collectives = {
        name: [_growth_megabytes(hosts, scripts) for _ in range(runs)]
        for name, scripts in {"a `broadcast` of 1 MiB": _broadcast, "an `all_gather` of 100 bytes": _all_gather}.items()
    }

    rows = []
    for name, costs in barriers.items():
        rows.append((f"A barrier on {name}, ms", spread([1000 * cost.seconds for cost in costs], 1)))
        rows.append(("... of its server's CPU, ms", spread([1000 * cost.server_cpu for cost in costs], 1)))
    rows.append(("Idle members, % of a core", spread(idle, 1)))
    rows += [(f"The server's growth in {name}, MB", spread(growths, 1)) for name, growths in collectives.items()]
    native, stock = map(typical, barriers.values())
    verdicts = at_most("a barrier's time over TCPStore's", native.seconds / stock.seconds, 1 + _NOISE)
    verdicts |= at_most("idle members' % of a core", median(idle), _IDLE_PERCENT_TARGET)
    for name, growths in collectives.items():
        verdicts |= at_most(f"the MB of growth in {name}", max(growths), _GROWTH_MEGABYTES_TARGET)
    return table((f"{hosts} members", "Result"), rows), verdicts


def _native_barrier(hosts: int) -> Cost:
    with native_server() as server, Driver(server.port, hosts) as driver:
        driver.run(native_scripts.joins(hosts))
        steps = [native_scripts.call(2 + number, "barrier", "default", []) for number in range(_BARRIERS)]
        return typical([cost_of(server, driver, [[step]] * hosts) for step in steps])


def _stock_barrier(hosts: int) -> Cost:
    with stock_server() as server, Driver(server.port, hosts) as driver:
        driver.run(stock_scripts.ranks(hosts))
        steps = [stock_scripts.barrier(hosts, number) for number in range(_BARRIERS)]
        return typical([cost_of(server, driver, [[step]] * hosts) for step in steps])


def _idle_percent(hosts: int, heartbeat: float) -> float:
    """The heartbeats come evenly spread, which costs most: the server wakes for each."""
    with native_server() as server, Driver(server.port, hosts) as driver:
        driver.run(native_scripts.joins(hosts))
        began, cpu_before = time.monotonic(), server.cpu_seconds()
        for beat in range(3 * hosts):  # as long as a lease
            time.sleep(max(began + beat * heartbeat / hosts - time.monotonic(), 0))
            driver.run([[native_scripts.PING]], first_host=beat % hosts)
        return 100 * (server.cpu_seconds() - cpu_before) / (time.monotonic() - began)


def _growth_megabytes(hosts: int, scripts: Callable[[int], list[Script]]) -> float:
    with native_server() as server, Driver(server.port, hosts) as driver:
        driver.run(native_scripts.joins(hosts, ttl=math.inf))  # the driver sends no heartbeats meanwhile
        before = server.memory_bytes()
        return (cost_of(server, driver, scripts(hosts)).server_peak_bytes - before) / 1e6


def _broadcast(hosts: int) -> list[Script]:
    value = os.urandom(2**20)
    others, reply = native_scripts.call(2, "collective", "broadcast", 0, False, [], result=value)
    root = native_scripts.request(2, "collective", "broadcast", 0, False, [value])
    return [[(others if rank else root, reply)] for rank in native_scripts.ranks_of(hosts)]


def _all_gather(hosts: int) -> list[Script]:
    values = [os.urandom(100) for _ in range(hosts)]
    gather = partial(native_scripts.request, 2, "collective", "all_gather", 0, False)
    _, reply = native_scripts.call(2, "collective", result=values)
    return [[(gather([values[rank]]), reply)] for rank in native_scripts.ranks_of(hosts)]
