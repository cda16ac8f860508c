"""Choosing the workers of an attempt."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import rdzv
from rdzv.dask.health import Health, LingeringMembers, health_by_worker, restart_if_replaceable
from rdzv.dask.local import HeldPartitions
from rdzv.dask.partitions import CHECK_SECONDS

_PAUSE_SECONDS = 5  # a worker that has just computed its partitions may pause while it spills them
_COMPUTING_SLICE_SECONDS = 1
_STUCK_SECONDS = 20  # for a member that has been interrupted, and is still in native code

log = logging.getLogger("rdzv.dask")


@dataclass
class WorkerChooser:
    """All waiting for the cluster happens here, where it costs no attempt."""

    client: Any
    least: int
    most: int
    held: Sequence[HeldPartitions]
    lingering: LingeringMembers
    timeout: float
    ttl: float
    stop_grace: float
    _restart_tried: set[str] = field(default_factory=set)

    def choose(self) -> list[str]:
        """The workers by rank. It prefers those that hold the most partitions, then those with the fewest tasks."""
        ready = self._wait_until_ready()
        holdings = sum((partitions.count_by_worker() for partitions in self.held), Counter[str]())
        tasks = self.client.processing()
        ready.sort(key=lambda worker: (-holdings[worker], len(tasks.get(worker, ()))))
        return sorted(ready[: self.most])  # so that the ranks of a host are contiguous

    def _wait_until_ready(self) -> list[str]:
        waiting_since = time.monotonic()
        while True:
            computed = all(partitions.wait(_COMPUTING_SLICE_SECONDS) for partitions in self.held)
            health = health_by_worker(self.client, self.ttl)
            lingering = self.lingering.ages(health)
            ready = [worker for worker in health if health[worker] is Health.RUNNING and worker not in lingering]
            silent = {worker for worker in health if health[worker] is Health.SILENT}
            waited = time.monotonic() - waiting_since

            if problem := self._too_few(ready, health) or self._unreachable_data(silent):
                if waited >= self.timeout:
                    raise rdzv.Timeout(f"timed out after {self.timeout:g} s waiting for Dask workers: {problem}")
            elif not computed:
                waiting_since = time.monotonic()  # computing may take any time
            elif not self._may_grow(len(ready), health, lingering, waited):
                return ready
            stuck = {worker: "stuck" for worker, age in lingering.items() if age > self.stop_grace + _STUCK_SECONDS}
            if self._restart(stuck | dict.fromkeys(silent & lingering.keys(), "frozen")):
                waiting_since = time.monotonic()
            time.sleep(CHECK_SECONDS)

    def _too_few(self, ready: Sequence[str], health: Mapping[str, Health]) -> str | None:
        if len(ready) >= self.least:
            return None
        unfit = [
            f"{worker} ({'a member would not stop' if state is Health.RUNNING else state.value})"
            for worker, state in sorted(health.items())
            if worker not in ready
        ]
        aside = f", not counting {', '.join(unfit)}" if unfit else ""
        return f"the gang needs {self.least}, and the cluster has {len(ready)}{aside}"

    def _unreachable_data(self, silent: set[str]) -> str | None:
        holders = {worker for partitions in self.held for worker in partitions.sole_holders(silent)}
        return f"partitions are held only by silent ones: {', '.join(sorted(holders))}" if holders else None

    def _may_grow(
        self, ready: int, health: Mapping[str, Health], lingering: Mapping[str, float], waited: float
    ) -> bool:
        """Whether a worker that the gang has room for is likely to be back soon."""
        if ready >= self.most:
            return False
        if Health.PAUSED in health.values() and waited < min(_PAUSE_SECONDS, self.timeout):
            return True
        return any(health[worker] is Health.RUNNING and age < self.timeout for worker, age in lingering.items())

    def _restart(self, problems: Mapping[str, str]) -> bool:
        """Try once to restart each of these workers, and return whether any was. Dask recomputes their partitions."""
        restarted = False
        for worker in problems.keys() - self._restart_tried:
            self._restart_tried.add(worker)
            if restart_if_replaceable(self.client, worker):
                log.warning("%s was %s and held up a gang, so it has been restarted", worker, problems[worker])
                restarted = True
            else:
                log.warning(
                    "%s is %s and is not safe to restart, so a gang waits for it or for Dask", worker, problems[worker]
                )
        return restarted
