"""The benchmark of how much status requests slow a large job's barriers."""

from __future__ import annotations

import asyncio
import sys
import time
from statistics import median

import rdzv.aio
from loadtest.figures import Figures, spread, table
from loadtest.processes import processes, read_line
from loadtest.run import prepare_for, run_on_new_loop
from loadtest.server_process import server_process

_HOSTS, _BARRIERS, _RATIO_TARGET = 4000, 5, 1.15

# As much as ten people with `rdzv status --watch` or the page, which are served by the same code.
_STATUS_WATCHERS = """
import sys, time
from rdzv.blocking.link import Link
from rdzv.session.options import session_options
from rendezvous.operations import get_overview
link = Link(session_options("job", sys.argv[1], None, False, 60))
while True:
    print(len(link.call(get_overview(), None)["ranks"]), flush=True)
    time.sleep(0.1)
"""


def benchmark(runs: int) -> Figures:
    prepare_for(_HOSTS)
    with server_process() as server:
        unseen, seen = run_on_new_loop(_measure(server.endpoint, runs))
    ratio = median(seen) / median(unseen)
    rows = [("Nobody looks", spread(unseen)), ("Ten looks a second", spread(seen))]
    return table((f"{_BARRIERS} barriers of {_HOSTS} hosts", "Seconds"), rows), {
        f"looking makes them take at most {_RATIO_TARGET:g} of the time ({ratio:.2f})": ratio <= _RATIO_TARGET
    }


async def _measure(endpoint: str, runs: int) -> tuple[list[float], list[float]]:
    groups = await asyncio.gather(*(rdzv.aio.join("job", size=_HOSTS, endpoint=endpoint) for _ in range(_HOSTS)))

    async def barriers() -> float:
        began = time.perf_counter()
        for _ in range(_BARRIERS):
            await asyncio.gather(*(group.barrier() for group in groups))
        return time.perf_counter() - began

    unseen, seen = [], []
    for _ in range(runs):
        unseen.append(await barriers())
        with processes([sys.executable, "-c", _STATUS_WATCHERS, endpoint]) as (watchers,):
            await asyncio.to_thread(read_line, watchers)
            seen.append(await barriers())
    await asyncio.gather(*(group.close() for group in groups))
    return unseen, seen
