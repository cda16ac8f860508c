"""Where a job's time went. Times are Unix times, and what cannot be known is not taken for zero."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args

from rdzv.protocol.messages import Steps

Loss = Literal["failures", "hangs", "planned_stops", "start_up", "steps_redone"]
LOSSES: tuple[Loss, ...] = get_args(Loss)

_COMPARABLE = ("optimizer", "given")  # These go on counting after a restart, if the script resumes.


class Peak(NamedTuple):
    """The furthest that the job has come, and where the last generation with steps began."""

    source: str
    step: int
    first: int


class Ledger(NamedTuple):
    """It is stored as it is, so a new field goes last and has a default."""

    seconds: Sequence[float] = (0.0,) * len(LOSSES)
    unknown: Sequence[Loss] = ()
    steps_redone: int = 0
    peak: Peak | None = None
    generations: int = 0

    def plus(self, loss: Loss, seconds: float) -> Ledger:
        more = (max(seconds, 0) * (each == loss) for each in LOSSES)
        return self._replace(seconds=tuple(map(sum, zip(self.seconds, more, strict=True))))

    def with_generation(self, started_at: float, stopped_at: float, steps: Steps | None) -> Ledger:
        """One with no steps never got past its start, if the job's steps can be seen at all."""
        ledger, peak = self._replace(generations=self.generations + 1), self.peak
        if steps is None:
            return ledger.plus("start_up", stopped_at - started_at)
        pace = _mean_pace(steps)
        ledger = ledger.plus("start_up", min(steps.first_at - pace, stopped_at) - started_at)
        if peak is None or not self._can_compare(steps):
            unknown = {*self.unknown, "steps_redone"} if peak else self.unknown
            return ledger._replace(peak=Peak(steps.source, steps.last, steps.first), unknown=sorted(unknown))
        redone = max(min(steps.last, peak.step) - steps.first + 1, 0)
        peak = Peak(steps.source, max(peak.step, steps.last), steps.first)
        return ledger.plus("steps_redone", redone * pace)._replace(steps_redone=self.steps_redone + redone, peak=peak)

    def known_seconds(self) -> dict[Loss, float | None]:
        without_steps: list[Loss] = ["start_up", "steps_redone"] if self.peak is None else []
        unknown = {*self.unknown, *without_steps[: self.generations]}
        return {loss: None if loss in unknown else each for loss, each in zip(LOSSES, self.seconds, strict=True)}

    def setback(self, steps: Steps) -> int | None:
        """For a new generation: the step that the job had reached, if this begins far behind it."""
        if self.peak is None or not self._can_compare(steps) or steps.first >= self.peak.step:
            return None
        is_far = steps.first <= max(self.peak.step // 2, 1) or steps.first < self.peak.first
        return self.peak.step if is_far else None

    def seconds_of_new_work(self, started_at: float, now: float, steps: Steps | None) -> float:
        """Of a generation: for how long it has run past the point that the job had reached before."""
        if steps is None:
            return now - started_at if self.peak is None else 0
        if self.peak is None or not self._can_compare(steps):
            return now - steps.first_at
        return max(steps.last - self.peak.step, 0) * _mean_pace(steps)

    def _can_compare(self, steps: Steps) -> bool:
        return self.peak is not None and steps.source == self.peak.source and steps.source in _COMPARABLE


def _mean_pace(steps: Steps) -> float:
    return max(steps.last_at - steps.first_at, 0) / (steps.last - steps.first) if steps.last > steps.first else 0
