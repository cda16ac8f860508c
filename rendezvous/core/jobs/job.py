"""A job's life: it numbers its generations, restarts after a failure while it may, and closes with an outcome.

This is what a named job (named_job.py) and the job of its agents' workers (workers_job.py) have in common.
"""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable

from rdzv.protocol.errors import Conflict, GroupFailed, JobClosed, LimitError
from rdzv.protocol.messages import NO_JOB, Fault, Launch, MemberSpec, Policy
from rendezvous.core.base.context import Context, JobScope
from rendezvous.core.base.limits import Account
from rendezvous.core.base.requests import OK, Reply, Request, WaitList
from rendezvous.core.base.wording import quote
from rendezvous.core.jobs.hangs.watch import HangWatch
from rendezvous.core.jobs.launches import LaunchRecorder
from rendezvous.core.jobs.planned_stop import PlannedStop, StopRecorder
from rendezvous.core.jobs.records import History, HistoryRecorder, JobRecord
from rendezvous.core.jobs.restart_rules import NO_RESTARTS, RestartRecorder, RestartRules
from rendezvous.core.kv.service import KeyValueService
from rendezvous.core.kv.store import StoreRecorder
from rendezvous.core.membership.causes import Cause
from rendezvous.core.membership.generation import Ending, Generation, GenerationRecorder, Lateness, Member, ended_event
from rendezvous.core.membership.join_queue import Candidate
from rendezvous.core.membership.membership import Membership
from rendezvous.core.membership.standing import Standing, StandingRecorder
from rendezvous.core.sessions.session import LaneRequest, Participants, Session, SessionRecorder, SessionScope
from rendezvous.core.sync.standalone import StandaloneBarriers

JOB_STATES = ("forming", "running", "failing", "recovering", "finished", "failed", "stopped", "idle")


class JobRecorder:
    store, sessions, generation = StoreRecorder(), SessionRecorder(), GenerationRecorder()
    history, launch = HistoryRecorder(), LaunchRecorder()
    restarts, standing, stop = RestartRecorder(), StandingRecorder(), StopRecorder()

    def changed(self) -> None: ...
    def dropped(self) -> None: ...


