"""The benchmark of the network check: from a generation's seal until all of its agents may start their workers."""

from __future__ import annotations

import asyncio
import time
from contextlib import AsyncExitStack
from statistics import median

import rendezvous
from loadtest.figures import Figures, at_most, spread, table
from rendezvous.agent.peers.neighbourhood import Neighbourhood
from rendezvous.agent.plan.agent import JoinOptions
from rendezvous.agent.session import AgentSession

_SIZES = (2, 9)  # With nine, one has as many neighbours as any agent of a larger job.
_SECONDS_MAX = 0.2


def benchmark(runs: int) -> Figures:
    rows = []
    verdicts: dict[str, bool] = {}
    with rendezvous.serve() as server:
        for size in _SIZES:
            times = [asyncio.run(_check(server.endpoint, f"job-{size}-{run}", size)) for run in range(runs)]
            rows.append((str(size), spread(times, 3)))
            verdicts |= at_most(f"the seconds of the check among {size} agents", median(times), _SECONDS_MAX)
    return table(("Agents", "Check, s"), rows), verdicts


async def _check(endpoint: str, job: str, size: int) -> float:
    """All agents share this one thread, so the time is the sum of their work."""
    options = JoinOptions(job=job, endpoint=endpoint, size=(size, size), command=(), agree_on="-")
    sessions = [AgentSession(options, print) for _ in range(size)]
    agents = [Neighbourhood(each, {}, lambda: False, print) for each in sessions]
    async with AsyncExitStack() as stack:
        for session, agent in zip(sessions, agents, strict=True):
            stack.push_async_callback(session.leave)
            stack.push_async_callback(agent.close)
            await agent.open(0)
        await asyncio.gather(*(each.join() for each in sessions))
        began = time.perf_counter()
        await asyncio.gather(*(each.begin(None, print) for each in agents))
        return time.perf_counter() - began
