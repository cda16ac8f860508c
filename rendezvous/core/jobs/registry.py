"""All jobs of a server. A job is made when it is first named, and dropped some time after its last session."""

from __future__ import annotations

import math
from functools import partial

from rdzv.protocol.errors import JobClosed
from rdzv.protocol.messages import NO_JOB
from rendezvous.core.base.context import Context
from rendezvous.core.base.limits import KIB
from rendezvous.core.base.timers import Timer
from rendezvous.core.jobs.job import Job, JobRecorder
from rendezvous.core.jobs.named_job import NamedJob
from rendezvous.core.jobs.records import RecordRecorder, Records
from rendezvous.core.jobs.workers_job import WorkersJob, closed_with_agents
from rendezvous.core.sessions.leases import TombstoneRecorder
from rendezvous.core.sessions.session import Session

OUTCOME_SECONDS = 600.0
JOB_BYTES = 16 * KIB  # what Python spends on an idle job
_RETIRED_NAMES_MAX = 65_536


class Recorder:
    """The root of the recorders, through which the rules report each change of state that must survive a restart.

    These base classes do nothing, which serves a server with no storage. `persistence` has a writer for each.
    """

    tombstones, records = TombstoneRecorder(), RecordRecorder()

    def for_job(self, job: Job) -> JobRecorder:
        return JobRecorder()

    def name_retired(self, name: str, last_generation: int) -> None: ...
    def retired_name_removed(self, name: str) -> None: ...
    def floor_raised(self, generation_floor: int) -> None: ...
    def set_aside_dropped(self, name: str) -> None: ...


class JobRegistry:
    def __init__(self, context: Context, recorder: Recorder) -> None:
        self.context = context
        self._recorder = recorder
        self.by_name: dict[str, NamedJob] = {}
        self.records = Records(context, recorder.records)
        self._drop_timers: dict[NamedJob, Timer] = {}
        self._left: dict[NamedJob, None] = {}  # the jobs that have lost a session in this step
        # A generation number is never used twice, even after its job is dropped. Names are remembered up to a
        # bound; past it, every unknown name starts above the highest number forgotten.
        self.retired: dict[str, int] = {}
        self.generation_floor = 0
        self.set_aside: set[str] = set()  # the jobs that have rows which could not be restored

    def job_of(self, session: Session) -> Job:
        scope = session.scope.job
        job = self.by_name[scope.name]
        return job.children[scope.parent_generation] if scope.parent_generation else job

    def for_view(self, name: str) -> NamedJob | None:
        """A job of which only the record is left is shown as an empty one with that record."""
        job = self.by_name.get(name)
        if name in self.records.by_name:
            return job or NamedJob(self.context, Recorder().for_job, self.records, name)
        return job if job is not None and job.is_known else None

    def open(self, name: str, even_if_full: bool = False) -> NamedJob:
        job = self.by_name.get(name)
        if job is None:
            if name != NO_JOB and not even_if_full:  # a full server must still say who has filled it
                self.context.account.check_room(JOB_BYTES)
            if name in self.retired:
                self._recorder.retired_name_removed(name)
            job = self.add(name, self.retired.pop(name, self.generation_floor))
        elif timer := self._drop_timers.pop(job, None):
            self.context.timers.cancel(timer)
        return job

    def open_child(self, name: str, generation: int) -> Job:
        parent = self.by_name.get(name)
        if parent is None or generation > parent.last_generation:
            raise JobClosed(f"job {name!r} has no generation {generation} on this server, and so no workers", True)
        if ending := parent.ending_of(generation):
            raise closed_with_agents(name, ending)
        return parent.children.get(generation) or self.add_child(parent, generation)

    def add(self, name: str, last_generation: int) -> NamedJob:
        self.context.account.adjust(JOB_BYTES)
        job = self.by_name[name] = NamedJob(self.context, self._recorder.for_job, self.records, name)
        job.last_generation = last_generation
        job.recorder.changed()
        return job

    def add_child(self, parent: NamedJob, generation: int) -> WorkersJob:
        child = parent.children[generation] = WorkersJob(parent, self._recorder.for_job, generation)
        child.recorder.changed()
        return child

    def drop_set_aside(self, name: str) -> None:
        self.set_aside.discard(name)
        self._recorder.set_aside_dropped(name)

    def drop_when_idle(self, name: str) -> None:
        self._left[job := self.by_name[name]] = None
        job.settle_later()

    def settle(self) -> None:
        """Ends a step. A job that settles may lose members by that, and then settles again."""
        unsettled = self.context.unsettled
        while unsettled:
            del unsettled[job := next(iter(unsettled))]
            job.settle()
        while self._left:
            self._drop_if_idle(self._left.popitem()[0])

    def _drop_if_idle(self, job: NamedJob) -> None:
        if job.sessions or job.children:
            return
        idle_seconds = self.context.limits.idle_job_seconds
        if job.is_empty:
            self._drop(job)
            return
        if not job.kv.store and not job.standing.cordoned and job.outcome is not None:
            idle_seconds = min(idle_seconds, OUTCOME_SECONDS)
        if idle_seconds < math.inf:
            timer = self._drop_timers[job] = Timer(partial(self._drop, job))
            self.context.timers.set(timer, job.used_at + idle_seconds)

    def _drop(self, job: NamedJob) -> None:
        del self.by_name[job.name]
        self._drop_timers.pop(job, None)
        job.free()
        self.context.account.adjust(-JOB_BYTES)
        if job.last_generation <= self.generation_floor:
            return
        self.retired[job.name] = job.last_generation
        self._recorder.name_retired(job.name, job.last_generation)
        if len(self.retired) > _RETIRED_NAMES_MAX:
            oldest = next(iter(self.retired))
            self.generation_floor = max(self.generation_floor, self.retired.pop(oldest))
            self._recorder.retired_name_removed(oldest)
            self._recorder.floor_raised(self.generation_floor)
