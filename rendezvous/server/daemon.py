"""A server that has the process to itself: it takes the signals, and decides when garbage is collected."""

from __future__ import annotations

import asyncio
import gc
import signal
import time
from collections.abc import Callable
from contextlib import closing
from typing import NoReturn

from rendezvous.server.driver import log
from rendezvous.server.server import Server
from rendezvous.server.system import new_event_loop

# A start allocates some 20 objects for each member, and frees none. A collection would look at them all.
_OBJECTS_WHEN_BUSY, _OBJECTS_WHEN_QUIET = 1_000_000, 10_000
_CHECK_SECONDS = 1.0
_QUIET_SHARE_OF_A_CORE = 0.2


def run_daemon(server: Server, on_ready: Callable[[Server], None]) -> None:
    """Serves until TERM or INT. Raises what kept the server from starting, or what made it fail."""
    defer_garbage_collection()
    with closing(new_event_loop()) as loop:
        loop.set_exception_handler(server.handle_loop_error)
        loop.run_until_complete(_serve_until_signal(server, on_ready))


async def _serve_until_signal(server: Server, on_ready: Callable[[Server], None]) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    async with server:
        on_ready(server)
        server.role.failure.add_done_callback(lambda _: stop.set())
        collecting = asyncio.create_task(_collect_when_quiet())
        await stop.wait()
        collecting.cancel()
        log.info("stopping", extra={"event": "stopping"})
    if server.role.failure.done():
        raise server.role.failure.result()


def defer_garbage_collection() -> None:
    gc.freeze()
    gc.set_threshold(_OBJECTS_WHEN_BUSY, 1, 1)


async def _collect_when_quiet() -> NoReturn:
    while True:
        cpu_before = time.process_time()
        await asyncio.sleep(_CHECK_SECONDS)
        is_quiet = time.process_time() - cpu_before < _QUIET_SHARE_OF_A_CORE * _CHECK_SECONDS
        if is_quiet and gc.get_count()[0] > _OBJECTS_WHEN_QUIET:
            gc.collect()
