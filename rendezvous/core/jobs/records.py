"""The story of each job: its generations' times, hosts and endings. It outlives the job, within a bound on memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

from rdzv.protocol.errors import GroupFailed, JobClosed
from rdzv.protocol.messages import HISTORY_LENGTH, About, Steps
from rendezvous.core.base.context import Context
from rendezvous.core.base.limits import ENTRY_BYTES, Account
from rendezvous.core.base.requests import Reply
from rendezvous.core.base.timers import Timer
from rendezvous.core.jobs.hangs.watch import Hang, HungSince
from rendezvous.core.jobs.ledger import Ledger, Loss
from rendezvous.core.membership.generation import Ending, Generation, is_failure

_JOB_BYTES, _GENERATION_BYTES, _HANG_BYTES = 4 * ENTRY_BYTES, 4 * ENTRY_BYTES, 40 * ENTRY_BYTES
_STORE_STEPS_SECONDS = 60.0
_POINTS_MAX, _POINT_BYTES = 300, 128

Point = tuple[float, int, int]  # a time, the step then, and its generation


class HistoryRecorder:
    def added(self, generation: int, ending: Ending) -> None: ...
    def removed(self, generation: int) -> None: ...


class History:
    def __init__(self, account: Account, recorder: HistoryRecorder) -> None:
        self._account = account
        self._recorder = recorder
        self.endings: dict[int, Ending] = {}  # by generation, oldest first

    def add(self, generation: int, ending: Ending) -> None:
        self.endings[generation] = ending
        self._account.adjust(_weight(ending))
        self._recorder.added(generation, ending)
        if len(self.endings) > HISTORY_LENGTH:
            oldest = next(iter(self.endings))
            self._account.adjust(-_weight(self.endings.pop(oldest)))
            self._recorder.removed(oldest)

    def failures(self) -> Reply:
        failed = [ending for ending in self.endings.values() if isinstance(ending, GroupFailed)]
        return Reply("ok", [ending.to_wire() for ending in failed], sum(map(_weight, failed)))


def _weight(ending: Ending) -> int:
    return ENTRY_BYTES + len(str(ending)) + len(ending.reason) + len(ending.detail)


class Resumed(NamedTuple):
    """The step of the snapshot that a generation has restored, or why it has restored none."""

    step: int | None
    refusal: str = ""


class SafeSteps(NamedTuple):
    """The latest snapshot that would outlast a lost process, and a lost host."""

    process: int | None = None
    host: int | None = None
    trouble: str = ""  # why snapshots are off


class GenerationRecord(NamedTuple):
    """Times are Unix times."""

    started_at: float
    hosts: str  # a line for each node rank. One string takes a fifth of the memory of many.
    slots: Sequence[int]  # of each, or one number for all
    ended_at: float | None = None
    ending: Ending | None = None
    hang: Hang | None = None  # the one that ended it, or that stood when it ended
    steps: Steps | None = None  # once a later generation has begun; until then, they are in the `Run`
    resumed: Resumed | None = None

    @property
    def size(self) -> int:
        return self.hosts.count("\n") + 1

    @property
    def world_size(self) -> int:
        return self.slots[0] * self.size if len(self.slots) == 1 else sum(self.slots)

    @property
    def weight(self) -> int:
        ending = 0 if self.ending is None else 2 * len(str(self.ending)) + len(self.ending.detail)
        hang = 0 if self.hang is None else _HANG_BYTES + self.hang.stacks.weight
        refusal = 0 if self.resumed is None else len(self.resumed.refusal)
        return _GENERATION_BYTES + len(self.hosts) + 8 * len(self.slots) + ending + hang + refusal


class Run(NamedTuple):
    """The latest use of a job's name, from its first generation until it closes or all have gone."""

    started_at: float
    changed_at: float
    failures: int = 0
    ledger: Ledger = Ledger()  # up to the start of the latest generation
    stopped_at: float | None = None  # when the work of that generation stopped
    is_over: bool = False
    outcome: JobClosed | None = None
    stopped_for: Loss | None = None  # what the time since then is lost to, unless the job has finished
    resumed_at: float | None = None  # when that generation began
    steps: Steps | None = None  # of that generation
    safe_steps: SafeSteps | None = None  # likewise
    about: About | None = None
    shortfall: str = ""  # who came, if the last members have given up waiting for more
    hung_since: float | None = None  # in the latest generation
    trail: Sequence[Point] = ()  # the steps over time, without the latest

    def ledger_at(self, now: float) -> Ledger:
        if self.resumed_at is None:
            return self.ledger
        stopped_at = now if self.stopped_at is None else self.stopped_at
        ledger = self.ledger.with_generation(self.resumed_at, stopped_at, self.steps)
        return ledger if self.stopped_for is None else ledger.plus(self.stopped_for, now - stopped_at)


class Desertion(NamedTuple):
    """How a job has ended whose members have all gone without closing it."""

    has_failed: bool
    reason: str


