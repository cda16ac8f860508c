"""The exit barrier of a torchrun agent."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, wait

import rdzv
from rdzv.agents.outage import POLL_SECONDS, OutageTimer
from rdzv.handoff.library_thread import run_into_future
from rdzv.threads import run_in_thread


def pass_exit_barrier(group: rdzv.Group, finish_timeout: float, say: Callable[[str], object]) -> None:
    """Raises `Unavailable` once no server has answered for `finish_timeout`. The caller must then leave the group."""
    closing: Future[None] = Future()
    notice = f"the workers here have succeeded, but no server answers: waiting up to {finish_timeout:g} s for one"
    outage = OutageTimer(group, finish_timeout, lambda: say(notice))
    run_in_thread("rdzv-exit-barrier", lambda: run_into_future(closing, group.close))
    while not wait([closing], POLL_SECONDS).done:
        if outage.has_expired():
            error = outage.error()
            raise rdzv.Unavailable(f"in the exit barrier, {error} (--rdzv-conf finish_timeout)", error.outage)
    closing.result()
