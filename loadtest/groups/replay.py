"""The benchmark: the replay of that traffic, and the time of one `get` through a real relay."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from statistics import median

from loadtest.figures import Figures, at_most, spread, table
from loadtest.groups import scripts, traffic
from loadtest.processes import processes, read_line
from loadtest.run import prepare_for
from loadtest.server_process import ServerProcess, stock_server
from loadtest.side_by_side import latency, native_scripts
from loadtest.side_by_side.contenders import Cost, cost_of, in_turn, native_server, typical
from loadtest.side_by_side.driver import Driver, Script, most_hosts
from loadtest.side_by_side.stock_scripts import SLOTS

_TIME_TARGET = 0.25
_JOBS = {
    "Groups of whole hosts": traffic.groups_of_whole_hosts,
    "With groups across hosts": traffic.groups_across_hosts,
}
_RELAY = """
import asyncio, sys
from rendezvous.agent.session import AgentSession, JoinOptions
from rdzv.handoff.relay.merging import Merger, _Request
from rendezvous.agent.bridges.relay import Relay
if sys.argv[2] == "False":
    Merger._add_read = lambda merger, ticket: merger._add(ticket, _Request(ticket.command, read_key=ticket))
async def main():
    host = AgentSession(JoinOptions(job="job", size=(1, 1), command=(), agree_on="-", endpoint=sys.argv[1]), print)
    await host.join()
    relay = Relay(host.tunnel(), print, is_open=False)
    await relay.start()
    print(relay.port, flush=True)
    await asyncio.Event().wait()
asyncio.run(main())
"""


def benchmark(runs: int, hosts: int = 4000) -> Figures:
    """TCPStore needs a descriptor for each worker, so both also run with as many hosts as it can have here."""
    common = min(hosts, most_hosts() // SLOTS // 8 * 8)
    prepare_for(max(hosts, common * SLOTS))
    rows = []
    verdicts: dict[str, bool] = {}
    for name, job in _JOBS.items():
        cases = {f"TCPStore, {common} hosts": partial(_cost, stock_server, scripts.of_workers(job, common))}
        cases |= {
            f"relays, {n} hosts": partial(_cost, native_server, scripts.of_relays(job, n)) for n in (common, hosts)
        }
        samples = in_turn(cases, runs)
        stock, relays, *_ = map(typical, samples.values())
        for case, costs in samples.items():
            ratio = f"{typical(costs).seconds / stock.seconds:.2f}" if str(common) in case else ""
            cpu = (f"{each:.2f}" for each in typical(costs)[1:3])
            rows.append((f"{name}: {case}", spread([cost.seconds for cost in costs]), ratio, *cpu))
        verdicts |= at_most(f"{name}: the relays' time over TCPStore's", relays.seconds / stock.seconds, _TIME_TARGET)
    merged, plain = in_turn({each: partial(_get_microseconds, each) for each in (True, False)}, runs).values()
    verdicts |= at_most("a `get` over one that is passed on as it comes", median(merged) / median(plain), 1)
    gets = f"A `get` through a relay takes {spread(merged, 0)} µs, and {spread(plain, 0)} as a wait and a read."
    return f"{table(('Job', 'Seconds', 'Ratio', 'Server CPU', 'Driver CPU'), rows)}\n\n{gets}", verdicts


def _cost(new_server: Callable[[], AbstractContextManager[ServerProcess]], all_scripts: list[Script]) -> Cost:
    with new_server() as server, Driver(server.port, len(all_scripts)) as driver:
        return cost_of(server, driver, all_scripts)


def _get_microseconds(fetches: bool) -> float:
    with native_server() as server:
        command = [sys.executable, "-c", _RELAY, server.endpoint, str(fetches)]
        with processes(command, variables={"RDZV_TOKEN": native_scripts.TOKEN}) as (relay,):
            return latency.time_gets(f"127.0.0.1:{read_line(relay).strip()}", False, "get")
