"""Whether a job may restart after a failure, and how long it pauses first."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

from rdzv.protocol.messages import Policy
from rendezvous.core.base.context import Context

_QUICK_SECONDS = 600.0  # a generation that fails sooner than this after the last failure is not known to work
_DOUBLINGS_MAX = 3
NO_RESTARTS = " with no restarts left (--max-restarts is 0: raise it if the script resumes from a checkpoint)"


class RestartRecorder:
    def changed(self, rules: RestartRules) -> None: ...


class RestartRules:
    def __init__(self, context: Context, recorder: RestartRecorder) -> None:
        self.context = context
        self._recorder = recorder
        self.policy = Policy()
        self.failed_at: list[float] = []  # the failures within the window, or with no window the last
        self.quick_failures = 0  # in succession
        self.first_failure: tuple[int, str] | None = None  # its generation and its cause

    @property
    def pause_seconds(self) -> float:
        doublings = min(self.quick_failures - 2, _DOUBLINGS_MAX)
        return 0 if doublings < 0 else self.policy.restart_backoff * 2.0**doublings

    @property
    def pause_seconds_left(self) -> float:
        return max(self.failed_at[-1] + self.pause_seconds - self.context.now, 0) if self.failed_at else 0

    def set_policy(self, policy: Policy) -> None:
        if policy != self.policy:
            self.policy = policy
            self._recorder.changed(self)

    def start_afresh(self) -> None:
        if self.failed_at:
            self.resume((), 0, None)

    def resume(self, failed_at: Iterable[float], quick_failures: int, first_failure: Sequence[Any] | None) -> None:
        """From Unix times, since a server's own clock starts anew."""
        now, unix_now = self.context.now, self.context.unix_time()
        self.failed_at, self.quick_failures = [now - max(unix_now - at, 0) for at in failed_at], quick_failures
        self.first_failure = (first_failure[0], first_failure[1]) if first_failure else None
        self._recorder.changed(self)

    def note_failure(self, generation: int, cause: str) -> None:
        self.first_failure = self.first_failure or (generation, cause)
        now, window = self.context.now, self.policy.restart_window
        is_quick = bool(self.failed_at) and now - self.failed_at[-1] < self.pause_seconds + _QUICK_SECONDS
        self.quick_failures = self.quick_failures * is_quick + 1
        self.failed_at = [*(at for at in self.failed_at if now - at < window < math.inf), now]
        self._recorder.changed(self)

    def describe_first_failure(self, generation: int) -> str:
        """For a job that fails in this generation. Later failures are often only results of the first."""
        if self.first_failure is None or self.first_failure[0] == generation:
            return ""
        return f"; the first failure, in generation {self.first_failure[0]}: {self.first_failure[1]}"

    def why_spent(self, restarts: int, max_restarts: int | None, of_agents: bool) -> str | None:
        """For the end of the sentence "the job failed", or None if it may restart."""
        window = self.policy.restart_window
        if max_restarts is None or (restarts if window == math.inf else len(self.failed_at)) <= max_restarts:
            return None
        if of_agents and not max_restarts:
            return NO_RESTARTS
        allowed = f"{max_restarts} allowed{f' in {window:g} s' * (window < math.inf)}"
        return f" with no restarts left ({allowed}{' by --max-restarts' * of_agents})"
