"""Finds out why a probe does not answer, and gets its process's stacks without the GIL where that is safe."""

from __future__ import annotations

import os
import re
import time
from contextlib import suppress

import psutil

from rendezvous.agent.watch.probe.process import (
    BAD_FILE,
    FILE_BYTES_MAX,
    Look,
    ProbedProcess,
    frames_of,
    opened,
    read_literal,
)

_UNSEEN_SILENT_SECONDS = 10.0  # Where its threads cannot be watched, only a long silence shows that a process is still.
_DUMPED_THREAD = re.compile(r"^(Current thread|Thread) 0x.*\n((?:  .*\n)*)", re.MULTILINE)
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_IDLE_SECONDS, _OTHERS_SHARE = 0.02, 0.1
_WAKE_UPS_MIN = 20  # A thread that waits for the GIL wakes every 5 ms.


def stillness_of(process: ProbedProcess) -> Stillness | None:
    with suppress(*BAD_FILE):
        return (
            Stillness(process.pid, int(read_literal(process.stem.with_suffix(".thread"))))
            if process.is_visible
            else None
        )
    return None


def ring_if_still(process: ProbedProcess, watch: Stillness | None, has_begun: bool) -> bool:
    """A stopped process is not rung, since it would dump when it runs again."""
    is_long_silent = not has_begun and time.monotonic() - process.silent_since > _UNSEEN_SILENT_SECONDS
    is_still = is_long_silent if watch is None else watch.is_still()
    with suppress(OSError):
        process.dumped_bytes = process.stem.with_suffix(".process").stat().st_size
        if is_still and not process.is_stopped():
            with opened(process.stem.with_suffix(".bell"), os.O_RDWR) as bell:
                os.write(bell, b"\n")
    return is_still


def look_without_answer(process: ProbedProcess, has_begun: bool, was_still: bool) -> Look:
    dump, status = "", process.status()
    if process.is_stopped():
        return Look([], [], {}, "is stopped")
    if not was_still:
        return Look([], [], {}, "is too busy to answer" if status else "does not answer", is_busy=True)
    with suppress(OSError), opened(process.stem.with_suffix(".process"), os.O_RDONLY) as descriptor:
        dump = os.pread(descriptor, FILE_BYTES_MAX, process.dumped_bytes).decode("unicode_escape", "replace")
    # The main thread is dumped last, and the current one is the probe's.
    stacks = [frames_of(_DUMPED_FRAME.findall(text)) for kind, text in _DUMPED_THREAD.findall(dump) if kind == "Thread"]
    if stacks:
        others = [("unnamed", each) for each in stacks[:-1]]
        return Look(stacks[-1], others, {"is_unread": has_begun}, "" if has_begun else "holds the GIL")
    return Look([], [], {}, f"does not answer, and its state is {status}" if status else "is stopped or frozen")


class Stillness:
    """For a process whose probe has been silent since this was made. Busy threads can cause that too."""

    def __init__(self, pid: int, probe_thread: int) -> None:
        self._pid, self._probe_thread = pid, probe_thread
        self._before = self._use()

    def is_still(self) -> bool:
        """True if no thread runs, or if one runs alone and does not give up the GIL, as it would in Python code."""
        if self._before is None or (after := self._use()) is None:
            return False
        *others, busiest = sorted(seconds - self._before[0].get(thread, 0) for thread, seconds in after[0].items())
        is_alone = sum(others) <= _IDLE_SECONDS + _OTHERS_SHARE * busiest
        is_idle = busiest <= _IDLE_SECONDS and not any(map(_is_runnable, after[0].keys() - {self._probe_thread}))
        return is_alone and (is_idle or after[1] - self._before[1] >= _WAKE_UPS_MIN)

    def _use(self) -> tuple[dict[int, float], int] | None:
        """Each thread's CPU time, and how often the probe's has slept."""
        with suppress(psutil.Error):
            times = {thread.id: thread.user_time for thread in psutil.Process(self._pid).threads()}
            return times, psutil.Process(self._probe_thread).num_ctx_switches().voluntary
        return None


def _is_runnable(thread: int) -> bool:
    """On a crowded host, a busy thread may get next to no CPU time."""
    with suppress(psutil.Error):
        return psutil.Process(thread).status() == psutil.STATUS_RUNNING
    return False
