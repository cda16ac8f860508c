"""Sums up the probes' samples on one host: the step, the last move and work, and how much each worker waits."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import NamedTuple

from rdzv.protocol.messages import Steps
from rdzv.protocol.reports import UNKNOWN_SHARE
from rendezvous.agent.watch.probe.process import ProbedProcess, Sample

_POLLS_KEPT, _STEPS_KEPT = 240, 32
_WORK_SECONDS = 1.0  # Work as recent as this needs no search for newer.
_NO_SAMPLE = Sample(0, 0, 0, "", None)


class _Poll(NamedTuple):
    """What was new, by rank."""

    moved: set[int]
    samples: Counter[int]
    waits: Counter[int]


class HostProgress:
    def __init__(self, now: float) -> None:
        self.moves = self.works = 0
        self.moved_at = self.worked_at = now
        self.steps: Steps | None = None
        self._step_times: deque[tuple[int, float]] = deque(maxlen=_STEPS_KEPT)
        self.wait_kinds: set[str] = set()  # of the workers that may be waiting
        self._last: dict[ProbedProcess, Sample] = {}
        self._polls: deque[_Poll] = deque(maxlen=_POLLS_KEPT)

    def note(self, ranks: Mapping[ProbedProcess, int], now: float) -> None:
        poll = _Poll(set(), Counter(), Counter())
        samples = {process: process.sample for process in ranks if process.sample is not None}
        for process, sample in samples.items():
            last, rank = self._last.get(process, _NO_SAMPLE), ranks[process]
            if sample.moves != last.moves:
                poll.moved.add(rank)
            if sample.steps is not None and sample.steps != last.steps and sample.steps.outranks(self.steps):
                self._note_steps(sample.steps)
            poll.samples[rank] += max(sample.samples - last.samples, 0)
            poll.waits[rank] += max(sample.waiting_samples - last.waiting_samples, 0)
        self._last = {process: sample for process, sample in samples.items() if process.is_alive}
        self.wait_kinds = {sample.wait_kind for sample in self._last.values()} - {""}
        self._polls.append(poll)
        if poll.moved:
            self.note_move(now)

    def note_move(self, at: float) -> None:
        if at > self.moved_at:
            self.moves, self.moved_at = self.moves + 1, at

    def note_work(self, times: Iterable[float], now: float) -> None:
        """`times` are when each process last worked, and are read only as far as needed."""
        for at in times if now - self.moved_at > _WORK_SECONDS else ():
            if at > self.worked_at:
                self.works, self.worked_at = self.works + 1, at
            if now - at < _WORK_SECONDS:
                break

    def _note_steps(self, steps: Steps) -> None:
        times, before = self._step_times, self.steps
        if before is None or before[:2] != steps[:2]:
            times.clear()
            times.append((steps.first, steps.first_at))
        if steps.last < times[-1][0]:
            times.clear()
        times.append((steps.last, steps.last_at))
        count, seconds = steps.last - times[0][0], steps.last_at - times[0][1]
        self.steps = steps._replace(seconds=seconds / count if count > 0 and seconds > 0 else before and before.seconds)

    def shares(self, ranks: range) -> tuple[int, bytes]:
        """The number of samples, and each rank's percentage of waiting in them.

        The longest standstill is left out: one checkpoint, or a hang, makes no straggler.
        """
        stretches: list[list[_Poll]] = [[]]
        for poll in self._polls:
            stretches[-1].append(poll)
            if poll.moved:
                stretches.append([])
        polls = list(chain.from_iterable(sorted(stretches, key=len)[:-1]))
        samples = {rank: sum(poll.samples[rank] for poll in polls) for rank in ranks}
        known = [rank for rank in ranks if samples[rank] and any(rank in poll.moved for poll in polls)]
        percents = {rank: min(100 * sum(poll.waits[rank] for poll in polls) // samples[rank], 100) for rank in known}
        return min(map(samples.__getitem__, known), default=0), bytes(
            percents.get(each, UNKNOWN_SHARE) for each in ranks
        )
