"""Jobs: the unit of isolation, and how long each is remembered."""

from __future__ import annotations

import logging
import math
from functools import partial

from rdzv.protocol.errors import GroupFailed, JobClosed, LimitError
from rdzv.protocol.framing import Reply
from rdzv.protocol.messages import NO_JOB, MemberSpec
from rendezvous.core.alarms import Alarm
from rendezvous.core.batch import Notice, Path
from rendezvous.core.causes import Cause, closed_with_parent
from rendezvous.core.context import Context
from rendezvous.core.generation import Generation
from rendezvous.core.kept_replies import KeptReplies
from rendezvous.core.launches import Launches
from rendezvous.core.limits import ENTRY_BYTES, Account
from rendezvous.core.meetings import Meetings
from rendezvous.core.membership import Membership
from rendezvous.core.sessions import Session
from rendezvous.core.store_requests import StoreRequests

OUTCOME_SECONDS = 600.0
HISTORY_LENGTH = 100
_RETIRED_NAMES_MAX = 65_536
_JOB_BYTES = 4096


class Job:
    """A job that a client named, or the child job of the workers that one generation's agents started."""

    def __init__(
        self, context: Context, name: str, last_generation: int, parent: Job | None = None, parent_generation: int = 0
    ) -> None:
        self.context = context
        self.name = name
        self.parent = parent
        self.parent_generation = parent_generation
        self.children: dict[int, Job] = {}
        self.path: Path
        if parent is None:
            self.title, self.path = f"job {name!r}", ("job", name)
            self.account = Account(context.account, self.title, "max_job_bytes", context.limits.max_job_bytes)
        else:
            self.title, self.path = _child_title(name), (*parent.path, "child", parent_generation)
            self.account = Account(parent.account)
        self.waits = Account(self.account)
        self.lanes = Account(self.account, excused=self.waits)
        self.store = StoreRequests(context, (*self.path, "store"), self.account, self.waits)
        self.replies = KeptReplies(context, (*self.path, "reply"), self.account)
        self.sessions: dict[Session, None] = {}
        self.used_at = context.now  # when a session last ended that did more than look
        self.last_generation = last_generation
        self.history: dict[int, Reply] = {}  # how the latest generations ended
        self.outcome: Reply | None = None
        self.meetings = Meetings(context)
        self.launches = Launches(context, (*self.path, "launch"), self.account)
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

    @property
    def is_empty(self) -> bool:
        return not self.store.store and not self.history and self.outcome is None

    @property
    def is_known(self) -> bool:
        """Any session makes its job, also one that came only to look."""
        return self.name != NO_JOB and not (self.is_empty and all(session.only_looks for session in self.sessions))

    @property
    def outcome_for_good(self) -> Reply | None:
        """No join starts a workers' job afresh once its agents' generation is over."""
        return self.outcome if self.parent is not None and self.parent.ending_of(self.parent_generation) else None

    @property
    def is_in_use(self) -> bool:
        """Whether closing it would end or free anything."""
        membership = self.membership
        return bool(membership.terms or membership.onlookers or self.meetings.open or self.store.is_in_use)

    @property
    def session_count(self) -> int:
        return sum(len(job.sessions) for job in self.with_children())

    def with_children(self) -> list[Job]:
        return [self, *self.children.values()]

    def log(self, event: str, text: str, level: int = logging.INFO) -> None:
        self.context.batch.notices.append(Notice(f"{self.title}: {text}", level, event, self.name))

    def next_generation(self) -> int:
        """Workers start at their agents' number and share their counter, so that they can fence writes by it."""
        if self.parent is not None and not self.last_generation:
            self.last_generation = self.parent_generation
        elif self.parent is not None:
            self.last_generation = self.parent.next_generation()
        else:
            self.last_generation += 1
        self.outcome = None
        self.save()
        return self.last_generation

    def record_ending(self, generation: Generation, ending: Reply) -> None:
        self.remember(generation.number, ending)
        if child := self.children.get(generation.number):
            child.membership.end_with_parent(ending)
            child.drop_if_orphaned()

    def tell_parent(self, cause: Cause | None, culprit: MemberSpec | None = None, final: bool = False) -> None:
        """A failure among the workers is one of their agents' too. With no cause, they have formed a new group."""
        agents = self.parent.membership.generation if self.parent else None
        if agents is None or agents.number != self.parent_generation or agents.ended:
            return
        if cause is None or culprit is None:
            agents.suspect(None)
        elif cause.spends_restart or final:
            cause = cause._replace(rank=agents.agent_of(culprit), reason=f"worker {cause.rank}: {cause.reason}")
            if final or cause.kind == "died":
                agents.report(cause, final)
            else:
                agents.suspect(cause)

    def newcomer_refused(self, error: LimitError) -> None:
        """Those who wait for more to come would otherwise time out, with no word of the limit."""
        self.membership.newcomer_refused(error)
        self.meetings.fail_all(Reply.of_error(LimitError(f"a newcomer to {self.title} was refused: {error}")))

    def remember(self, number: int, ending: Reply) -> None:
        self.history[number] = ending
        self.account.adjust(_weight(ending))
        self.context.save((*self.path, "ending", number), (ending.payload,))
        if len(self.history) > HISTORY_LENGTH:
            oldest = next(iter(self.history))
            self.account.adjust(-_weight(self.history.pop(oldest)))
            self.context.drop((*self.path, "ending", oldest))

    def failures(self) -> Reply:
        failed = [ending for ending in self.history.values() if ending.payload[0] == "GroupFailed"]
        return Reply("ok", [ending.payload for ending in failed], sum(map(_weight, failed)))

    def child(self, generation: int) -> Job:
        if generation not in self.children:
            self.children[generation] = Job(self.context, self.name, 0, self, generation)
            self.children[generation].save()
        return self.children[generation]

    def drop_if_orphaned(self) -> None:
        """A child job goes once its parent's generation and its own sessions have."""
        parent = self.parent
        if parent is not None and not self.sessions and parent.ending_of(self.parent_generation):
            del parent.children[self.parent_generation]
            self.launches.forget()
            self.account.clear()
            self.context.drop(self.path)

    def ending_of(self, number: int) -> Reply | None:
        """How one of this job's generations ended, or None while it has not."""
        current = self.membership.generation
        if number in self.history or (current is not None and current.number == number):
            return self.history.get(number)
        forgotten = GroupFailed(f"generation {number} of {self.title} ended too long ago to say why", generation=number)
        return Reply.of_error(forgotten)

    def close(self, outcome: Reply) -> None:
        self.outcome = outcome
        self.save()
        self.store.clear(outcome)
        self.meetings.fail_all(outcome)
        self.launches.job_closed(outcome)
        if self.parent is None:
            self.context.tally.jobs_closed["failed" if outcome.payload[2]["failed"] else "finished"] += 1
        for session in self.sessions:
            if session.applied and session.outcome is None:
                session.outcome = outcome
                self.replies.hold(outcome)
                if self.context.keeps_rows:
                    session.save()


