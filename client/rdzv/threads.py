"""Daemon threads for the client's jobs, such as a connection attempt, a look-up or a callback.

Python 3.12.0 to 3.12.2 start no thread once the main thread has ended, though the others may train on for days.
There some are started beforehand, and take over those jobs.
"""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

# Some jobs are long, and PyTorch takes one for each process group that it aborts.
_RESERVE_SIZE = 32 if (3, 12, 0) <= sys.version_info < (3, 12, 3) else 0

_reserve: dict[int, SimpleQueue[Callable[[], object]]] = {}  # by process, since a fork keeps no thread


def run_in_thread(name: str, job: Callable[[], object]) -> None:
    try:
        threading.Thread(target=job, name=name, daemon=True).start()
    except RuntimeError:
        if os.getpid() not in _reserve:
            raise
        _reserve[os.getpid()].put(job)


def start_reserve() -> None:
    if _RESERVE_SIZE and os.getpid() not in _reserve:
        jobs: SimpleQueue[Callable[[], object]] = SimpleQueue()
        with suppress(RuntimeError):  # too late, but the caller may need no thread at all
            for _ in range(_RESERVE_SIZE):
                threading.Thread(target=_work, args=(jobs,), name="rdzv-reserve", daemon=True).start()
                _reserve[os.getpid()] = jobs


def _work(jobs: SimpleQueue[Callable[[], object]]) -> None:
    while True:
        try:
            jobs.get()()
        except SystemExit:  # it would end a thread of its own in silence
            pass
        except BaseException as error:
            threading.excepthook(
                threading.ExceptHookArgs((type(error), error, error.__traceback__, threading.current_thread()))
            )
