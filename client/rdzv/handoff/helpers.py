"""Threads and processes that help with a library's blocking calls, most of which ignore Ctrl-C or hold the GIL."""

from __future__ import annotations

import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, wait
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any, TypeVar

import rdzv
from rdzv.handoff.lifetime import on_group_failed
from rdzv.threads import WAIT_SLICE_SECONDS, run_in_thread

T = TypeVar("T")
# The helper gets this process's `sys.path`. `-m` would put the current folder first, where a file could hide a module.
_RUN_MODULE = "import sys; sys.path[:] = sys.argv[2:]; import runpy; runpy.run_module(sys.argv[1], run_name='__main__')"

_running: list[subprocess.Popen[bytes]] = []  # kept so that they are reaped; one may outlive the interpreter


class LibraryThread:
    """Runs calls in order. Their caller stops waiting when the group fails, at its timeout, or on Ctrl-C.

    The call itself cannot be interrupted. It keeps this thread, so every later call raises the same error.
    """

    def __init__(self, group: rdzv.Group, library: str) -> None:
        self._library = library
        self._work: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._failure: Future[rdzv.Error] = Future()
        run_in_thread(f"rdzv-{library}", self._run)
        on_group_failed(group, self._fail)

    def call(self, what: str, function: Callable[[], T], timeout: float) -> T:
        outcome: Future[T] = Future()
        try:
            if not self._failure.done():
                self._work.put((outcome, function))
            if not wait_for_any([outcome, self._failure], timeout):
                self._fail(rdzv.Timeout(f"timed out after {timeout:g} s in {self._library}'s {what}"))
        except BaseException:
            self._fail(rdzv.Error(f"{self._library}'s {what} was interrupted, and is still under way"))
            raise
        if outcome.done():
            return outcome.result()
        raise self._failure.result().copy()

    def close(self) -> None:
        self._work.put(None)

    def _fail(self, error: rdzv.Error) -> None:
        with suppress(InvalidStateError):  # the first failure is kept
            self._failure.set_result(error)

    def _run(self) -> None:
        while work := self._work.get():
            run_into_future(*work)


def run_into_future(outcome: Future[T], function: Callable[[], T]) -> None:
    try:
        outcome.set_result(function())
    except Exception as error:
        outcome.set_exception(error)


def wait_for_any(futures: list[Future[Any]], timeout: float) -> bool:
    """Whether one of them is done within `timeout`. Ctrl-C ends the wait, whichever thread takes the signal."""
    give_up_at = time.monotonic() + timeout
    while (left := give_up_at - time.monotonic()) > 0:
        if wait(futures, min(left, WAIT_SLICE_SECONDS), FIRST_COMPLETED).done:
            return True
    return any(future.done() for future in futures)


def start_helper(module: str, group: rdzv.Group, *arguments: object) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Returns the process and one end of a socket pair.

    Its stdin has a pickle of the session's options, the generation, `arguments` and the descriptor of the other end.
    """
    _running[:] = [helper for helper in _running if helper.poll() is None]
    own_end, helpers_end = socket.socketpair()
    options = group._config.options._replace(on_wait=None)
    search_path = [*map(str, sys.path), str(Path(rdzv.__file__).parents[1])]
    with helpers_end:
        helper = subprocess.Popen(
            [sys.executable, "-c", _RUN_MODULE, module, *search_path],
            stdin=subprocess.PIPE,  # the options hold the token
            stdout=subprocess.DEVNULL,
            pass_fds=[helpers_end.fileno()],
            start_new_session=True,
        )
        _running.append(helper)
        assert helper.stdin is not None
        with helper.stdin:
            pickle.dump((options, group.generation, *arguments, helpers_end.fileno()), helper.stdin)
    return helper, own_end
