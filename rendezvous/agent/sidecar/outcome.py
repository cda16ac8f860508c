"""The join of `--once`: a pod that comes after its job has closed takes the outcome, and does not start it again."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable

import rdzv
import rdzv.aio
from rdzv.aio.link import Link
from rdzv.session.options import SessionOptions
from rdzv.session.status_operations import get_status

_RECHECK_SECONDS = 2.0


async def join_unless_closed(join: Callable[[], Awaitable[rdzv.aio.Group]], options: SessionOptions) -> rdzv.aio.Group:
    """Raises `JobClosed` with the outcome that the server remembers, as a spare would have got it."""
    await _raise_outcome(options)
    joining = asyncio.ensure_future(join())
    # The job may have closed between the check and the join.
    rechecking = asyncio.ensure_future(_raise_outcome(options, _RECHECK_SECONDS))
    try:
        await asyncio.wait([joining, rechecking], return_when=asyncio.FIRST_COMPLETED)
        if not joining.done() and isinstance(closed := rechecking.exception(), rdzv.JobClosed):
            raise closed
        return await joining
    finally:
        joining.cancel()
        rechecking.cancel()
        await asyncio.gather(joining, rechecking, return_exceptions=True)


async def _raise_outcome(options: SessionOptions, delay: float = 0) -> None:
    await asyncio.sleep(delay)
    link = Link(options)
    try:
        outcome = (await link.call(get_status("summary"), None))["outcome"]
    finally:
        await link.close()
    if outcome is not None:
        ending = f"failed: {outcome['reason']}" if outcome["failed"] else "finished"
        raise rdzv.JobClosed(f"job {options.job!r} has already {ending}", outcome["failed"], outcome["reason"])
