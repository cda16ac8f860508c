"""Defers Python's garbage collection while many hosts connect. It affects the whole process, so `serve` does not."""

from __future__ import annotations

import asyncio
import gc
import time
from typing import NoReturn

# A start allocates some 20 objects for each member, and frees none. A collection would look at them all.
_OBJECTS_WHEN_BUSY, _OBJECTS_WHEN_QUIET = 1_000_000, 10_000
_CHECK_SECONDS = 1.0
_QUIET_SHARE_OF_A_CORE = 0.2


def defer_garbage_collection() -> None:
    gc.freeze()
    gc.set_threshold(_OBJECTS_WHEN_BUSY, 1, 1)


async def collect_when_quiet() -> NoReturn:
    while True:
        cpu_before = time.process_time()
        await asyncio.sleep(_CHECK_SECONDS)
        is_quiet = time.process_time() - cpu_before < _QUIET_SHARE_OF_A_CORE * _CHECK_SECONDS
        if is_quiet and gc.get_count()[0] > _OBJECTS_WHEN_QUIET:
            gc.collect()