def _child_title(name: str) -> str:
    return f"the workers' job of {name!r}"


def _weight(ending: Reply) -> int:
    _, message, details = ending.payload
    return ENTRY_BYTES + len(message) + len(details["reason"]) + len(details["detail"])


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
        self.set_aside: set[str] = set()  # the names under which rows lie that could not be restored

    def open(self, name: str, even_if_full: bool = False) -> Job:
        job = self.by_name.get(name)
        if job is None:
            if name != NO_JOB and not even_if_full:  # a full server must still say who has filled it
                self._context.account.check_room(_JOB_BYTES)
            if name in self.retired:
                self._context.drop(("retired", name))
            job = self.add(name, self.retired.pop(name, self.generation_floor))
        elif alarm := self._drop_alarms.pop(job, None):
            self._context.alarms.cancel(alarm)
        return job

    def add(self, name: str, last_generation: int) -> Job:
        self._context.account.adjust(_JOB_BYTES)
        job = self.by_name[name] = Job(self._context, name, last_generation)
        job.save()
        return job

    def open_child(self, name: str, generation: int) -> Job:
        parent = self.by_name.get(name)
        if parent is None or generation > parent.last_generation:
            raise JobClosed(f"job {name!r} has no generation {generation} on this server, and so no workers", True)
        if ending := parent.ending_of(generation):
            raise closed_with_parent(_child_title(name), ending)
        return parent.child(generation)

    def drop_set_aside(self, name: str) -> None:
        self.set_aside.discard(name)
        self._context.drop(("aside", name))

    def drop_when_idle(self, job: Job) -> None:
        job.drop_if_orphaned()
        job = job.parent or job
        if job.sessions or job.children:
            return
        idle_seconds = self._context.limits.idle_job_seconds
        if job.is_empty:
            self._drop(job)
            return
        if not job.store.store and job.outcome is not None:
            idle_seconds = min(idle_seconds, OUTCOME_SECONDS)
        if idle_seconds < math.inf:
            alarm = self._drop_alarms[job] = Alarm(partial(self._drop, job))
            self._context.alarms.set(alarm, job.used_at + idle_seconds)

    def _drop(self, job: Job) -> None:
        context = self._context
        del self.by_name[job.name]
        self._drop_alarms.pop(job, None)
        job.launches.forget()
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
