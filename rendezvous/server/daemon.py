"""A server that has the process to itself: it takes the signals, and decides when garbage is collected."""

from __future__ import annotations

import asyncio
import gc
import signal
from collections.abc import Callable
from contextlib import closing

from rendezvous.server.driver import log
from rendezvous.server.server import Server
from rendezvous.server.system import new_event_loop

_NEW_OBJECTS_BETWEEN_COLLECTIONS = 200_000


def collect_garbage_rarely() -> None:
    """A start makes some 20 objects for each member and frees none, so Python's own rule would look at them often."""
    gc.freeze()
    gc.set_threshold(_NEW_OBJECTS_BETWEEN_COLLECTIONS)


def run_daemon(server: Server, on_ready: Callable[[Server], None]) -> None:
    """Serves until TERM or INT. Raises what kept the server from starting, or what made it fail."""
    collect_garbage_rarely()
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
        await stop.wait()
        log.info("stopping", extra={"event": "stopping"})
    if server.role.failure.done():
        raise server.role.failure.result()
