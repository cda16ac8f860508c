"""With `--store rank0`, PyTorch's store ends with worker 0. This explains that to the workers that still need it.

Worker 0's agent leaves a key in the agents' own store, so that the other hosts can know.
"""

from __future__ import annotations

import asyncio
import math
from contextlib import suppress
from dataclasses import replace

import rdzv
import rdzv.aio
from rendezvous.agent.diagnosis.failures import Failure

_KEY = "rdzv/worker-0-has-succeeded"
_POLL_SECONDS = 0.5
_EXPLANATION = (
    "worker 0, which hosts PyTorch's store, has already exited with 0 "
    "(--store relay keeps the store until all workers are done)"
)


async def announce_exit(group: rdzv.aio.Group) -> None:
    with suppress(rdzv.Error):
        await group.store.set(_KEY, b"", timeout=math.inf)


async def explain(failure: Failure, group: rdzv.aio.Group) -> Failure:
    """The store closes a moment before worker 0 exits, so this waits for as long as the report is held back."""
    for _ in range(math.ceil(failure.hold_seconds / _POLL_SECONDS)):
        with suppress(rdzv.Error):
            if await group.store.check(_KEY, timeout=math.inf):
                return replace(failure, reason=f"{_EXPLANATION}, and {failure.reason}", hold_seconds=0)
        await asyncio.sleep(_POLL_SECONDS)
    return replace(failure, hold_seconds=0)
