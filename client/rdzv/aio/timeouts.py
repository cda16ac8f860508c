"""A time limit for one step of a coroutine."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


async def within(seconds: float, step: Awaitable[T]) -> T:
    """Raises the built-in `TimeoutError`, which is an `OSError`.

    Before Python 3.12, `asyncio.wait_for` swallows a cancellation that comes just as its step ends. A loop of retries
    then outlasts the limit around it, for ever.
    """
    task = asyncio.ensure_future(step)
    task.add_done_callback(lambda _: task.cancelled() or task.exception())  # A caller that is cancelled never looks.
    try:
        await asyncio.wait([task], timeout=seconds if seconds < math.inf else None)
    finally:
        if task.cancel():
            await asyncio.wait([task])
    if task.cancelled():
        raise TimeoutError
    return task.result()
