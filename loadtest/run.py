"""One run of the load test."""

from __future__ import annotations

import asyncio
import gc
import time
from collections.abc import Awaitable
from statistics import fmean
from typing import TypeVar

from loadtest.hosts import Hosts, Plan
from loadtest.report import PerHost, Report
from loadtest.server_process import ServerProcess, server_process
from rdzv.protocol.errors import LimitError
from rendezvous.core.base.limits import RESERVED_DESCRIPTORS
from rendezvous.server.system import new_event_loop, raise_descriptor_limit

T = TypeVar("T")

_OBJECTS_BETWEEN_COLLECTIONS = 1_000_000  # The hosts allocate much and free little.


def run(plan: Plan, endpoint: str | None = None) -> Report:
    """Run the load test against `endpoint`, or else against a server started for this run."""
    prepare_for(plan.hosts)
    if endpoint is not None:
        return _measure(plan, endpoint, None)
    with server_process() as server:
        return _measure(plan, server.endpoint, server)


def _measure(plan: Plan, endpoint: str, server: ServerProcess | None) -> Report:
    hosts = Hosts(plan, endpoint)
    server_cpu_before = server.cpu_seconds() if server else 0.0
    cpu_before = time.process_time()
    phases = run_on_new_loop(hosts.run())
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


def prepare_for(hosts: int) -> None:
    limit, needed = raise_descriptor_limit(), hosts + RESERVED_DESCRIPTORS
    if needed > limit:
        raise LimitError(
            f"{hosts} hosts need {needed} file descriptors, and the limit here is {limit}: "
            "raise it with ulimit -Hn, or use fewer --hosts"
        )
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS, 1, 1)


def run_on_new_loop(work: Awaitable[T]) -> T:
    loop = new_event_loop()
    try:
        return loop.run_until_complete(work)
    finally:
        if leftovers := asyncio.all_tasks(loop):
            for task in leftovers:
                task.cancel()
            loop.run_until_complete(asyncio.gather(*leftovers, return_exceptions=True))
        loop.close()