class JobRecord:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.generations: dict[int, GenerationRecord] = {}  # oldest first
        self.steps_stored_at = -math.inf

    @property
    def latest(self) -> int:
        """The number of the generation whose steps the run has."""
        return next(reversed(self.generations), 0) if self.run.resumed_at is not None else 0

    @property
    def desertion(self) -> Desertion | None:
        if not self.run.is_over or self.run.outcome is not None:
            return None
        ending = self.generations[self.latest].ending if self.latest else None
        cause = str(ending).partition(" ended: ")[2] if isinstance(ending, GroupFailed) else ""
        if shortfall := self.run.shortfall:
            after = f", after {cause}" * bool(cause)
            return Desertion(True, f"its members gave up waiting for each other{after}: {shortfall}")
        return Desertion(is_failure(ending), f"all of its members have gone{', after ' * bool(cause)}{cause}")

    @property
    def trail(self) -> list[Point]:
        steps = self.run.steps
        return [*self.run.trail, *([] if steps is None else [(steps.last_at, steps.last, self.latest)])]

    @property
    def run_weight(self) -> int:
        run, outcome = self.run, self.run.outcome
        more = sum(map(len, run.about or ())) + len(run.shortfall) + _POINT_BYTES * len(run.trail)
        return _JOB_BYTES + more + (0 if outcome is None else 2 * len(str(outcome)) + len(outcome.detail))


class RecordRecorder:
    def run_changed(self, name: str, run: Run) -> None: ...
    def generation_changed(self, name: str, number: int, record: GenerationRecord) -> None: ...
    def generation_removed(self, name: str, number: int) -> None: ...
    def removed(self, name: str) -> None: ...