class Job(JobScope):
    root: Job
    # Only a named job ever has these. They cover its workers too.
    watch: HangWatch | None = None  # of the generation, until that ends
    planned_stop: PlannedStop | None = None

    def __init__(
        self, context: Context, recorder_for: Callable[[Job], JobRecorder], name: str, title: str, account: Account
    ) -> None:
        super().__init__(context, name, title, account)
        self.last_generation = self.restarts = 0
        self.outcome: JobClosed | None = None  # from its closing until a new generation is sealed
        self.used_at = context.now  # when its last session ended; those that only read the status do not count

        recorder = self.recorder = recorder_for(self)
        self.sessions: dict[Session, None] = {}
        self.session_scope = SessionScope(self, recorder.sessions)
        self.viewers: set[Session] = set()  # the sessions whose last request was for the status
        self.participants = Participants(self.session_scope)
        self.standing = Standing(self, recorder.standing, self._present_hosts)
        self.membership = Membership(self, self, self.standing)
        self.restart_rules = RestartRules(context, recorder.restarts)
        self.kv = KeyValueService(self, recorder.store)
        self.history = History(self.account, recorder.history)
        self.standalone_barriers = StandaloneBarriers(context)
        self.lateness = Lateness()
        self.member_list_waits = WaitList(f"for {self.title} to have a live generation")

    @property
    def state(self) -> str:
        if (generation := self.membership.generation) is not None:
            return "running" if generation.live else "recovering" if generation.ended else "failing"
        if self.membership.is_paused:
            return "recovering"
        if self.membership.job_spec is not None:
            return "forming"
        if self.outcome is not None:
            return "failed" if self.outcome.failed else "finished"
        return "idle"

    @property
    def is_empty(self) -> bool:
        return not self.kv.store and not self.history.endings and self.outcome is None and not self.standing.cordoned

    @property
    def is_known(self) -> bool:
        """Every session makes its job, so one that only viewers have named is not shown."""
        return self.name != NO_JOB and not (self.is_empty and len(self.viewers) == len(self.sessions))

    @property
    def is_in_use(self) -> bool:
        """Whether closing it would end or free anything."""
        has_waits = self.member_list_waits.requests or self.standalone_barriers.open or self.membership.is_paused
        return bool(self.membership.job_spec or self.membership.queue.cordoned or has_waits or self.kv.is_in_use)

    @property
    def session_count(self) -> int:
        return len(self.sessions)

    @property
    def launch_ids(self) -> list[str]:
        return []

    @property
    def workers_job(self) -> Job | None:
        return None

    @property
    def record(self) -> JobRecord | None:
        return None

    @property
    def policy(self) -> Policy:
        return self.restart_rules.policy

    @property
    def own_store(self) -> KeyValueService:
        """The store that outlives generations, for a request. Its keys must not vanish with another job's agent."""
        if self.context.agent and not self.root.serving_agent and self.root.membership.of_agents:
            raise Conflict(
                f"{self.title} cannot keep keys on this server, which runs in another job's agent and ends with that "
                "job: give each job a port of its own, or run rdzv-server"
            )
        return self.kv

    def _present_hosts(self) -> Iterable[MemberSpec]:
        seated, waiting = self.membership.seats.by_name.values(), self.membership.queue.by_session.values()
        return [each.spec for each in seated] + [each.spec for each in waiting]

    def ending_of(self, number: int) -> Ending | None:
        """How one of this job's generations ended, or None while it has not."""
        current, endings = self.membership.generation, self.history.endings
        if number in endings or (current is not None and current.number == number):
            return endings.get(number)
        return GroupFailed(f"generation {number} of {self.title} ended too long ago to say why", generation=number)

    def settle(self) -> None:
        membership = self.membership
        if membership.is_deserted and membership.generation is not None:
            membership.generation.announce()  # which may close the job
        if membership.is_deserted:
            shortfall = membership.describe_shortfall()
            membership.reset()
            self._deserted(shortfall)
        membership.settle()

    # Requests, and what happens to sessions

    def join(self, candidate: Candidate, fault: Fault | None) -> None:
        session, generation = candidate.session, self.membership.generation
        if generation is not None and generation.is_last and session in self.membership.seats.by_session:
            assert generation.cause is not None  # The job fails only now, since all of its hosts may be leaving.
            self.fail(generation.cause.describe(generation.members[generation.cause.rank].spec), "", NO_RESTARTS)
        if kept := self.participants.kept_outcomes.get(session):
            candidate.request.answer(kept)
        else:
            self._join(candidate, fault)

    @abstractmethod
    def _join(self, candidate: Candidate, fault: Fault | None) -> None:
        """Unless it has a reason not to, it calls `_enqueue`."""

    def _enqueue(self, candidate: Candidate, fault: Fault | None) -> None:
        """The join of a member ends that member's generation."""
        self.membership.check_join(candidate)
        self.participants.add(session := candidate.session)
        self.standing.unfit.pop(session, None)
        if (member := self.membership.seats.by_session.get(session)) is not None:
            member.report(fault or Fault("resize"))
        self.membership.join(candidate)

    def list_members(self, request: Request) -> None:
        """For a client that has not joined. It waits for a live generation."""
        if (generation := self.membership.generation) is not None and generation.live:
            generation.list_members(request)
        else:
            self.member_list_waits.add(request)

    def abort(self, member: Member, fault: Fault, final: bool) -> None:
        if not member.generation.ended:
            member.report(fault, final)
        elif final:
            cause = Cause.of(member.rank, fault, self.context.now)
            self._pass_on(cause, member.spec, final)
            self.fail(cause.describe(member.spec), fault.detail)

    def abort_from_outside(self, reason: str) -> None:
        text, generation = f"an operator aborted it{': ' * bool(reason)}{reason}", self.membership.generation
        if generation is not None and generation.live:
            message = f"generation {generation.number} of {self.title} ended: {text}"
            self._end(generation, GroupFailed(message, kind="aborted", reason=text, generation=generation.number))
            self.context.counters.generations_failed["aborted"] += self.root is self
        elif generation is not None:
            generation.announce()  # it keeps its first cause, which may close the job by itself
        if self.is_in_use:
            self.fail(text, "")

    def reconnected(self, session: Session) -> None:
        """Repeat the events that the session may have missed."""
        for number in self.participants.generations.get(session, ()):
            if ending := self.ending_of(number):
                session.send(ended_event(number, ending))
        self.membership.heard_from(session)
        if (member := self.membership.seats.by_session.get(session)) is not None and not member.generation.ended:
            session.send(member.generation.waiting_event())
            member.generation.accounted_for(member)
        if self.root.planned_stop is not None:
            self.root.planned_stop.reconnected(session)

    def member_died(self, session: Session, reason: str, at: float) -> None:
        if (member := self.membership.seats.by_session.get(session)) is None:
            return
        if member.generation.has_finished(member):
            self.member_left(session, None, reason)
            return
        known = member.generation.cause
        if known is None or (known.rank, known.kind) != (member.rank, "aborted"):  # an exit after an abort is no news
            member.generation.report(Cause(member.rank, "died", reason, at))
        self.membership.release(session)
        member.generation.announce()  # no later report can outrank a death

    def member_left(self, session: Session, fault: Fault | None, reason: str = "") -> None:
        """With no fault, it has left for `reason`, which ends nothing once it has arrived in the exit barrier."""
        if (member := self.membership.seats.by_session.get(session)) is None:
            return
        generation = member.generation
        if fault is not None or not generation.rounds.is_closing(member.rank):
            member.report(fault or Fault("left", reason))
        self.membership.release(session)
        if not self.membership.seats.by_name:
            generation.announce()
        generation.accounted_for(member)

    def remove_session(self, session: Session, fault: Fault | None, reason: str) -> None:
        del self.sessions[session]
        self.participants.remove(session)
        self.standing.unfit.pop(session, None)
        self.member_left(session, fault, reason)
        if session in self.viewers:
            self.viewers.remove(session)
        else:
            self.root.used_at = self.context.now

    def newcomer_refused(self, error: LimitError) -> None:
        """Those who wait for more to come would otherwise time out, with no word of the limit."""
        self.membership.newcomer_refused(error)
        refusal = LimitError(f"a newcomer to {self.title} was refused: {error}")
        self.standalone_barriers.fail_all(Reply.of_error(refusal))

    # A generation begins

    def first_member_came(self, policy: Policy | None) -> None:
        self.restart_rules.set_policy(policy or Policy())

    def forms_anew(self, sessions: Iterable[Session]) -> None:
        """Before a generation that follows none. One who had a seat before all seats were lost carries the job on."""
        if not self._goes_on(sessions):
            self._begin_afresh()

    def _begin_afresh(self) -> None:
        self.restarts = 0
        self.restart_rules.start_afresh()

    def _goes_on(self, sessions: Iterable[Session]) -> bool:
        return any(map(self.participants.generations.get, sessions))

    def pause_seconds_for(self, session: Session) -> float:
        """What is left of the backoff, for a member that returns to a job that has had no members meanwhile."""
        return self.restart_rules.pause_seconds_left if self._goes_on([session]) else 0

    def leave_cordoned_hosts(self) -> None:
        """For cordons that the server has only now learned of."""
        generation = self.membership.generation
        if generation is not None and generation.live and self.planned_stop is None and self.standing.cordoned:
            for member in filter(lambda each: self.standing.is_cordoned(each.spec), generation.members):
                generation.report(Cause(-1, "resize", f"an operator cordoned {member.spec.host}", self.context.now))

    def is_stranger(self, launch: Launch) -> bool:
        return False

    def describe_inheritance(self) -> str:
        return ""

    @abstractmethod
    def next_number(self) -> int: ...

    def take_number(self) -> int:
        self.last_generation, self.outcome = self.next_number(), None
        self.recorder.changed()
        return self.last_generation

    def new_generation(self, number: int, size: int) -> Generation:
        generation = Generation(self, self, self.recorder.generation, number, size)
        self.session_scope.lanes_account.reserve = generation.reserve
        return generation

    def generation_sealed(self, generation: Generation, launches: Iterable[Launch]) -> None:
        self.recorder.changed()
        self.participants.sealed(generation.number, self.membership.seats.by_session)
        for request in self.member_list_waits.take_all():
            generation.list_members(request)
        self.lateness.keep_only(self.membership.seats.by_name)
        self.context.counters.generations_sealed += self.root is self  # The workers' own is the same generation.

    # A generation ends

    def is_reviewing(self, cause: Cause) -> bool:
        return self.watch is not None and self.watch.is_reviewing(cause)

    def generation_failed(self, generation: Generation, cause: Cause) -> None:
        assert self.membership.job_spec is not None
        culprit, max_restarts = generation.members[cause.rank].spec, self.membership.job_spec.max_restarts
        told = cause.with_others(generation.gone, self.membership.seats.silent_ranks(), culprit.is_agent)
        why_shared = self.standing.judge(generation, cause, self._new_work_seconds()) if cause.spends_restart else ""
        told = told.shared(why_shared, culprit) if why_shared else told
        generation.is_last = self._is_restart_unasked(generation, cause)
        self._end(generation, error := told.as_error(self.title, generation.number, culprit))
        self.context.counters.generations_failed[cause.kind] += self.root is self
        quoted = told._replace(reason=told.reason and quote(told.reason)).describe(culprit)
        level = logging.WARNING if cause.spends_restart else logging.INFO
        self.log("generation_ended", f"generation {generation.number} ended: {quoted}", level)
        self._pass_on(cause, culprit, generation.closes_job)
        self.restarts += cause.spends_restart
        self.recorder.changed()
        rules = self.restart_rules
        if cause.spends_restart:
            rules.note_failure(generation.number, told.describe(culprit))
        if generation.closes_job:
            self.fail(told.describe(culprit), cause.detail, exit_code=generation.exit_code, host=error.host)
        elif when := rules.why_spent(self.restarts, max_restarts, culprit.is_agent):
            self.fail(told.describe(culprit), cause.detail, when, host=error.host)
        else:
            text = str(error) + ", and the job is over, since no restarts were asked for" * generation.is_last
            self.tell("job_failed" if generation.is_last else "generation_ended", text, cause.detail, error.host)
            if cause.spends_restart and not why_shared:
                spares = (each.spec for each in self.membership.queue.by_name.values())
                self.standing.note_failure(generation, cause, spares if rules.policy.bench_hosts else None)
            self.membership.await_rejoins(rules.pause_seconds * cause.spends_restart)

    def _new_work_seconds(self) -> float:
        if self.record is None or (run := self.record.run).resumed_at is None:
            return 0
        return run.ledger.seconds_of_new_work(run.resumed_at, self.context.unix_time(), run.steps)

    def _is_restart_unasked(self, generation: Generation, cause: Cause) -> bool:
        """A host that leaves spends no restart. But a script that cannot resume must not start over when it is back."""
        job_spec, has_saved = self.membership.job_spec, self.planned_stop and self.planned_stop.stopped_at is not None
        is_rigid = job_spec is not None and job_spec.is_rigid
        return is_rigid and generation.of_agents and cause.kind == "left" and not (has_saved or self.membership.queue)

    def generation_finished(self, generation: Generation, closers: list[LaneRequest]) -> None:
        if self.planned_stop is not None and self.planned_stop.is_taken:
            self.planned_stop.end_generation()
            generation.announce()
            return
        outcome = JobClosed(f"{self.title} has finished")
        self.tell("job_finished", str(outcome))  # An agent reads nothing after its answer.
        listeners = {request.session for request in closers if request.listening}
        for request in closers:
            request.answer(OK)
        self._end(generation, outcome, already_told=listeners)
        self.log("job_finished", f"finished in generation {generation.number}")
        self.close(outcome)

    def _end(self, generation: Generation, ending: Ending, already_told: Collection[Session] = ()) -> None:
        self.history.add(generation.number, ending)
        generation.end(ending, already_told)

    def _pass_on(self, cause: Cause, culprit: MemberSpec, final: bool) -> None:
        """To any other job that shares this one's failures."""

    # The job ends

    def close(self, outcome: JobClosed) -> None:
        reply = Reply.of_error(outcome)
        self.outcome, self.restarts = outcome, 0
        self.restart_rules.start_afresh()
        self.participants.job_closed(reply)
        self.membership.job_closed(self.participants.kept_outcomes)
        self._forget_members()
        self.standing.forget("benched", "cleared")
        for request in self.member_list_waits.take_all():
            request.commit(reply)  # kept, or a retry would wait for the next job of this name
        self.kv.clear(reply)
        self.standalone_barriers.fail_all(reply)

    def fail(self, reason: str, detail: str, when: str = "", exit_code: int | None = None, host: str = "") -> None:
        self.log("job_failed", f"failed{when}: {quote(reason)}", logging.WARNING)
        if self.restarts:
            reason += self.restart_rules.describe_first_failure(self.last_generation)
        outcome = JobClosed(f"{self.title} failed{when}: {reason}", True, reason, detail, exit_code)
        self.tell("job_failed", str(outcome), detail, host)
        self.close(outcome)

    def free(self) -> None:
        """A job's parts refer to each other. So what may be large goes now, and does not wait for the collector."""
        self.kv.store.clear()
        self.history.endings.clear()
        self.standing.forget("benched", "cleared")
        self.account.clear()
        self.recorder.dropped()

    def _deserted(self, shortfall: str) -> None:
        """All members have gone, so the next launch starts the job afresh. Its own store stays.

        `shortfall` says who came, if they have given up waiting for more.
        """
        self._forget_members()

    def _forget_members(self) -> None:
        self.session_scope.lanes_account.reserve = 0
        self.lateness.keep_only(())
        self.recorder.changed()
