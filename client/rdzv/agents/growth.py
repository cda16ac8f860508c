"""When a running generation should end to admit newcomers."""

from __future__ import annotations

import math

from rdzv.protocol.messages import JobSpec


class GrowthRule:
    """Newcomers wait for the last call, in case more come, unless they fill the job. The workers run on meanwhile."""

    def __init__(self, job_spec: JobSpec, size: int) -> None:
        self._job_spec = job_spec
        self._size = size
        self._waiting_since = math.inf

    def seconds_left(self, waiting: int, now: float) -> float:
        """0 once it is time to grow. Call it whenever the number of newcomers may have changed."""
        self._waiting_since = min(self._waiting_since, now) if waiting else math.inf
        return max(self._waiting_since + self._job_spec.last_call_to_grow(self._size, waiting) - now, 0)


def growth_reason(waiting: int) -> str:
    return f"{waiting} more can join"
