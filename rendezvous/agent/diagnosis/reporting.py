"""Reports a worker's failure to the server, after the delay in which a better cause may appear.

With `--store rank0`, PyTorch's store ends with worker 0, and workers that still need it fail. So that any host can
explain that, worker 0's agent sets a key in the agents' own store when that worker succeeds.
"""

from __future__ import annotations

import asyncio
import math
from contextlib import suppress

import rdzv
import rdzv.aio
from rendezvous.agent.diagnosis.failures import Failure

_KEY = "rdzv/worker-0-has-succeeded"
_POLL_SECONDS = 0.5
_EXPLANATION = (
    "rank 0, which hosts PyTorch's store, has already exited with 0 "
    "(--store agent keeps the store until all workers are done)"
)


async def report_failure(group: rdzv.aio.Group, failure: Failure) -> None:
    reason = failure.reason
    if not failure.lost_store:
        await asyncio.sleep(failure.delay_seconds)
    elif await _wait_for_store_host_exit(group, failure.delay_seconds):
        reason = f"{_EXPLANATION}, and {reason}"
    with suppress(rdzv.Error):  # The agent learns of a lost session through `on_failure`.
        await group.abort(reason, failure.final, kind=failure.kind, detail=failure.detail, timeout=math.inf)


async def report_final_exit(group: rdzv.aio.Group, failure: Failure, code: int) -> None:
    reason = f"{failure.reason}; {code} is one of --final-exit-codes"
    with suppress(rdzv.Error):
        await group._link.call(group._operations.give_up(reason, failure.detail, code), math.inf)


async def announce_store_host_exit(group: rdzv.aio.Group) -> None:
    with suppress(rdzv.Error):
        await group.store.set(_KEY, b"", timeout=math.inf)


async def _wait_for_store_host_exit(group: rdzv.aio.Group, seconds: float) -> bool:
    """The store closes a moment before worker 0 exits, so the key may come after the failure."""
    for _ in range(math.ceil(seconds / _POLL_SECONDS)):
        with suppress(rdzv.Error):
            if await group.store.check(_KEY, timeout=math.inf):
                return True
        await asyncio.sleep(_POLL_SECONDS)
    return False
