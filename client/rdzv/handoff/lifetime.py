"""Ties a library's life to its generation: timeouts, the end of a stuck process, and a teardown at `close()`."""

from __future__ import annotations

import math
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any, NoReturn

import rdzv
from rdzv.session.arguments import Duration, seconds

FAILURE_GRACE = 10.0
GPU_FAILURE_GRACE = 30.0  # longer, since the abort of a large communicator takes seconds
_SECONDS_MAX = 10**6
STUCK_POLL_SECONDS = 0.25


def time_limit(group: rdzv.Group, timeout: Duration | None) -> float:
    return group.timeout if timeout is None else seconds("timeout", timeout)


def whole_seconds(limit: float) -> int:
    """For a library that takes neither a fraction nor infinity."""
    return max(math.ceil(min(limit, _SECONDS_MAX)), 1)


def say(message: str) -> None:
    with suppress(OSError, ValueError):  # stderr may be closed, or a pipe with no reader
        sys.stderr.write(f"rdzv: {message}\n")
        sys.stderr.flush()


def end_process(reason: str, cause: object) -> NoReturn:
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    say(f"ending this process, as {reason}: {cause}")
    os._exit(1)


def on_group_failed(group: rdzv.Group, callback: Callable[[rdzv.GroupFailed], object]) -> None:
    """Like `on_failure`, but not called when the server is lost, which is no reason to stop training."""
    group.on_failure(lambda error: callback(error) if isinstance(error, rdzv.GroupFailed) else None)


def raise_in(thread: int, failure: rdzv.GroupFailed) -> None:
    """Call it before an abort. The thread then raises as it leaves its wait, and never sees the undefined data."""
    import ctypes

    class GroupFailed(rdzv.GroupFailed, RuntimeError):
        """Python takes only a class. A program may catch it as PyTorch's error too."""

        __module__, __qualname__ = "rdzv", "GroupFailed"

        def __init__(self, *_: object) -> None:
            self.args = failure.args
            vars(self).update(vars(failure.copy()))

        def __reduce__(self) -> str | tuple[Any, ...]:
            return failure.__reduce__()

    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(GroupFailed))


class Owner:
    """The thread that has made a hand-off. Make it on that thread."""

    def __init__(self, group: rdzv.Group) -> None:
        self.thread, self._group = threading.get_ident(), group
        self._handled_at_start = id(sys.exc_info()[1])

    def knows_of_failure(self) -> bool:
        """Whether it has had the failure from rdzv, has moved on, or is dealing with a library's error."""
        handled: object = sys._current_exceptions().get(self.thread)
        handled = handled[1] if isinstance(handled, tuple) else handled  # before Python 3.12
        is_handling = isinstance(handled, RuntimeError | rdzv.Error) and id(handled) != self._handled_at_start
        session, told = self._group._session, self._group._link.told
        return is_handling or session.closed or told.get(self.thread, 0) >= self._group.generation


def exit_on_failure(group: rdzv.Group, library: str, grace: float) -> None:
    """End the process `grace` seconds after a failure, for a library that cannot be interrupted or restarted."""

    def end_later(error: rdzv.GroupFailed) -> None:
        time.sleep(grace)
        end_process(f"{library} cannot go on", error)

    if grace < math.inf:
        on_group_failed(group, end_later)


def tear_down_at_close(group: rdzv.Group, name: str, tear_down: Callable[[], object]) -> None:
    """Run `tear_down` before the exit barrier. A barrier comes first, since its timeout names who is missing."""

    def together(timeout: Duration) -> None:
        group.barrier(name, timeout=timeout)
        tear_down()

    group._before_close.append(together)


class StuckThreads:
    """`may_be_stuck` selects the threads to watch, by their id and innermost Python frame."""

    def __init__(self, may_be_stuck: Callable[[int, FrameType], bool]) -> None:
        self._may_be_stuck = may_be_stuck
        # By thread, function and instruction. Holding the frame itself would keep its variables alive.
        self._since: dict[tuple[int, str, int], float] = {}
        self._looked_at = 0.0

    def threads(self) -> set[int]:
        """Those that have not moved since the last call but one of `longest`."""
        return {thread for (thread, _, _), since in self._since.items() if since < self._looked_at}

    def longest(self) -> tuple[float, str]:
        """The longest that a watched thread has stayed at one instruction, and its function. Call it regularly."""
        now = self._looked_at = time.monotonic()
        positions = [
            (thread, frame.f_code.co_name, frame.f_lasti)
            for thread, frame in sys._current_frames().items()
            if self._may_be_stuck(thread, frame)
        ]
        self._since = {each: self._since.get(each, now) for each in positions}
        return max(((now - since, function) for (_, function, _), since in self._since.items()), default=(0, ""))


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
