"""Jobs: the unit of isolation, and how long each is remembered."""

from __future__ import annotations

import math
from functools import partial

from rdzv.protocol.errors import GroupFailed
from rdzv.protocol.framing import Reply
from rendezvous.core.alarms import Alarm
from rendezvous.core.context import Context
from rendezvous.core.generation import Generation
from rendezvous.core.limits import Account
from rendezvous.core.membership import Membership
from rendezvous.core.sessions import KeptReplies, Session
from rendezvous.core.store_requests import StoreRequests

OUTCOME_SECONDS = 600.0
HISTORY_LENGTH = 100
_RETIRED_NAMES_MAX = 65_536
_JOB_BYTES = 4096


class Job:
    def __init__(self, context: Context, name: str, last_generation: int) -> None:
        self.context = context
        self.name = name
        self.path = ("job", name)
        self.account = Account(context.account, f"job {name!r}", "max_job_bytes", context.limits.max_job_bytes)
        self.store = StoreRequests(context, (*self.path, "store"), self.account)
        self.replies = KeptReplies(context, (*self.path, "reply"), self.account)
        self.sessions: dict[Session, None] = {}
        self.last_generation = last_generation
        self.history: dict[int, Reply] = {}  # how the latest generations ended
        self.outcome: Reply | None = None
        self.membership = Membership(self)

    def save(self) -> None:
        membership = self.membership
        row = (
            self.last_generation,
            membership.terms,
            membership.restarts,
            self.outcome and self.outcome.payload,
        )
        self.context.save(self.path, row)

    def next_generation(self) -> int:
        self.last_generation += 1
        self.outcome = None
        self.save()
        return self.last_generation

    def record_ending(self, generation: Generation, ending: Reply) -> None:
        self.history[generation.number] = ending
        self.context.save((*self.path, "ending", generation.number), (ending.payload,))
        if len(self.history) > HISTORY_LENGTH:
            oldest = next(iter(self.history))
            del self.history[oldest]
            self.context.drop((*self.path, "ending", oldest))

    def ending_of(self, number: int) -> Reply | None:
        """How one of this job's generations ended, or None while it has not."""
        current = self.membership.generation
        if current is not None and current.number == number and not current.ended:
            return None
        return self.history.get(number) or Reply.of_error(
            GroupFailed(f"generation {number} of job {self.name!r} ended too long ago to say why")
        )

    def close(self, outcome: Reply) -> None:
        self.outcome = outcome
        self.save()
        self.store.clear(outcome)
        for session in self.sessions:
            if session.applied and session.outcome is None:
                session.outcome = outcome
                session.save()


class Jobs:
    """Makes a job when it is first named, and drops it some time after its last session."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.by_name: dict[str, Job] = {}
        self._drop_alarms: dict[Job, Alarm] = {}
        # A generation number is never used twice, even after its job is dropped. Names are remembered up to a
        # bound; past it, every unknown name starts above the highest number forgotten.
        self.retired: dict[str, int] = {}
        self.generation_floor = 0

    def open(self, name: str) -> Job:
        job = self.by_name.get(name)
        if job is None:
            self._context.account.charge(_JOB_BYTES)
            if name in self.retired:
                self._context.drop(("retired", name))
            job = self.by_name[name] = Job(self._context, name, self.retired.pop(name, self.generation_floor))
            job.save()
        elif alarm := self._drop_alarms.pop(job, None):
            self._context.alarms.cancel(alarm)
        return job

    def drop_when_idle(self, job: Job) -> None:
        if job.sessions:
            return
        idle_seconds = self._context.limits.idle_job_seconds
        if not job.store.store and not job.history:
            self._drop(job)
            return
        if not job.store.store and job.outcome is not None:
            idle_seconds = min(idle_seconds, OUTCOME_SECONDS)
        if idle_seconds < math.inf:
            alarm = self._drop_alarms[job] = Alarm(partial(self._drop, job))
            self._context.alarms.set(alarm, self._context.now + idle_seconds)

    def _drop(self, job: Job) -> None:
        context = self._context
        del self.by_name[job.name]
        self._drop_alarms.pop(job, None)
        job.account.clear()
        context.account.adjust(-_JOB_BYTES)
        context.drop(job.path)
        if job.last_generation <= self.generation_floor:
            return
        self.retired[job.name] = job.last_generation
        context.save(("retired", job.name), (job.last_generation,))
        if len(self.retired) > _RETIRED_NAMES_MAX:
            oldest = next(iter(self.retired))
            self.generation_floor = max(self.generation_floor, self.retired.pop(oldest))
            context.drop(("retired", oldest))
            context.save(("floor",), (self.generation_floor,))