class Records:
    """Past the bound, the records of jobs that are over go first, oldest first, and then old generations."""

    def __init__(self, context: Context, recorder: RecordRecorder) -> None:
        self._context = context
        self._recorder = recorder
        self.by_name: dict[str, JobRecord] = {}
        self._over: dict[str, None] = {}  # in the order of their ends
        self._with_past: dict[str, None] = {}  # the other jobs that have ended generations
        self.used_bytes = 0
        self._timer = Timer(self.trim)

    def generation_sealed(self, name: str, generation: Generation, restarts: int) -> None:
        """A first generation has `restarts` if the server has lost the earlier ones."""
        now, record = self._context.unix_time(), self.by_name.get(name)
        if record is not None and not record.latest and (recalled := record.generations.get(generation.number)):
            self.put_run(name, record.run._replace(changed_at=now, resumed_at=recalled.started_at))
            return
        run = Run(now, now, ledger=Ledger(unknown=["steps_redone"] if restarts else ()), resumed_at=now)
        self._keep_steps(name)
        if record is not None and not record.run.is_over:
            run = Run(record.run.started_at, now, record.run.failures, record.run.ledger_at(now), resumed_at=now)
            run = run._replace(about=record.run.about, trail=_thinned(record.trail))
        specs = [member.spec for member in generation.members]
        slots = [spec.slots for spec in specs]
        hosts = "\n".join([spec.host for spec in specs])
        self.put_run(name, run)
        self.put_generation(
            name, generation.number, GenerationRecord(now, hosts, slots[:1] if len({*slots}) == 1 else slots)
        )
        self.trim()

    def note_steps(self, name: str, number: int, steps: Steps) -> bool:
        """Returns whether they are the first of their source. Later ones are stored only now and then."""
        record, now = self.by_name.get(name), self._context.now
        if record is None or record.latest != number or not steps.outranks(known := record.run.steps):
            return False
        is_first = known is None or known[:2] != steps[:2]
        if known is not None and not is_first:  # It must not change with the host that tells it.
            steps = steps._replace(first_at=known.first_at)
        trail = record.run.trail
        if is_first:
            trail = [*(each for each in trail if each[2] != number), (steps.first_at, steps.first, number)]
        elif known is not None and trail and known.last_at - trail[-1][0] > (known.last_at - trail[0][0]) / _POINTS_MAX:
            trail = _thinned(record.trail)
        self.used_bytes += _POINT_BYTES * (len(trail) - len(record.run.trail))
        record.run = record.run._replace(steps=steps, trail=trail)
        if is_first or record.run.stopped_at is not None or now - record.steps_stored_at >= _STORE_STEPS_SECONDS:
            record.steps_stored_at = now
            self._recorder.run_changed(name, record.run)
        return is_first

    def change_run(self, name: str, **changes: Any) -> None:
        if (record := self.by_name.get(name)) is not None and (run := record.run._replace(**changes)) != record.run:
            self.put_run(name, run)

    def hung_since(self, name: str) -> HungSince:
        def get() -> float | None:
            return self.by_name[name].run.hung_since if name in self.by_name else None

        return HungSince(get, lambda since: self.change_run(name, hung_since=since))

    def note_shortfall(self, name: str, shortfall: str, is_of_last_run: bool) -> None:
        now, record = self._context.unix_time(), self.by_name.get(name)
        if record is None or (record.run.is_over and not (is_of_last_run and record.run.outcome is None)):
            self._keep_steps(name)
            self.put_run(name, Run(now, now, is_over=True))
        self.change_run(name, shortfall=shortfall)

    def _keep_steps(self, name: str) -> None:
        """Before the run forgets those of its latest generation."""
        if (record := self.by_name.get(name)) is not None and record.latest and record.run.steps is not None:
            self.put_generation(name, record.latest, record.generations[record.latest]._replace(steps=record.run.steps))

    def note_resumed(self, name: str, number: int, resumed: Resumed) -> None:
        if (record := self.by_name.get(name)) is not None and number in record.generations:
            self.put_generation(name, number, record.generations[number]._replace(resumed=resumed))

    def note_safe_steps(self, name: str, steps: SafeSteps) -> None:
        """They are stored with the next change of the run, since they may change many times a second."""
        if (record := self.by_name.get(name)) is not None:
            record.run = record.run._replace(safe_steps=steps)

    def generation_ended(
        self, name: str, generation: Generation, ending: Ending, hang: Hang | None, asked_to_stop_at: float | None
    ) -> None:
        record = self.by_name.get(name)
        if record is None or generation.number not in record.generations:  # Stored format 1 has no records.
            return
        now, cause = self._context.unix_time(), generation.cause
        run = record.run._replace(changed_at=now, stopped_at=now)
        if isinstance(ending, GroupFailed):
            has_failed = cause is not None and cause.spends_restart
            at = now if cause is None else self._context.unix_time_of(cause.at)
            if asked_to_stop_at is not None and run.steps is not None and not has_failed:  # The save is part of it.
                at = max(self._context.unix_time_of(asked_to_stop_at), run.steps.last_at)
            loss: Loss = "hangs" if hang is not None else "failures" if has_failed else "planned_stops"
            stopped_at = at if hang is None else hang.since
            run = run._replace(failures=run.failures + has_failed, stopped_at=stopped_at, stopped_for=loss)
        self.put_run(name, run)
        ended = record.generations[generation.number]._replace(ended_at=now, ending=ending, hang=hang)
        self.put_generation(name, generation.number, ended)
        self.trim()

    def run_ended(self, name: str, outcome: JobClosed | None) -> None:
        """With no outcome, all of its members have gone."""
        now, record = self._context.unix_time(), self.by_name.get(name)
        if record is not None and not record.run.is_over:
            self.put_run(name, record.run._replace(changed_at=now, is_over=True, outcome=outcome))
        elif outcome is not None:  # It never had a generation.
            self.put_run(name, Run(now, now, is_over=True, outcome=outcome))
        self.trim()

    def reopen(self, name: str) -> None:
        """Members have returned after all had gone."""
        if (record := self.by_name.get(name)) is not None and record.run.is_over and record.run.outcome is None:
            self.put_run(name, record.run._replace(is_over=False, shortfall=""))

    def put_run(self, name: str, run: Run) -> None:
        if (record := self.by_name.get(name)) is None:
            record = self.by_name[name] = JobRecord(run)
        else:
            self.used_bytes -= record.run_weight
            record.run = run
        self.used_bytes += record.run_weight
        self._over.pop(name, None)
        if run.is_over:
            self._over[name] = None
        self._recorder.run_changed(name, run)

    def put_generation(self, name: str, number: int, generation: GenerationRecord) -> None:
        generations = self.by_name[name].generations
        self.used_bytes += generation.weight - (generations[number].weight if number in generations else 0)
        generations[number] = generation
        if len(generations) > 1:
            self._with_past[name] = None
        self._recorder.generation_changed(name, number, generation)
        if len(generations) > HISTORY_LENGTH:
            self._remove_oldest_generation(name)

    def remove(self, name: str) -> None:
        if (record := self.by_name.pop(name, None)) is not None:
            self._over.pop(name, None)
            self._with_past.pop(name, None)
            self.used_bytes -= record.run_weight + sum(each.weight for each in record.generations.values())
            self._recorder.removed(name)

    def trim(self) -> None:
        context, limits = self._context, self._context.limits
        while self.used_bytes > limits.max_record_bytes and (self._over or self._with_past):
            name = next(chain(self._over, self._with_past))
            if name in self._with_past:
                self._remove_oldest_generation(name)
            else:
                self.remove(name)
        while self._over and limits.record_seconds < math.inf:
            name = next(iter(self._over))
            if (seconds_left := self.by_name[name].run.changed_at + limits.record_seconds - context.unix_time()) > 0:
                context.timers.set(self._timer, context.now + max(seconds_left, 1))
                return
            self.remove(name)

    def _remove_oldest_generation(self, name: str) -> None:
        generations = self.by_name[name].generations
        self.used_bytes -= generations.pop(number := next(iter(generations))).weight
        self._recorder.generation_removed(name, number)
        if len(generations) == 1:
            del self._with_past[name]


def _thinned(trail: list[Point]) -> list[Point]:
    """Past the bound it loses every other point, but for each generation's ends."""
    if len(trail) <= _POINTS_MAX:
        return trail
    inner = range(1, len(trail) - 1, 2)
    dropped = {place for place in inner if trail[place - 1][2] == trail[place + 1][2]}
    return [each for place, each in enumerate(trail) if place not in dropped][-_POINTS_MAX:]
