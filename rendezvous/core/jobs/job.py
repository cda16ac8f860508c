"""A job's life: it numbers its generations, restarts after a failure while it may, and closes with an outcome."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable
from functools import partial

from rdzv.protocol.errors import Conflict, FailureKind, GroupFailed, InvalidRequest, JobClosed, LimitError, StateLost
from rdzv.protocol.messages import NO_JOB, OWN_KEYS, Claim, Launch, MemberSpec, Policy
from rendezvous.core.base.context import Context, JobScope
from rendezvous.core.base.pacing import paced
from rendezvous.core.base.requests import OK, Reply, Request, WaitList
from rendezvous.core.base.wording import counted, quote
from rendezvous.core.jobs.hangs.watch import HangWatch
from rendezvous.core.jobs.history import History, HistoryRecorder
from rendezvous.core.jobs.launches import AgentJoin, Launches, LaunchRecorder
from rendezvous.core.jobs.participants import Participants
from rendezvous.core.jobs.planned_stop import PlannedStop, StopRecorder
from rendezvous.core.jobs.reclaims import Claimant, Reclaims, superseded
from rendezvous.core.jobs.records import Records
from rendezvous.core.jobs.restart_rules import NO_RESTARTS, RestartRecorder, RestartRules
from rendezvous.core.jobs.standing import Standing, StandingRecorder
from rendezvous.core.kv.service import KeyValueService
from rendezvous.core.kv.store import StoreRecorder
from rendezvous.core.membership.causes import Cause
from rendezvous.core.membership.generation import Ending, Generation, GenerationRecorder, Member, ended_event
from rendezvous.core.membership.join_queue import Application
from rendezvous.core.membership.lateness import Lateness
from rendezvous.core.membership.membership import Membership
from rendezvous.core.sessions.session import LaneRequest, Session, SessionRecorder, SessionScope
from rendezvous.core.sync.standalone import StandaloneBarriers

JOB_STATES = ("forming", "running", "failing", "recovering", "finished", "failed", "idle")


class JobRecorder:
    store, sessions, generation = StoreRecorder(), SessionRecorder(), GenerationRecorder()
    history, launch = HistoryRecorder(), LaunchRecorder()
    restarts, standing, stop = RestartRecorder(), StandingRecorder(), StopRecorder()

    def changed(self) -> None: ...
    def dropped(self) -> None: ...


class Job(JobScope):
    """A job that a client named, or a *workers' job*: a child, for the workers of one generation's agents."""

    def __init__(
        self,
        context: Context,
        recorder_for: Callable[[Job], JobRecorder],
        records: Records,
        name: str,
        parent: Job | None = None,
        parent_generation: int = 0,
    ) -> None:
        super().__init__(context, name, parent, parent_generation)
        self.parent = parent
        self.children: dict[int, Job] = {}  # by the generation of their agents
        self.last_generation = self.restarts = 0
        self.outcome: JobClosed | None = None  # from its closing until a new generation is sealed
        self.used_at = context.now  # when its last session ended; those that only read the status do not count

        recorder = self.recorder = recorder_for(self)
        self.sessions: dict[Session, None] = {}
        self.session_scope = SessionScope(self, recorder.sessions)
        self.viewers: set[Session] = set()  # the sessions whose last request was for the status
        self.participants = Participants(self.session_scope)
        self.standing = Standing(self, recorder.standing)
        self.membership = Membership(self, self, self.standing)
        self.restart_rules = RestartRules(context, recorder.restarts)
        self.planned_stop: PlannedStop | None = None
        self.kv = KeyValueService(self, recorder.store)
        self.history = History(self.account, recorder.history)
        self.launches = Launches(self, recorder.launch)
        self.reclaims = Reclaims(self, self)
        self.standalone_barriers = StandaloneBarriers(context)
        self.lateness = Lateness()
        self.records = records
        self.watch: HangWatch | None = None  # of the generation, until that ends; a workers' job has its parent's
        self.member_list_waits = WaitList(f"for {self.title} to have a live generation")

    @property
    def state(self) -> str:
        if (generation := self.membership.generation) is not None:
            return "running" if generation.live else "recovering" if generation.ended else "failing"
        if self.reclaims.by_session:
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
        has_waits = self.member_list_waits.requests or self.standalone_barriers.open or self.reclaims.by_session
        return bool(self.membership.job_spec or self.membership.queue.cordoned or has_waits or self.kv.is_in_use)

    @property
    def is_orphan(self) -> bool:
        """Whether it is a workers' job whose agents' generation has ended."""
        return self.parent is not None and self.parent.ending_of(self.parent_generation) is not None

    @property
    def session_count(self) -> int:
        return sum(len(job.sessions) for job in self.with_children())

    @property
    def workers_job(self) -> Job | None:
        """That of the current generation, if any of its workers uses rdzv."""
        generation = self.membership.generation
        return self.children.get(generation.number) if generation is not None and not generation.ended else None

    @property
    def workers_membership(self) -> Membership | None:
        meeting = self._meeting(self.watch is not None and self.watch.has_agents)
        return None if meeting is None else meeting.membership

    @property
    def policy(self) -> Policy:
        return self.restart_rules.policy

    @property
    def own_store(self) -> KeyValueService:
        """The store that outlives generations, for a request. Its keys must not vanish with another job's agent."""
        if self.context.host_job not in (None, self.name) and (self.parent or self).membership.of_agents:
            raise Conflict(
                f"{self.title} cannot keep keys on this server, which runs in another job's agent and ends with that "
                "job: give each job a port of its own, or run rdzv-server"
            )
        return self.kv

    def with_children(self) -> list[Job]:
        return [self, *self.children.values()]

    def ending_of(self, number: int) -> Ending | None:
        """How one of this job's generations ended, or None while it has not."""
        current, endings = self.membership.generation, self.history.endings
        if number in endings or (current is not None and current.number == number):
            return endings.get(number)
        return GroupFailed(f"generation {number} of {self.title} ended too long ago to say why", generation=number)

    # Requests, and what happens to sessions

    def join(self, request: LaneRequest, application: Application, reason: str | None) -> None:
        session, generation = request.session, self.membership.generation
        if generation is not None and generation.is_last and session in self.membership.seats.by_session:
            assert generation.cause is not None  # The job fails only now, since all of its hosts may be leaving.
            self.fail(generation.cause.describe(generation.members[generation.cause.rank].spec), "", NO_RESTARTS)
        if kept := self.participants.kept_outcomes.get(session):
            request.answer(kept)
        elif self.outcome is not None and self.is_orphan:  # any other closed job starts afresh
            request.answer(Reply.of_error(self.outcome))
        elif session in self.reclaims.by_session:
            raise Conflict("this member is already waiting to join")
        elif self.launches.late_reply is not None and application.launch is not None:
            join = partial(self.join, request, application, reason)
            self.launches.arrive_after_end(AgentJoin(request, application.launch, application.job_spec.largest, join))
        else:
            if self.launches.late_reply is not None:  # this join opens the job again
                self.launches.forget()
            self.membership.check_join(session, application.job_spec, application.spec)
            self.participants.add(session)
            if self.standing.unfit:
                self.standing.unfit.pop(session, None)
            self.membership.join(request, application, reason)
            if self.parent is not None:  # a spare's join is no move, but a worker's is
                self.parent.moved_at = self.context.now
            if self.reclaims.by_session:
                self.reclaims.resume_if_complete()

    def reclaim(self, claimant: Claimant) -> None:
        """A server that still has its state forgets a session too, if that is away for long."""
        session, number = claimant.request.session, claimant.claim.generation
        if self.last_generation < number and self.launches.late_reply is not None:  # that was another launch's end
            self.launches.forget()
        if self.parent is not None or session in self.participants.generations:
            raise InvalidRequest("only an agent's new session can reclaim a seat")
        if self.membership.generation is None and self.last_generation < number:
            self.membership.check_join(session, claimant.job_spec, claimant.spec)
            self.reclaims.add(claimant)
        elif self.membership.job_spec is None:
            lost = StateLost(f"{self.title} ended while this member was away, too long ago to say how")
            claimant.request.answer(Reply.of_error(self.outcome or lost))
        else:
            self.last_generation = max(self.last_generation, number)
            self.recorder.changed()
            claimant.request.answer(Reply.of_error(superseded(self, claimant.claim)))

    def reclaim_spare(self, request: LaneRequest) -> None:
        """A spare joins again only once the members are back. Otherwise it might run the job in their place."""
        if self.outcome is not None and self.membership.job_spec is None:
            request.answer(Reply.of_error(self.outcome))
            return
        self.participants.add(request.session)  # so that its join gets the outcome, if the job closes first
        if self.membership.generation is None:
            self.reclaims.add_spare(request)
        else:
            request.answer(OK)

    def list_members(self, request: Request) -> None:
        """For a client that has not joined. It waits for a live generation."""
        if (generation := self.membership.generation) is not None and generation.live:
            generation.list_members(request)
        else:
            self.member_list_waits.add(request)

    def abort(self, member: Member, kind: FailureKind, reason: str, detail: str, final: bool) -> None:
        cause = Cause(member.rank, kind, reason, self.context.now, detail)
        if not member.generation.ended:
            member.generation.report(cause, final)
        elif final:
            self._tell_parent(cause, member.spec, final)
            self.fail(cause.describe(member.spec), detail)

    def abort_from_outside(self, reason: str) -> None:
        text, generation = f"an operator aborted it{': ' * bool(reason)}{reason}", self.membership.generation
        if generation is not None and generation.live:
            message = f"generation {generation.number} of {self.title} ended: {text}"
            self._end(generation, GroupFailed(message, kind="aborted", reason=text, generation=generation.number))
            self.context.counters.generations_failed["aborted"] += 1
        elif generation is not None:
            generation.announce()  # it keeps its first cause, which may close the job by itself
        if self.is_in_use:
            self.fail(text, "")

    def reconnected(self, session: Session) -> None:
        """Repeat the events that the session may have missed."""
        for number in self.participants.generations.get(session, ()):
            if ending := self.ending_of(number):
                session.send(ended_event(number, ending))
        self.membership.reconnected(session)
        if (stop := (self.parent or self).planned_stop) is not None:
            stop.reconnected(session)

    def remove_session(self, session: Session, kind: FailureKind | None, reason: str) -> None:
        del self.sessions[session]
        self.participants.remove(session)
        self.standing.unfit.pop(session, None)
        self.membership.departed(session, kind, reason)
        if session in self.viewers:
            self.viewers.remove(session)
        else:
            (self.parent or self).used_at = self.context.now

    def newcomer_refused(self, error: LimitError) -> None:
        """Those who wait for more to come would otherwise time out, with no word of the limit."""
        self.membership.newcomer_refused(error)
        refusal = LimitError(f"a newcomer to {self.title} was refused: {error}")
        self.standalone_barriers.fail_all(Reply.of_error(refusal))

    # A generation begins

    def first_member_came(self, policy: Policy | None) -> None:
        self.restart_rules.start_afresh(policy or Policy())

    def is_stranger(self, launch: Launch) -> bool:
        return self.launches.is_stranger(launch)

    def describe_inheritance(self) -> str:
        store = self.kv.store
        keys = sum(not key.startswith(OWN_KEYS) for key in paced([*store.values, *store.queues]))
        text = f"the store of {self.title} has {counted(keys, 'key')} from before this launch"
        return f"{text}: to start without them, use another name, or `rdzv abort` first" if keys else ""

    def next_generation(self, size: int) -> Generation:
        return self.new_generation(self._next_number(), size)

    def resume_generation(self, claim: Claim, policy: Policy | None, claimants: Iterable[Claimant]) -> Generation:
        self.first_member_came(policy)
        for claimant in claimants:
            self.participants.add(claimant.request.session)
        self.last_generation, self.restarts, self.outcome = claim.generation, claim.restarts, None
        self.log("generation_resumed", f"generation {claim.generation} was formed again from its agents' claims")
        return self.new_generation(claim.generation, claim.size)

    def new_generation(self, number: int, size: int) -> Generation:
        generation = Generation(self, self, self.recorder.generation, number, size)
        self.session_scope.lanes_account.reserve = generation.reserve
        if self.parent is None:
            self.watch = HangWatch(generation, self._meeting)
        return generation

    def generation_sealed(self, generation: Generation, launches: Iterable[Launch]) -> None:
        self.recorder.changed()
        for launch in launches:
            self.launches.remember(*launch[:3])
        self.participants.sealed(generation.number, self.membership.seats.by_session)
        if agents := self._agents():
            agents.expect_worker_exit(None)
        for request in self.member_list_waits.take_all():
            generation.list_members(request)
        self.reclaims.release_spares()
        self.lateness.keep_only(self.membership.seats.by_name)
        self.context.counters.generations_sealed += 1
        if self.parent is None:
            self.records.generation_sealed(self.name, generation)

    def _meeting(self, has_agents: bool) -> Job | None:
        """The job whose members are the workers. Agents' own barriers and keys say nothing of those."""
        generation = self.membership.generation
        is_of_workers = not has_agents and generation is not None and generation.world_size == generation.size
        return self.workers_job or (self if is_of_workers else None)

    def _next_number(self) -> int:
        """Workers start at their agents' number and share their counter, so that they can fence writes by it."""
        if self.parent is None:
            self.last_generation += 1
        else:
            self.last_generation = self.parent._next_number() if self.last_generation else self.parent_generation
        self.outcome = None
        self.recorder.changed()
        return self.last_generation

    # A generation ends

    def is_reviewing(self, cause: Cause) -> bool:
        return self.watch is not None and self.watch.is_reviewing(cause)

    def generation_failed(self, generation: Generation, cause: Cause) -> None:
        assert self.membership.job_spec is not None
        culprit, max_restarts = generation.members[cause.rank].spec, self.membership.job_spec.max_restarts
        told = cause.with_others(generation.gone, self.membership.seats.silent_ranks(), culprit.is_agent)
        generation.is_last = self._is_restart_unasked(generation, cause)
        self._end(generation, told.as_error(self.title, generation.number, culprit))
        self.context.counters.generations_failed[cause.kind] += 1
        quoted = told._replace(reason=told.reason and quote(told.reason)).describe(culprit)
        level = logging.WARNING if cause.spends_restart else logging.INFO
        self.log("generation_ended", f"generation {generation.number} ended: {quoted}", level)
        self._tell_parent(cause, culprit, generation.closes_job)
        self.restarts += cause.spends_restart
        self.recorder.changed()
        rules = self.restart_rules
        if cause.spends_restart:
            rules.note_failure(generation.number, told.describe(culprit))
        if generation.closes_job:
            self.fail(told.describe(culprit), cause.detail, exit_code=generation.exit_code)
        elif when := rules.why_spent(self.restarts, max_restarts, culprit.is_agent):
            self.fail(told.describe(culprit), cause.detail, when)
        else:
            if cause.spends_restart and rules.policy.bench_hosts:
                spares = (each.spec for each in self.membership.queue.by_name.values())
                self.standing.note_failure(generation, cause, spares)
            self.membership.await_rejoins(rules.pause_seconds * cause.spends_restart)

    def _is_restart_unasked(self, generation: Generation, cause: Cause) -> bool:
        """A host that leaves spends no restart. But a script that cannot resume must not start over when it is back."""
        job_spec, has_saved = self.membership.job_spec, self.planned_stop and self.planned_stop.stopped_at is not None
        is_rigid = job_spec is not None and job_spec.max_restarts == 0 and job_spec.smallest == job_spec.largest
        return is_rigid and generation.of_agents and cause.kind == "left" and not (has_saved or self.membership.queue)

    def generation_finished(self, generation: Generation, closers: list[LaneRequest]) -> None:
        if self.planned_stop is not None and self.planned_stop.is_taken:
            self.planned_stop.end_generation()
            generation.announce()
            return
        outcome = JobClosed(f"{self.title} has finished")
        listeners = {request.session for request in paced(closers) if request.listening}
        for request in paced(closers):
            request.answer(OK)
        self._end(generation, outcome, already_told=listeners)
        self.log("job_finished", f"finished in generation {generation.number}")
        self.close(outcome)

    def _end(self, generation: Generation, ending: Ending, already_told: Collection[Session] = ()) -> None:
        self.history.add(generation.number, ending)
        if self.watch is not None:
            self.records.generation_ended(self.name, generation, ending, self.watch.final_hang)
            self._stop_watching(ending)
        if child := self.children.get(generation.number):  # the workers share their agents' end, and its cause
            if (workers := child.membership.generation) is not None and not workers.ended:
                child._end(workers, ending)
            child.close(closed_with_parent(child.title, ending))
            child.drop_if_unused_orphan()
        generation.end(ending, already_told)

    def _stop_watching(self, ending: Ending) -> None:
        if self.watch is not None:
            self.watch.stop(Reply.of_error(ending))
            self.watch = None
        if self.planned_stop is not None:
            self.planned_stop.close(Reply.of_error(ending))
            self.planned_stop = None

    def _agents(self) -> Generation | None:
        """For a workers' job: the generation of its agents, until that ends."""
        agents = self.parent.membership.generation if self.parent else None
        return agents if agents is not None and agents.number == self.parent_generation and not agents.ended else None

    def _tell_parent(self, cause: Cause, culprit: MemberSpec, final: bool) -> None:
        """A failure among the workers is one of their agents' too."""
        if (agents := self._agents()) and (cause.spends_restart or final):
            cause = cause._replace(rank=agents.agent_of(culprit), reason=f"rank {cause.rank}: {cause.reason}")
            if final or cause.kind == "died":
                agents.report(cause, final)
            else:
                agents.expect_worker_exit(cause)

    # The job ends

    def close(self, outcome: JobClosed) -> None:
        reply = Reply.of_error(outcome)
        self.outcome = outcome
        self.reclaims.refuse_all(outcome)
        self.reclaims.release_spares()
        candidates = list(self.membership.queue.by_session.values())
        if not outcome.failed and (others := self.launches.of_other_launches(candidates)):
            self.participants.keep_outcome([each.session for each in others], self.launches.second_launch_refusal())
        self.participants.job_closed(reply)
        self.membership.job_closed(self.participants.kept_outcomes)
        self._forget_members()
        self.standing.forget("benched", "cleared")
        for request in self.member_list_waits.take_all():
            request.commit(reply)  # kept, or a retry would wait for the next job of this name
        self.kv.clear(reply)
        self.standalone_barriers.fail_all(reply)
        self.launches.job_closed(outcome, candidates)
        if self.parent is None:
            self.context.counters.jobs_closed["failed" if outcome.failed else "finished"] += 1
            self.records.run_ended(self.name, outcome)

    def deserted(self) -> None:
        """All members have gone, so the next join starts the job afresh. Its own store stays."""
        self._forget_members()
        self.launches.job_deserted()
        if self.parent is None:
            self.records.run_ended(self.name, None)

    def drop_if_unused_orphan(self) -> None:
        if self.parent is not None and not self.sessions and self.is_orphan:
            del self.parent.children[self.parent_generation]
            self.free()

    def free(self) -> None:
        self.launches.forget()
        self.account.clear()
        self.recorder.dropped()

    def fail(self, reason: str, detail: str, when: str = "", exit_code: int | None = None) -> None:
        self.log("job_failed", f"failed{when}: {quote(reason)}", logging.WARNING)
        if self.restarts:
            reason += self.restart_rules.describe_first_failure(self.last_generation)
        self.close(JobClosed(f"{self.title} failed{when}: {reason}", True, reason, detail, exit_code))

    def _forget_members(self) -> None:
        self._stop_watching(JobClosed(f"{self.title} has no members any more"))
        self.restarts = self.session_scope.lanes_account.reserve = 0
        self.lateness.keep_only(())
        self.recorder.changed()


def closed_with_parent(title: str, parent_ending: Ending) -> JobClosed:
    return JobClosed(f"{title} is over: {parent_ending}", isinstance(parent_ending, GroupFailed), str(parent_ending))
