"""Whether a process's Python frames stand still. faulthandler reads them without the GIL, and crashes if they move."""

from __future__ import annotations

from contextlib import suppress

import psutil

_IDLE_SECONDS, _OTHERS_SHARE = 0.02, 0.1
_WAKE_UPS_MIN = 20  # A thread that waits for the GIL wakes every 5 ms.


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
        return is_alone and (busiest <= _IDLE_SECONDS or after[1] - self._before[1] >= _WAKE_UPS_MIN)

    def _use(self) -> tuple[dict[int, float], int] | None:
        """Each thread's CPU time, and how often the probe's has slept."""
        with suppress(psutil.Error):
            times = {thread.id: thread.user_time for thread in psutil.Process(self._pid).threads()}
            return times, psutil.Process(self._probe_thread).num_ctx_switches().voluntary
        return None
