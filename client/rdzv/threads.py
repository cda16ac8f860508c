"""Daemon threads for the client's background tasks, such as a connection attempt, a look-up or a callback.

Python 3.12.0 to 3.12.2 cannot start a thread once the main thread has ended, though other threads may train on for
days. On those versions, a reserve of threads is started beforehand and runs the tasks.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

# The main thread waits in slices this long. A signal that another thread takes would not end its wait.
WAIT_SLICE_SECONDS = 0.25

# Large, because some tasks are long and each abort of a PyTorch process group takes a thread.
_RESERVE_SIZE = 32 if (3, 12, 0) <= sys.version_info < (3, 12, 3) else 0

_reserve: dict[int, SimpleQueue[Callable[[], object]]] = {}  # by pid, since a forked child has no threads


def start_thread(name: str, task: Callable[[], object]) -> None:
    """A Ctrl-C within `Thread.start` can come out as a `RuntimeError` of a lock there. This raises the Ctrl-C."""
    already_handled = sys.exc_info()[1]
    try:
        threading.Thread(target=task, name=name, daemon=True).start()
    except RuntimeError as error:
        if error.__context__ is not None and error.__context__ is not already_handled:
            raise error.__context__ from None
        raise


def run_in_thread(name: str, task: Callable[[], object]) -> None:
    try:
        start_thread(name, task)
    except RuntimeError:
        if os.getpid() not in _reserve:
            raise
        _reserve[os.getpid()].put(task)


def start_reserve() -> None:
    if _RESERVE_SIZE and os.getpid() not in _reserve:
        tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        with suppress(RuntimeError):  # the main thread has already ended, but the caller may never need a thread
            for _ in range(_RESERVE_SIZE):
                start_thread("rdzv-reserve", lambda: _work(tasks))
                _reserve[os.getpid()] = tasks


def _work(tasks: SimpleQueue[Callable[[], object]]) -> None:
    while True:
        try:
            tasks.get()()
        except SystemExit:  # an ordinary thread ignores this too
            pass
        except BaseException as error:
            threading.excepthook(
                threading.ExceptHookArgs((type(error), error, error.__traceback__, threading.current_thread()))
            )
