"""A server that has the process to itself: its log, its signals, and when garbage is collected."""

from __future__ import annotations

import asyncio
import gc
import json
import logging
import signal
from collections.abc import Callable
from contextlib import closing
from datetime import datetime, timezone

from rendezvous.server.driver import log
from rendezvous.server.server import Server
from rendezvous.server.system import new_event_loop
from rendezvous.text.terminal import one_line

_NEW_OBJECTS_BETWEEN_COLLECTIONS = 200_000
LOG_FORMATS = ("plain", "json")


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


class _Plain(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record)} {record.levelname} {one_line(record.getMessage())}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "event": getattr(record, "event", None),
            "job": getattr(record, "job", None),
            "traceback": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})


def log_to_stderr(log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Plain())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
