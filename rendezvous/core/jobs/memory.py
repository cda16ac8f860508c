"""What has been decided about a job, for its agents to keep and to give to a server that has lost its state.

`rdzv.protocol.operations` has the rules for these records. The story is told as of the latest seal, since the agents'
claims repeat how that generation has ended.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from rdzv.protocol.errors import FailureKind, GroupFailed
from rdzv.protocol.messages import (
    REASON_LENGTH_MAX,
    REMEMBERED_GENERATIONS_MAX,
    REMEMBERED_HOSTS_LENGTH_MAX,
    REMEMBERED_MARKS_MAX,
    Fault,
)
from rendezvous.core.jobs.job import Job
from rendezvous.core.jobs.ledger import LOSSES, Ledger, Peak
from rendezvous.core.jobs.records import GenerationRecord, JobRecord, Records, Run
from rendezvous.core.membership.standing import Blame, Mark, State

_REASON_LENGTH_MAX, _DETAIL_LENGTH_MAX = 300, 1000


class PastGeneration(NamedTuple):
    number: int
    started_at: float
    ended_at: float | None
    hosts: str  # empty if they are too many
    slots: Sequence[int]
    ending: Sequence[Any] | None


class Story(NamedTuple):
    """Times are Unix times."""

    restarts: int
    failed_at: Sequence[float]
    quick_failures: int
    first_failure: tuple[int, str] | None
    blame: Blame | None
    started_at: float
    failures: int
    lost: Sequence[float | None]  # seconds, for each of `LOSSES`
    steps_redone: int
    peak: Peak | None
    generations: Sequence[PastGeneration]


class Memory(NamedTuple):
    generation: int  # the highest number that has been used
    issued_at: float
    marks: Sequence[tuple[State, str, str, float, str]]
    stop: tuple[int, FailureKind, str] | None  # the cause of a planned stop
    story: Story | None


def write_story(job: Job) -> Story | None:
    if (record := job.record) is None or job.membership.generation is None:
        return None
    rules, run, ledger = job.restart_rules, record.run, record.run.ledger
    first = rules.first_failure and (rules.first_failure[0], rules.first_failure[1][:REASON_LENGTH_MAX])
    failed_at = list(map(job.context.unix_time_of, rules.failed_at))
    lost = [None if loss in ledger.unknown else each for loss, each in zip(LOSSES, ledger.seconds, strict=True)]
    past = list(islice(_past_generations(record), REMEMBERED_GENERATIONS_MAX))[::-1]
    restarts = job.restarts, failed_at, rules.quick_failures, first, job.standing.blame
    return Story(*restarts, run.started_at, run.failures, lost, ledger.steps_redone, ledger.peak, past)


def write_memory(job: Job, story: Story | None, issued_at: float) -> Memory:
    marks = (
        (state, mark.host, mark.reason[:_REASON_LENGTH_MAX], mark.since, mark.signature)
        for state, by_host in job.standing.marks.items()
        for mark in by_host.values()
    )
    cause = None if job.planned_stop is None else job.planned_stop.cause
    stop = None if cause is None else (cause.rank, cause.kind, cause.reason)
    return Memory(job.last_generation, issued_at, list(islice(marks, REMEMBERED_MARKS_MAX)), stop, story)


def _past_generations(record: JobRecord) -> Iterator[PastGeneration]:
    """Of this run, newest first."""
    for number, each in reversed(record.generations.items()):
        if each.started_at < record.run.started_at:
            return
        ending = None
        if isinstance(error := each.ending, GroupFailed):
            fault = Fault(error.kind, error.reason[:_REASON_LENGTH_MAX], error.detail[-_DETAIL_LENGTH_MAX:])
            ending = str(error)[:REASON_LENGTH_MAX], error.rank, error.member, error.host, fault
        hosts, slots = (each.hosts, each.slots) if len(each.hosts) <= REMEMBERED_HOSTS_LENGTH_MAX else ("", ())
        yield PastGeneration(number, each.started_at, each.ended_at, hosts, slots, ending)


class Recall:
    """Takes in the newest memory that any agent has brought."""

    def __init__(self, job: Job, records: Records) -> None:
        self._job = job
        self._records = records
        self._began_at = 0.0  # Any memory since then is this server's own.
        self.memory = Memory(0, 0, (), None, None)
        self.story: Story | None = None  # until the job has a generation again

    def take(self, memory: Memory) -> None:
        """A server that has kept the job knows better."""
        job, story = self._job, memory.story and Story(*memory.story)
        is_same_run = story is not None and job.record is not None and job.record.run.started_at == story.started_at
        is_own = is_same_run and memory.issued_at >= self._began_at and bool(job.history.endings or self._current)
        if is_own or memory[:2] <= self.memory[:2] or job.last_generation > memory.generation:
            return
        self._began_at = self._began_at or job.context.unix_time()
        self._take_marks(memory)
        self.memory = memory
        if story is not None and not self._current:
            self.story = story
            self._take_past(story)
        elif story is not None:  # Others have begun without it.
            job.restarts = max(job.restarts, story.restarts)
            job.recorder.changed()

    def resume_rules(self) -> None:
        """For the first generation after the loss."""
        job, story, self.story = self._job, self.story, None
        if story is not None:
            job.restarts, job.last_generation = story.restarts, max(job.last_generation, self.memory.generation)
            job.restart_rules.resume(story.failed_at, story.quick_failures, story.first_failure)
            job.standing.set_blame(story.blame and Blame(*story.blame))

    @property
    def _current(self) -> int:
        generation = self._job.membership.generation
        return 0 if generation is None else generation.number

    def _take_marks(self, memory: Memory) -> None:
        standing = self._job.standing
        self._job.account.check_room(sum(Mark(*each[1:]).weight for each in memory.marks))
        for state, host, *_ in self.memory.marks:
            standing.remove(state, host)
        for state, *mark in memory.marks:
            standing.put(state, Mark._make(mark))
        self._job.membership.standing_changed()

    def _take_past(self, story: Story) -> None:
        job, records, name = self._job, self._records, self._job.name
        lost = dict(zip(LOSSES, [*story.lost, *[None] * len(LOSSES)], strict=False))
        unknown = [loss for loss, seconds in lost.items() if seconds is None]
        peak, count = story.peak and Peak(*story.peak), max(len(story.generations) - 1, 0)
        ledger = Ledger([seconds or 0 for seconds in lost.values()], unknown, story.steps_redone, peak, count)
        records.put_run(name, Run(story.started_at, job.context.unix_time(), story.failures, ledger))
        for number, started_at, ended_at, hosts, slots, fields in sorted(story.generations, key=lambda each: each[0]):
            ending = None
            if fields is not None and number > job.last_generation:
                message, rank, member, host, (kind, reason, detail, *_) = fields
                ending = GroupFailed(message, rank, member, host, kind, reason, detail, number)
                job.history.add(number, ending)
                job.last_generation = number
            if hosts and len(slots) in (1, hosts.count("\n") + 1) and (ending or number > job.last_generation):
                records.put_generation(name, number, GenerationRecord(started_at, hosts, slots, ended_at, ending))
        job.recorder.changed()
        records.trim()
