"""The benchmark: the replay of that traffic on each kind of store."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial

from loadtest.figures import Figures, at_most, spread, table
from loadtest.groups import scripts, traffic
from loadtest.run import prepare_for
from loadtest.server_process import ServerProcess, agents_store, stock_server
from loadtest.side_by_side.contenders import Cost, cost_of, in_turn, native_server, typical
from loadtest.side_by_side.driver import Driver, Script, most_hosts
from loadtest.side_by_side.stock_scripts import SLOTS

_TARGETS = {"the default store": 1.0, "relays": 0.3, "a restart through relays": 0.5}
_JOBS = {
    "Groups of whole hosts": traffic.groups_of_whole_hosts,
    "With groups across hosts": traffic.groups_across_hosts,
}


def benchmark(runs: int, hosts: int = 4000) -> Figures:
    """TCPStore needs a descriptor for each worker, so all run with as many hosts as it can have here."""
    hosts = min(hosts, most_hosts() // SLOTS // 8 * 8)
    prepare_for(hosts * SLOTS)
    rows = []
    verdicts: dict[str, bool] = {}
    for name, job in _JOBS.items():
        workers, relays = scripts.of_workers(job, hosts), scripts.of_relays(job, hosts)
        cases = {
            "TCPStore": partial(_cost, stock_server, workers),
            "the default store": partial(_cost, agents_store, workers),
            "relays": partial(_cost, native_server, relays),
            "a restart through relays": partial(_cost, native_server, scripts.of_restart(job, hosts), relays),
        }
        samples = in_turn(cases, runs)
        for case, costs in samples.items():
            ratio = typical(costs).seconds / typical(samples["TCPStore"]).seconds
            cpu = (f"{each:.2f}" for each in typical(costs)[1:3])
            rows.append((f"{name}: {case}", spread([cost.seconds for cost in costs]), f"{ratio:.2f}", *cpu))
            if case in _TARGETS:
                verdicts |= at_most(f"{name}: the time of {case} over TCPStore's", ratio, _TARGETS[case])
    return table((f"{hosts} hosts", "Seconds", "Ratio", "Server CPU", "Driver CPU"), rows), verdicts


def _cost(
    new_server: Callable[[], AbstractContextManager[ServerProcess]], timed: list[Script], before: Sequence[Script] = ()
) -> Cost:
    with new_server() as server, Driver(server.port, len(timed)) as driver:
        if before:
            driver.run(before)
        return cost_of(server, driver, timed)
