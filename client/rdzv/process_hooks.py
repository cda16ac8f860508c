"""The client's ties to its process: what happens to open links at a fork or the exit, and the agent's probe."""

from __future__ import annotations

import atexit
import os
import sys
import time
from contextlib import suppress
from typing import Protocol

CLOSE_WAIT_SECONDS = 0.5  # the longest that closing a session may hold up a caller, or the exit of the process
_MAIN_MODULES = "__main__", "runpy"


class OpenLink(Protocol):
    def detach(self) -> list[int]:
        """In a forked child: refuse all use from now on, and return the descriptors shared with the parent."""

    def close_at_exit(self, uncaught: BaseException | None) -> None:
        """Start to close the session, without waiting."""

    def wait_closed(self, seconds: float) -> None: ...


open_links: set[OpenLink] = set()


def tell_probe(step: int) -> None:
    if (steps := getattr(sys.modules.get("_rdzv_steps"), "current", None)) is not None:
        steps.give(step)


def uncaught_exception() -> BaseException | None:
    """pytest and interactive consoles leave exceptions here too, but those never reached the outermost frame."""
    if (traceback := getattr(sys, "last_traceback", None)) is None:
        return None
    is_outermost = traceback.tb_frame.f_back is None
    return sys.last_value if is_outermost and traceback.tb_frame.f_globals.get("__name__") in _MAIN_MODULES else None


def _after_fork_in_child() -> None:
    if not open_links:
        return
    # Each descriptor is replaced, not closed. Its socket object will close that number later, when it may be reused.
    null = os.open(os.devnull, os.O_RDWR)
    for link in open_links:
        for descriptor in link.detach():
            with suppress(OSError):
                os.dup2(null, descriptor, inheritable=False)
    os.close(null)
    open_links.clear()


def _at_exit() -> None:
    links = list(open_links)
    for link in links:
        link.close_at_exit(uncaught_exception())
    give_up_at = time.monotonic() + CLOSE_WAIT_SECONDS
    for link in links:
        link.wait_closed(max(give_up_at - time.monotonic(), 0))


os.register_at_fork(after_in_child=_after_fork_in_child)
atexit.register(_at_exit)
