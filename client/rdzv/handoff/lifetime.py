"""Ties a library's calls, and its life, to those of a generation. Most libraries wait for a dead peer for ever."""

from __future__ import annotations

import math
import os
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NoReturn, TypeVar

import rdzv
from rdzv.session.arguments import Duration, seconds
from rdzv.threads import run_in_thread

T = TypeVar("T")

FAILURE_GRACE = 10.0
GPU_FAILURE_GRACE = 30.0  # longer, since the abort of a large communicator takes seconds
_SECONDS_MAX = 10**6
WAIT_SLICE_SECONDS = 0.25  # so that Ctrl-C is seen, whichever thread takes the signal


def time_limit(group: rdzv.Group, timeout: Duration | None) -> float:
    return group.timeout if timeout is None else seconds("timeout", timeout)


def whole_seconds(limit: float) -> int:
    """For a library that takes neither a fraction nor infinity."""
    return max(math.ceil(min(limit, _SECONDS_MAX)), 1)


class LibraryThread:
    """Runs a library's blocking calls in order, so that their caller can stop waiting when the group fails.

    Such a call cannot be interrupted. It stays behind on this thread, and every later one raises the same error.
    """

    def __init__(self, group: rdzv.Group, library: str) -> None:
        self._library = library
        self._work: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._changed = threading.Condition()
        self._failure: rdzv.Error | None = None
        run_in_thread(f"rdzv-{library}", self._run)
        on_group_failed(group, self._fail)

    def call(self, what: str, function: Callable[[], T], timeout: float) -> T:
        outcome: Future[T] = Future()
        give_up_at = time.monotonic() + timeout
        with self._changed:
            if self._failure is None:
                self._work.put((function, outcome))
            try:
                while self._failure is None and not outcome.done():
                    if (left := give_up_at - time.monotonic()) <= 0:
                        self._failure = rdzv.Timeout(f"timed out after {timeout:g} s in {self._library}'s {what}")
                    self._changed.wait(min(left, WAIT_SLICE_SECONDS))
            except BaseException:
                self._failure = rdzv.Error(f"{self._library}'s {what} was interrupted, and is still under way")
                raise
        if outcome.done():
            return outcome.result()
        assert self._failure is not None
        raise self._failure.copy()

    def close(self) -> None:
        self._work.put(None)

    def _fail(self, error: rdzv.Error) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _run(self) -> None:
        while work := self._work.get():
            function, outcome = work
            settle(outcome, function)
            with self._changed:
                self._changed.notify_all()


def settle(outcome: Future[T], function: Callable[[], T]) -> None:
    try:
        outcome.set_result(function())
    except Exception as error:
        outcome.set_exception(error)


def say(message: str) -> None:
    with suppress(OSError, ValueError):  # whoever read it may be gone
        sys.stderr.write(f"rdzv: {message}\n")
        sys.stderr.flush()


def end_process(reason: str, cause: object) -> NoReturn:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    say(f"ending this process, as {reason}: {cause}")
    os._exit(1)


def on_group_failed(group: rdzv.Group, callback: Callable[[rdzv.GroupFailed], object]) -> None:
    """As `on_failure`, but losing the server is no reason to stop training."""
    group.on_failure(lambda error: callback(error) if isinstance(error, rdzv.GroupFailed) else None)


def exit_on_failure(group: rdzv.Group, library: str, grace: float) -> None:
    """For a library that neither lets go of its caller nor can be started twice."""

    def end_later(error: rdzv.GroupFailed) -> None:
        time.sleep(grace)
        end_process(f"{library} cannot go on", error)

    if grace < math.inf:
        on_group_failed(group, end_later)


def tear_down_at_close(group: rdzv.Group, name: str, tear_down: Callable[[], object]) -> None:
    """Run `tear_down` on all members together, before the exit barrier. Our own barrier says who is missing."""

    def together(timeout: Duration) -> None:
        group.barrier(name, timeout=timeout)
        tear_down()

    group._before_close.append(together)
