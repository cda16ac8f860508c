"""The start of a large job, on each server in turn."""

from __future__ import annotations

import socket
import sys
from functools import partial
from statistics import median
from timeit import repeat

from loadtest.figures import Figures, at_most, spread, table
from loadtest.processes import processes, read_line, report_of
from loadtest.run import prepare_for
from loadtest.server_process import stock_server
from loadtest.side_by_side import native_scripts, stock_scripts
from loadtest.side_by_side.contenders import Cost, in_turn, on_bare_server, on_rdzv, on_stock, typical

_TIME_TARGET = 0.65
_DRIVER_SHARE_MAX = 0.75
_LOOK_UP_SHARE_MAX = 0.15  # a name server would take more than all the rest
_STARTS_PER_RUN = 3  # a start is so short that one other process on the machine can spoil it


def benchmark(runs: int, hosts: int = 4000) -> Figures:
    prepare_for(hosts)
    cases = {
        "TCPStore, torchrun's recipe": partial(on_stock, hosts),
        "TCPStore, with its one-request barrier": partial(on_stock, hosts, stock_scripts.linear_with_barrier),
        "rdzv": partial(on_rdzv, hosts),
        "TCPStore, with its real clients": partial(_with_stock_clients, hosts),
        "rdzv, with its real clients": partial(_with_real_clients, hosts),
        "No work, torchrun's messages": partial(on_bare_server, hosts, stock_scripts.linear),
        "No work, rdzv's messages": partial(on_bare_server, hosts, native_scripts.start_up),
    }
    samples = in_turn(cases, _STARTS_PER_RUN * runs)
    stock, _, native, _, _, bare_stock, bare_native = map(typical, samples.values())
    rows = [
        (
            name,
            spread([1000 * cost.seconds for cost in costs], 0),
            f"{typical(costs).seconds / stock.seconds:.2f}",
            spread([1000 * cost.server_cpu for cost in costs], 0),
            f"{typical(costs).server_cpu / stock.server_cpu:.2f}",
            f"{1000 * typical(costs).driver_cpu:.0f}",
        )
        for name, costs in samples.items()
    ]
    driver_share = max(bare_stock.seconds / stock.seconds, bare_native.seconds / native.seconds)
    look_up_share = _look_up_seconds(hosts) / stock.seconds
    return table((f"{hosts} hosts", "Time, ms", "Ratio", "Server CPU, ms", "Ratio", "Driver CPU, ms"), rows), {
        **at_most("rdzv's time over TCPStore's", native.seconds / stock.seconds, _TIME_TARGET),
        **at_most("the time with no work over that with a real server", driver_share, _DRIVER_SHARE_MAX),
        **at_most("the share of name look-ups in TCPStore's time", look_up_share, _LOOK_UP_SHARE_MAX),
    }


def _with_stock_clients(hosts: int) -> Cost:
    with stock_server() as server:
        before = server.cpu_seconds()
        command = [sys.executable, "-m", "loadtest.side_by_side.stock_clients", str(server.port), str(hosts)]
        with processes(command) as (clients,):
            seconds, cpu = map(float, read_line(clients).split())
            return Cost(seconds, server.cpu_seconds() - before, cpu, 0)


def _with_real_clients(hosts: int) -> Cost:
    """Real clients of either kind also close their connections, which the light driver's hosts do not."""
    report = report_of(hosts)
    return Cost(report["seconds"], report["server_cpu_seconds"], report["driver_cpu_seconds"], 0)


def _look_up_seconds(hosts: int) -> float:
    """TCPStore looks up a name for each connection. A slow look-up would favour rdzv, so the hosts file answers."""
    look_up = partial(socket.getnameinfo, ("127.0.0.1", 1), socket.NI_NUMERICSERV)
    return median(repeat(look_up, number=hosts))
