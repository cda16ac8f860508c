"""A job that a client has named. It keeps its launches apart, has a record, and is watched for hangs."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable
from functools import partial

from rdzv.protocol.errors import Conflict, GroupFailed, InvalidRequest, JobClosed, StateLost
from rdzv.protocol.messages import (
    DETAIL_LENGTH_MAX,
    OWN_KEYS,
    About,
    Claim,
    Fault,
    JobEvent,
    Launch,
    LogQuery,
    Policy,
    Steps,
)
from rdzv.protocol.snapshots import Mark
from rendezvous.core.base.context import Context
from rendezvous.core.base.limits import Account
from rendezvous.core.base.requests import OK, Reply, Request
from rendezvous.core.base.wording import counted, quote
from rendezvous.core.jobs.briefings import Briefings
from rendezvous.core.jobs.events import Events
from rendezvous.core.jobs.hangs.watch import HangWatch
from rendezvous.core.jobs.job import Job, JobRecorder
from rendezvous.core.jobs.launches import AgentJoin, Launches
from rendezvous.core.jobs.logs import Logs
from rendezvous.core.jobs.memory import Memory, Recall
from rendezvous.core.jobs.planned_stop import PlannedStop
from rendezvous.core.jobs.reclaims import Claimant, Reclaims, superseded
from rendezvous.core.jobs.records import JobRecord, Records
from rendezvous.core.jobs.snapshots.rounds import SnapshotRounds
from rendezvous.core.jobs.workers_job import WorkersJob
from rendezvous.core.membership.causes import Cause
from rendezvous.core.membership.generation import Ending, Generation, Member
from rendezvous.core.membership.join_queue import Candidate
from rendezvous.core.membership.membership import Membership
from rendezvous.core.membership.standing import is_same_host
from rendezvous.core.sessions.session import LaneRequest, Session

_LAUNCH_IDS_SHOWN = 16


class NamedJob(Job):
    def __init__(
        self, context: Context, recorder_for: Callable[[Job], JobRecorder], records: Records, name: str
    ) -> None:
        title = f"job {name!r}"
        account = Account(context.account, title, "max_job_bytes", context.limits.max_job_bytes)
        super().__init__(context, recorder_for, name, title, account)
        self.children: dict[int, WorkersJob] = {}  # by the generation of their agents
        self.launches = Launches(self, self.recorder.launch)
        self.briefings = Briefings(self)
        self.events, self.logs = Events(context), Logs(self)
        self._agents_at_end: dict[Session, str] = {}  # with their hosts, until they have left
        self._recall = Recall(self, records)
        self.reclaims = Reclaims(self, self._recall)
        self._claimed_number = 0  # the highest that a late member has had from another server
        self._is_claimed = False  # by a member whose session the server had forgotten
        self._records = records
        self._snapshots: SnapshotRounds | None = None  # of the generation, once an agent speaks of them
        self._snapshot_floor = Mark()

    @property
    def session_count(self) -> int:
        return sum(len(job.sessions) for job in self.with_children())

    @property
    def launch_ids(self) -> list[str]:
        return sorted(self.launches.launch_ids)[:_LAUNCH_IDS_SHOWN]

    @property
    def workers_job(self) -> WorkersJob | None:
        """That of the current generation, if any of its workers uses rdzv."""
        generation = self.membership.generation
        return self.children.get(generation.number) if generation is not None and not generation.ended else None

    @property
    def workers_membership(self) -> Membership | None:
        """Only a member with one slot is a worker that could be asked for its step."""
        meeting, generation = (
            self._meeting(self.watch is not None and self.watch.has_agents),
            self.membership.generation,
        )
        has_slots = meeting is self and generation is not None and generation.world_size > generation.size
        return None if meeting is None or has_slots else meeting.membership

    @property
    def record(self) -> JobRecord | None:
        return self._records.by_name.get(self.name)

    def with_children(self) -> list[Job]:
        return [self, *self.children.values()]

    def settle(self) -> None:
        super().settle()
        self.briefings.settle()
        self.events.settle()
        for child in [each for each in self.children.values() if not each.sessions and each.is_orphan]:
            self.children.pop(child.parent_generation).free()

    # Requests

    def _join(self, candidate: Candidate, fault: Fault | None) -> None:
        if candidate.session in self.reclaims.by_session:
            raise Conflict("this member is already waiting to join")
        if self.launches.late_reply is not None:
            if (launch := candidate.launch) is not None:
                self.launches.arrive_after_end(AgentJoin(candidate, launch, partial(self.join, candidate, fault)))
                return
            self.launches.forget()  # this join opens the job again
        is_newcomer = candidate.spec.is_agent and candidate.session not in self.membership.seats.by_session
        self._enqueue(candidate, fault)
        if is_newcomer:
            self.briefings.newcomer_came(candidate)

    def reclaim(self, claimant: Candidate, claim: Claim, memory: Memory | None) -> None:
        """A server that still has its state forgets a session too, if that is away for long."""
        session, number = claimant.session, claim.generation
        if session in self.participants.generations:
            raise InvalidRequest("only an agent's new session can reclaim a seat")
        if self.last_generation < number and self.launches.late_reply is not None:  # that was another launch's end
            self.launches.forget()
        self._take(memory)
        if self.membership.generation is None and self.last_generation < number:
            self.membership.check_join(claimant)
            self.reclaims.add(Claimant(claimant, claim))
        elif self.membership.job_spec is None and (outcome := self._last_outcome()):
            claimant.request.answer(Reply.of_error(outcome))
        elif self.membership.job_spec is None and self.record is None:
            raise StateLost(f"{self.title} ended while this member was away, too long ago to say how")
        else:
            self._claimed_number, self._is_claimed = max(self._claimed_number, number), True
            ending = self.history.endings.get(number)
            claimant.request.answer(
                Reply.of_error(ending if isinstance(ending, GroupFailed) else superseded(self, claim))
            )

    def remind(self, request: LaneRequest, is_spare: bool, memory: Memory | None) -> None:
        """A spare joins again only once the members are back. Otherwise it might run the job in their place."""
        self._take(memory)
        if is_spare and self.membership.job_spec is None and (outcome := self._last_outcome()):
            request.answer(Reply.of_error(outcome))
            return
        self.participants.add(request.session)  # so that its join gets the outcome, if the job closes first
        if is_spare and self.membership.generation is None:
            self.reclaims.add_spare(request)
        else:
            request.answer(OK)

    def _take(self, memory: Memory | None) -> None:
        if memory is not None and not (self._last_outcome() and self.last_generation >= memory.generation):
            self._recall.take(memory)
            self.reclaims.refuse_ended()
            self.leave_cordoned_hosts()

    def _last_outcome(self) -> JobClosed | None:
        return self.outcome or (None if self.record is None else self.record.run.outcome)

    def member_died(self, session: Session, reason: str, at: float) -> None:
        if session.heard_at + session.ttl <= session.disconnected_at and session in self.participants.generations:
            self.briefings.silent.add(session)
            self.settle_later()
        self.events.died(session)
        super().member_died(session, reason, at)

    def remove_session(self, session: Session, fault: Fault | None, reason: str) -> None:
        self.briefings.silent.discard(session)
        self.events.remove(session)
        self._agents_at_end.pop(session, None)
        super().remove_session(session, fault, reason)

    def tell(self, event: str, text: str, detail: str = "", host: str = "", key: object = "") -> None:
        generation = self.membership.generation
        number = self.last_generation if generation is None else generation.number
        self.events.tell(JobEvent(event, f"{event} {number} {key}", number, text, detail[-DETAIL_LENGTH_MAX:], host))

    def describe(self, about: About) -> None:
        if self.record is not None and self.membership.generation is not None:
            self._records.change_run(self.name, about=about)

    def ask_for_logs(self, request: Request, query: LogQuery) -> None:
        hosts, generation = self._agents(), self.membership.generation
        if query.host is not None:
            hosts = {session: host for session, host in hosts.items() if is_same_host(host, query.host)}
        if (
            generation is not None
            and query.ranks
            and query.first_generation == query.last_generation == generation.number
        ):
            ends = min(query.ranks), max(query.ranks) - 1
            first, last = (generation.member_of(min(max(each, 0), generation.world_size - 1)) for each in ends)
            owners = (member.session for member in generation.members[first : last + 1])
            hosts = {session: hosts[session] for session in owners if session in hosts}
        self.logs.ask(request, query, hosts)

    def _agents(self) -> dict[Session, str]:
        """Those that may have run workers, with their hosts."""
        seated, waiting = self.membership.seats.by_session.values(), self.membership.queue.by_session.values()
        everyone: list[Member | Candidate] = [*seated, *waiting]
        have_run = (each for each in everyone if each.spec.is_agent and self.participants.generations.get(each.session))
        return {each.session: each.spec.host for each in have_run} or self._agents_at_end

    def reconnected(self, session: Session) -> None:
        self.briefings.reconnected(session)
        super().reconnected(session)

    def plan_stop(self, generation: Generation, cause: Cause) -> bool:
        """For the live generation. Returns whether its workers are asked to agree on a step."""
        workers, seconds = self.workers_membership, self.policy.stop_timeout
        if self.planned_stop is not None:
            if cause.kind == "left":
                self.planned_stop.note_leaver()
        elif seconds and workers is not None and workers.generation is not None and workers.generation.live:
            self.planned_stop = PlannedStop(generation, cause, seconds, self.recorder.stop)
            self.planned_stop.ask(workers)
            self.settle_later()
        else:
            generation.report(cause)
        return self.planned_stop is not None

    def note_steps(self, session: Session, number: int, steps: Steps) -> None:
        """An agent's last word on them may come when the generation has ended."""
        steps, record = steps.seen_from(self.context.unix_time()), self.record
        is_member = number in self.participants.generations.get(session, ())
        if not (record and is_member and self._records.note_steps(self.name, number, steps)):
            return
        if self.watch is not None and (reached := record.run.ledger.setback(steps)) is not None:
            text = f"generation {number} began at step {steps.first}, though the job had reached step {reached}"
            self.log("steps_lost", text, logging.WARNING)
            self.watch.tell_agents(f"{text}: the script probably does not resume, or had saved no checkpoint since")

    def snapshots_of(self, generation: Generation) -> SnapshotRounds:
        """For the generation that has not ended."""
        self._snapshots = self._snapshots or SnapshotRounds(self, generation, self._records, self._snapshot_floor)
        return self._snapshots

    # A generation begins

    def first_member_came(self, policy: Policy | None) -> None:
        super().first_member_came(policy)
        self.events.job_begins()

    def forms_anew(self, sessions: Iterable[Session]) -> None:
        if self._goes_on(sessions):
            self._records.reopen(self.name)
        else:
            self._snapshot_floor = Mark()
            self.launches.job_begins_afresh()
            self._begin_afresh()
        self._recall.resume_rules()

    def _goes_on(self, sessions: Iterable[Session]) -> bool:
        return self._is_claimed or super()._goes_on(sessions)

    def is_stranger(self, launch: Launch) -> bool:
        return self.launches.is_stranger(launch)

    def describe_inheritance(self) -> str:
        store = self.kv.store
        keys = sum(not key.startswith(OWN_KEYS) for key in [*store.values, *store.queues])
        text = f"the store of {self.title} has {counted(keys, 'key')} from before this launch"
        return f"{text}: to start without them, use another name, or `rdzv abort` first" if keys else ""

    def next_number(self) -> int:
        return max(self.last_generation, self._claimed_number, self._recall.memory.generation) + 1

    def new_generation(self, number: int, size: int) -> Generation:
        generation = super().new_generation(number, size)
        self.watch = HangWatch(generation, self._meeting, self._records.hung_since(self.name))
        return generation

    def generation_sealed(self, generation: Generation, launches: Iterable[Launch]) -> None:
        super().generation_sealed(generation, launches)
        for launch in launches:
            self.launches.remember(*launch[:3])
        self.reclaims.release_spares()
        self._records.generation_sealed(self.name, generation, self.restarts)
        self.events.job_begins()
        self.briefings.generation_sealed(generation)
        self._is_claimed = False

    def _meeting(self, has_agents: bool) -> Job | None:
        """The job whose members are the workers. Agents' own barriers and keys say nothing of those."""
        generation = self.membership.generation
        stands_for_workers = generation is not None and generation.of_agents and generation.world_size > generation.size
        is_of_workers = not has_agents and generation is not None and not stands_for_workers
        return self.workers_job or (self if is_of_workers else None)

    # The end of a generation, and of the job

    def _end(self, generation: Generation, ending: Ending, already_told: Collection[Session] = ()) -> None:
        hang, stop = self.watch.final_hang if self.watch else None, self.planned_stop
        self._records.generation_ended(self.name, generation, ending, hang, None if stop is None else stop.asked_at)
        self._stop_watching(ending)
        super()._end(generation, ending, already_told)
        if child := self.children.get(generation.number):
            child.agents_ended(ending)
            self.settle_later()

    def _stop_watching(self, ending: Ending) -> None:
        if self.watch is not None:
            self.watch.stop(Reply.of_error(ending))
        if self.planned_stop is not None:
            self.planned_stop.close(Reply.of_error(ending))
        if self._snapshots is not None:
            self._snapshots.close(Reply.of_error(ending))
            self._snapshot_floor = self._snapshots.floor
        self.watch = self.planned_stop = self._snapshots = None

    def close(self, outcome: JobClosed) -> None:
        if outcome.failed:
            self.briefings.job_failed(Reply.of_error(outcome))
        self._recall.story, self._is_claimed = None, False
        self.reclaims.refuse_all(outcome)
        self.reclaims.release_spares()
        candidates, self._agents_at_end = list(self.membership.queue.by_session.values()), self._agents()
        if not outcome.failed and (others := self.launches.of_other_launches(candidates)):
            self.participants.keep_outcome([each.session for each in others], self.launches.second_launch_refusal())
        super().close(outcome)
        self.launches.job_closed(outcome, candidates)
        self.context.counters.jobs_closed["failed" if outcome.failed else "finished"] += 1
        self._records.run_ended(self.name, outcome)

    def free(self) -> None:
        self._records.run_ended(self.name, None)  # An agent may have brought one that nobody has taken up.
        self.launches.forget()
        self.events.close()
        self.logs.close()
        super().free()

    def _deserted(self, shortfall: str) -> None:
        super()._deserted(shortfall)
        self.events.job_is_deserted()
        if shortfall:
            self._records.note_shortfall(self.name, shortfall, self._goes_on(self.participants.generations))
        self._records.run_ended(self.name, None)
        may_go_on = self.standing.unfit or self.membership.queue.cordoned
        if not may_go_on and (desertion := self.record and self.record.desertion) and desertion.has_failed:
            self.context.counters.jobs_closed["failed"] += 1
            self.log("job_failed", f"failed: {quote(desertion.reason)}", logging.WARNING)
            self.tell("job_failed", f"{self.title} failed: {desertion.reason}")

    def _forget_members(self) -> None:
        self._stop_watching(JobClosed(f"{self.title} has no members any more"))
        super()._forget_members()
