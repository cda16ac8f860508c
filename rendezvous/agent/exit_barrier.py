"""An agent's wait for the other hosts, once its own workers have succeeded."""

from __future__ import annotations

import asyncio
import math
from contextlib import suppress

import rdzv
import rdzv.aio
from rdzv.agents.outage import POLL_SECONDS, OutageTimer
from rendezvous.agent.process.console import Console

_SUCCEEDED = "this host's workers have succeeded"


async def pass_exit_barrier(group: rdzv.aio.Group, finish_timeout: float, console: Console) -> None:
    """Waits for as long as the peers live, but only `finish_timeout` without the server."""
    limit = f"up to {finish_timeout:g} s" if finish_timeout < math.inf else "with no limit"
    notice = f"{_SUCCEEDED}, but the server is away: waiting for it {limit} (--finish-timeout)"
    outage = OutageTimer(group, finish_timeout, lambda: console.say(notice))
    closing = asyncio.create_task(group.close())
    try:
        while not (await asyncio.wait([closing], timeout=POLL_SECONDS))[0]:
            if outage.has_expired():
                unavailable = outage.error()
                closing.cancel()
                await asyncio.wait([closing])
                with suppress(rdzv.Unavailable):  # Unlike `leave`, this keeps an arrival that has reached the server.
                    return await group.close(wait=False)
                raise unavailable
        closing.result()
    except (rdzv.Unavailable, rdzv.StateLost) as error:
        if group._state.stop.announcement is not None:
            raise type(error)(f"the workers have stopped as planned, and the job cannot go on: {error}") from None
        if group.size > 1:
            raise type(error)(f"{_SUCCEEDED}, but the job's outcome is not known: {error}") from None
        console.say(f"all of the job's workers have succeeded, but the server could not be told: {error}")
    finally:
        closing.cancel()
