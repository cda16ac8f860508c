"""An agent's wait for the other hosts, once its own workers have succeeded."""

from __future__ import annotations

import asyncio
import math
import time
from contextlib import suppress

import rdzv
import rdzv.aio
from rendezvous.agent.process.console import Console

_POLL_SECONDS = 0.25
_SILENCE_SECONDS = 2.0  # A heartbeat that has waited for less says nothing about the server.
_SUCCEEDED = "this host's workers have succeeded"


async def wait_for_peers(group: rdzv.aio.Group, finish_timeout: float, console: Console) -> None:
    """It lasts as long as the peers live, but only `finish_timeout` without the server."""
    try:
        await _close(group, finish_timeout, console)
    except (rdzv.Unavailable, rdzv.StateLost) as error:
        if group.size > 1:
            raise type(error)(f"{_SUCCEEDED}, but the job's outcome is not known: {error}") from None
        console.say(f"all of the job's workers have succeeded, but the server could not be told: {error}")


async def _close(group: rdzv.aio.Group, finish_timeout: float, console: Console) -> None:
    closing = asyncio.create_task(group.close(timeout=math.inf))
    began_at, has_said = time.monotonic(), False
    try:
        while not (await asyncio.wait([closing], timeout=_POLL_SECONDS))[0]:
            away_seconds = time.monotonic() - max(group._session._liveness.unreachable_since, began_at)
            is_away = away_seconds >= _SILENCE_SECONDS
            if is_away and away_seconds >= finish_timeout:
                error = group._session.reconnect.unavailable(finish_timeout, time.monotonic())
                closing.cancel()
                await asyncio.wait([closing])
                with suppress(rdzv.Unavailable):  # Unlike leaving, this lets an arrival stand that the server has had.
                    return await group.close(wait=False)
                raise error
            if is_away and not has_said:
                limit = f"up to {finish_timeout:g} s" if finish_timeout < math.inf else "with no limit"
                console.say(f"{_SUCCEEDED}, but the server is away: waiting for it {limit} (--finish-timeout)")
            has_said = is_away
        closing.result()
    finally:
        closing.cancel()
