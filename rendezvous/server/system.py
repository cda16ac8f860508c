"""What the operating system allows, and the event loop that gets the most from it."""

from __future__ import annotations

import asyncio
import resource
from contextlib import suppress
from pathlib import Path

_DESCRIPTOR_FALLBACKS = (2**20, 2**16, 10240)  # where the hard limit reads as unlimited and is not (macOS)
_BACKLOG_FALLBACK = 65535  # the kernel lowers it to what it allows


def new_event_loop() -> asyncio.AbstractEventLoop:
    try:
        import uvloop
    except ImportError:
        return asyncio.new_event_loop()
    return uvloop.new_event_loop()


def raise_descriptor_limit() -> int:
    """Raise the soft limit as far as it goes, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return _DESCRIPTOR_FALLBACKS[0]
    for wanted in _DESCRIPTOR_FALLBACKS if hard == resource.RLIM_INFINITY else (hard,):
        if wanted > soft:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
                return wanted
    return soft


def largest_backlog() -> int:
    try:
        return int(Path("/proc/sys/net/core/somaxconn").read_text())
    except (OSError, ValueError):
        return _BACKLOG_FALLBACK
