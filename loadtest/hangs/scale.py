"""What watching costs the server with thousands of hosts, and how soon it names a suspect among them.

Each host is a real client, which sends what an agent's monitor would. Its workers are made up.
"""

from __future__ import annotations

import asyncio
import math
import random
import time
from functools import partial
from statistics import median
from typing import Any, NamedTuple

import rdzv.aio
from loadtest.figures import Figures, at_most, spread, table
from loadtest.hangs.watching import wait_for_hang
from loadtest.run import prepare_for, run_on_new_loop
from loadtest.server_process import ServerProcess, server_process
from rdzv.protocol.messages import Progress, Steps
from rdzv.protocol.reports import HostReport, Inspect, Stack, WorkerReport, WorkerWait
from rendezvous.agent.plan.agent import JoinOptions
from rendezvous.agent.session import AgentSession

_FEW, _MANY, _SLOTS, _TTL = 400, 4000, 8, 15
_WARNING_SECONDS, _HEALTHY_SECONDS = 15, 16
_POLL_SECONDS, _SUMMARY_SECONDS = 0.5, 4.0  # as in the agent's monitor
_LIBRARY = [f"/opt/venv/lib/python3.12/site-packages/torch/nn/modules/module.py:{n} in _call_impl" for n in range(40)]


class Result(NamedTuple):
    percent_of_a_core: float
    delay_seconds: float
    healthy_bytes: float  # that a host sends and receives in a second
    hang_bytes: float  # from the last move until the suspect is named


class _Job:
    def __init__(self, hosts: list[AgentSession], is_in_step: bool) -> None:
        groups = self._groups = [host.group for host in hosts]
        self.suspect = len(groups) * _SLOTS // 3
        self._moved_at: float | None = None  # set once it hangs
        self._moves = [0] * len(groups)
        self._loop, chance = asyncio.get_running_loop(), random.Random(0)
        self._is_over = False
        for host in hosts:
            host.on_event(partial(self._answer, host, self._report(host.group)))
            phase = chance.uniform(0, _SUMMARY_SECONDS)
            self._repeat(host, self._loop.time() + phase - phase % _POLL_SECONDS * is_in_step)

    @property
    def bytes_a_host(self) -> float:
        return median(group.traffic.bytes_sent + group.traffic.bytes_received for group in self._groups)

    def hang(self) -> None:
        self._moved_at, self._moves = time.monotonic(), [moves + 1 for moves in self._moves]

    def stop(self) -> None:
        self._is_over = True

    def _repeat(self, host: AgentSession, due: float) -> None:
        def summarize() -> None:
            if not self._is_over:
                self._summarize(host)
                self._repeat(host, due + _SUMMARY_SECONDS)

        self._loop.call_at(due, summarize)

    def _summarize(self, host: AgentSession) -> None:
        group = host.group
        self._moves[group.rank] += self._moved_at is None
        still = 0.0 if self._moved_at is None else time.monotonic() - self._moved_at
        facts = self._moves[group.rank], still, True, group.worker_ranks[0], 480, bytes([40] * _SLOTS)
        steps = Steps("optimizer", 1, self._moves[group.rank], 60, still, 1.5)
        host.send_progress(group.generation, Progress(_WARNING_SECONDS, math.inf, *facts, 0, still, steps))

    def _answer(self, host: AgentSession, report: HostReport, event: Inspect | str) -> None:
        if isinstance(event, Inspect):
            self._summarize(host)
            host.send_report(host.group.generation, event.serial, report)

    def _report(self, group: rdzv.aio.Group) -> HostReport:
        """The suspect's host waits in its own group, and all others in a group of one rank from each host."""
        workers, first, size = [], group.worker_ranks[0], group.world_size
        for rank in group.worker_ranks:
            host_group, slot_group = f"host{group.rank}", f"slot{rank - first}"
            if self.suspect in group.worker_ranks:
                wait = WorkerWait("collective", "all_gather", host_group, 10, (first, first + _SLOTS, 1))
                counts = {"0": 5, host_group: 10 - (rank == self.suspect), slot_group: 9}
            else:
                wait = WorkerWait("collective", "all_reduce", slot_group, 10, (rank - first, size, _SLOTS))
                counts = {"0": 5, host_group: 10, slot_group: 10}
            where = "/src/train.py:7 in load" if rank == self.suspect else "/src/train.py:90 in step"
            workers.append(WorkerReport(rank, "running", where, "", None if rank == self.suspect else wait, counts))
        ranks = list(group.worker_ranks)
        stacks = [Stack("", "\n".join(_LIBRARY), ranks), Stack("data loader", "\n".join(_LIBRARY[:6]), ranks)]
        return HostReport(workers, stacks)


def benchmark(runs: int) -> Figures:
    prepare_for(_MANY)
    cases = {f"{_FEW}": (_FEW, True), f"{_MANY}": (_MANY, True), f"{_MANY}, clocks that differ": (_MANY, False)}
    rows = []
    verdicts: dict[str, bool] = {}
    for name, (hosts, is_in_step) in cases.items():
        cpu, delays, healthy, hung = zip(*(run_once(hosts, is_in_step) for _ in range(runs)), strict=True)
        rows.append((name, spread(cpu, 1), spread(delays), spread(healthy, 0), spread(hung, 0)))
        if hosts == _MANY:
            verdicts |= at_most(f"the server's percentage of a core with {name}", median(cpu), 10)
            verdicts |= at_most(f"the delay after --hang-warning with {name}", median(delays), 5)
    titles = "Hosts of 8 workers", "Server, % of a core", "Named after, s", "A host's bytes a second", "And in a hang"
    return table(titles, rows), verdicts


def run_once(hosts: int, is_in_step: bool) -> Result:
    with server_process() as server:
        return run_on_new_loop(_measure(server, hosts, is_in_step))


async def _measure(server: ServerProcess, hosts: int, is_in_step: bool) -> Result:
    options: dict[str, Any] = {"size": (hosts, hosts), "slots": _SLOTS, "endpoint": server.endpoint, "ttl": _TTL}
    plans = (JoinOptions(job="job", command=(), agree_on="-", host=f"node{n}", **options) for n in range(hosts))
    sessions = [AgentSession(each, lambda text: None) for each in plans]
    groups = await asyncio.gather(*(each.join() for each in sessions))
    job = _Job(sessions, is_in_step)
    await asyncio.sleep(2 * _SUMMARY_SECONDS)
    cpu, at_start = server.cpu_seconds(), job.bytes_a_host
    await asyncio.sleep(_HEALTHY_SECONDS)
    cpu, before_hang = server.cpu_seconds() - cpu, job.bytes_a_host
    job.hang()
    began = time.monotonic()
    await asyncio.sleep(_WARNING_SECONDS)
    await asyncio.to_thread(wait_for_hang, server.endpoint, "job", job.suspect)
    delay = time.monotonic() - began - _WARNING_SECONDS
    job.stop()
    traffic = (before_hang - at_start) / _HEALTHY_SECONDS, job.bytes_a_host - before_hang
    await asyncio.gather(*(group.close() for group in groups))
    return Result(100 * cpu / _HEALTHY_SECONDS, delay, *traffic)
