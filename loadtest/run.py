"""One run of the load test."""

from __future__ import annotations

import asyncio
import time
from statistics import fmean

from loadtest.hosts import Hosts, Plan
from loadtest.report import PerHost, Phase, Report
from loadtest.server_process import ServerProcess, server_process
from rdzv.protocol.errors import LimitError
from rendezvous.core.limits import RESERVED_DESCRIPTORS
from rendezvous.server.system import calm_garbage_collector, new_event_loop, raise_descriptor_limit


def run(plan: Plan, endpoint: str | None = None) -> Report:
    """Against `endpoint`, or else a server started for this run."""
    limit, needed = raise_descriptor_limit(), plan.hosts + RESERVED_DESCRIPTORS
    if needed > limit:
        raise LimitError(
            f"{plan.hosts} hosts need {needed} file descriptors, and the limit here is {limit}: "
            "raise it with ulimit -Hn, or use fewer --hosts"
        )
    if endpoint is not None:
        return _measure(plan, endpoint, None)
    with server_process() as server:
        return _measure(plan, server.endpoint, server)


def _measure(plan: Plan, endpoint: str, server: ServerProcess | None) -> Report:
    calm_garbage_collector()
    hosts = Hosts(plan, endpoint)
    server_cpu_before = server.cpu_seconds() if server else 0.0
    cpu_before = time.process_time()
    phases = _run_on_new_loop(hosts)
    return Report(
        hosts=plan.hosts,
        workers=plan.hosts * plan.slots,
        seconds=sum(phase.seconds for phase in phases),
        phases=phases,
        driver_cpu_seconds=time.process_time() - cpu_before,
        server_cpu_seconds=server.cpu_seconds() - server_cpu_before if server else None,
        server_peak_memory_bytes=server.peak_memory_bytes() if server else None,
        per_host=PerHost(*map(fmean, zip(*(group.traffic for group in hosts.groups.values()), strict=True))),
    )


def _run_on_new_loop(hosts: Hosts) -> list[Phase]:
    loop = new_event_loop()
    try:
        return loop.run_until_complete(hosts.run())
    finally:
        if leftovers := asyncio.all_tasks(loop):
            for task in leftovers:
                task.cancel()
            loop.run_until_complete(asyncio.gather(*leftovers, return_exceptions=True))
        loop.close()
