"""torchrun's own agent with no workers behind it, many of them as threads of one process.

`python -m loadtest.torchrun_agents BACKEND ENDPOINT AGENTS TIMEOUT` prints the seconds until all have their workers'
ranks, or the timeout if that runs out first.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

from torch.distributed.elastic.agent.server.api import (
    RunResult,
    SimpleElasticAgent,
    WorkerGroup,
    WorkerSpec,
    WorkerState,
)
from torch.distributed.elastic.rendezvous.api import RendezvousHandler, RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

from rendezvous.server.system import raise_descriptor_limit

_WORKERS_PER_AGENT = 8


class IdleAgent(SimpleElasticAgent):
    def __init__(self, handler: RendezvousHandler, workers: int) -> None:
        super().__init__(WorkerSpec("default", workers, handler, entrypoint="true", local_addr="127.0.0.1"))

    def start_up(self) -> list[int]:
        """The rendezvous and the assignment of ranks, as before every start of the workers."""
        self._rendezvous(self._worker_group)
        return [worker.global_rank for worker in self._worker_group.workers]

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        return {worker.local_rank: worker.local_rank for worker in worker_group.workers}

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        return RunResult(WorkerState.SUCCEEDED, {worker.global_rank: None for worker in worker_group.workers})

    def _stop_workers(self, worker_group: WorkerGroup) -> None:
        pass

    def _shutdown(self, *arguments: Any, **options: Any) -> None:
        pass


def time_start_up(backend: str, endpoint: str, agents: int, timeout: float) -> float:
    all_ready = threading.Barrier(agents + 1)

    def start_up() -> list[int]:
        all_ready.wait()
        parameters = RendezvousParameters(backend, endpoint, "job", agents, agents, "127.0.0.1", is_host="0")
        return IdleAgent(get_rendezvous_handler(parameters), _WORKERS_PER_AGENT).start_up()

    import rendezvous.agent.torchrun.handler  # noqa: F401 (loaded beforehand, as c10d's code is)

    pool = ThreadPoolExecutor(agents)
    futures = [pool.submit(start_up) for _ in range(agents)]
    began = time.perf_counter()
    all_ready.wait()
    done, waiting = wait(futures, timeout, FIRST_EXCEPTION)
    seconds = time.perf_counter() - began
    ranks = sorted(rank for future in done for rank in future.result())
    if waiting:
        return timeout
    if ranks != list(range(agents * _WORKERS_PER_AGENT)):
        raise SystemExit("the ranks are wrong")
    return seconds


if __name__ == "__main__":
    raise_descriptor_limit()
    print(time_start_up(sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4])), flush=True)
    os._exit(0)  # skip the shutdown, which is not measured
