"""Who belongs to a job: sessions join the queue, are sealed into a generation, and keep or lose their seats.

Its methods only note who came or went. What follows from that is worked out in `settle`, at the end of the step.
"""

from __future__ import annotations

import logging
from collections.abc import Container, Iterable, Mapping
from itertools import chain, islice
from typing import Protocol

from rdzv.protocol.errors import Conflict, LimitError
from rdzv.protocol.messages import JobSpec, Launch, MemberSpec, Policy
from rendezvous.core.base.context import JobScope
from rendezvous.core.base.requests import Reply, WaitReport
from rendezvous.core.base.timers import Timer
from rendezvous.core.base.wording import DETAILED_MEMBERS, counted, describe_absentees
from rendezvous.core.membership.conflicts import (
    check_newcomer,
    check_seal,
    find_holder,
    find_other_terms,
    other_restart_rules,
)
from rendezvous.core.membership.generation import Generation, Member, Seats
from rendezvous.core.membership.join_queue import Blocker, Candidate, JoinQueue
from rendezvous.core.membership.ranks import assign_ranks, column, order_members
from rendezvous.core.membership.standing import Standing
from rendezvous.core.sessions.access import session_id
from rendezvous.core.sessions.session import Session

_PROBE = Reply("probe")
_SPARE = {is_spare: Reply("spare", is_spare) for is_spare in (True, False)}
_WAITING_DELAY_SECONDS = 0.05  # so that a wave of newcomers costs each member one message
_OUTAGE_SECONDS = 2.0  # One that has waited for less was only started together with the server.
CLAIMS_DUE_AT = 3.5  # By this time after a server's start, every agent that had lost it has tried again.


class MembershipOwner(Protocol):
    """The job."""

    restarts: int

    @property
    def policy(self) -> Policy: ...
    def first_member_came(self, policy: Policy | None) -> None: ...
    def pause_seconds_for(self, session: Session) -> float: ...
    def forms_anew(self, sessions: Iterable[Session]) -> None: ...
    def is_stranger(self, launch: Launch) -> bool: ...
    def describe_inheritance(self) -> str: ...
    def take_number(self) -> int: ...
    def new_generation(self, number: int, size: int) -> Generation: ...
    def generation_sealed(self, generation: Generation, launches: Iterable[Launch]) -> None: ...


class Membership:
    def __init__(self, job: JobScope, owner: MembershipOwner, standing: Standing) -> None:
        self._job = job
        self._context = job.context
        self._owner = owner
        self._standing = standing
        self.job_spec: JobSpec | None = None  # the first member's, for as long as any member is left
        self.generation: Generation | None = None  # the latest, until the next is sealed
        self.queue = JoinQueue()
        self.seats = Seats()
        self.joining_since = 0.0  # when the wait for the next generation began
        self._last_call_ends_at: float | None = None
        self._backoff_ends_at: float | None = None
        self._may_be_claimed = False  # whether members of a server before this one may be on their way
        self.is_paused = False  # while a generation that the server had lost is being claimed
        self._gone: list[Session] = []  # that gave up a seat or a place in the queue in this step
        self._seal_timer = Timer(job.settle_later)
        self._waiting_timer = Timer(self.tell_waiting)

    # Joining

    def check_join(self, candidate: Candidate) -> None:
        session, job_spec, spec = candidate.session, candidate.job_spec, candidate.spec
        member, limits = self.seats.by_session.get(session), self._context.limits
        if session in self.queue.by_session:
            raise Conflict("this member is already waiting to join")
        if member is not None and member.spec.name != spec.name:
            raise Conflict(f"a member keeps its name: rejoin as {member.spec.name!r}")
        if job_spec is not self.job_spec:
            limits.check("max_job_members", job_spec.max_size, "the size of the job")
            limits.check_size(job_spec.smallest, "a job")
        if member is None:
            running = self.generation if self.generation is not None and self.generation.live else None
            try:
                check_newcomer(limits, job_spec, spec.slots, self.queue, running)
            except LimitError as error:
                if job_spec is self.job_spec:  # a stray client that asks for another size must not end the job
                    self.newcomer_refused(error)
                raise

    def join(self, candidate: Candidate) -> None:
        """For a join that has passed `check_join`."""
        candidate.request.wait, candidate.seater, candidate.arrived_at = candidate, self, self._context.now
        if (launch := candidate.launch) is not None and launch.age > self._context.now + _OUTAGE_SECONDS:
            self._may_be_claimed = self._context.agent is None  # The members may have run on through its wait.
        self._admit(candidate)
        if self.generation is not None or len(self.queue.by_name) >= candidate.job_spec.min_size:
            self._job.settle_later()

    def withdraw(self, candidate: Candidate, timed_out: bool) -> None:
        self.queue.remove(candidate, timed_out)
        self._last_call_ends_at = None
        member = self.seats.by_session.get(candidate.session)
        if member is not None and not timed_out:
            self.seats.awaited[member.spec.name] = member
        else:
            self.release(candidate.session)

    def release(self, session: Session) -> None:
        """It gives up its seat, if it has one, and is in nobody's way any more."""
        if (member := self.seats.by_session.get(session)) is not None:
            self.seats.remove(member)
            if member.spec.is_agent:
                session.send(Reply("unseated", (member.generation.number, True)))
        self._gone.append(session)
        self._job.settle_later()

    def newcomer_refused(self, error: LimitError) -> None:
        """If those who wait for a seat are too few without it, they are refused too."""
        if self.job_spec is None or (self.generation is not None and not self.generation.ended):
            return
        if len(self.queue) + len(self.seats.awaited) < self.job_spec.smallest:
            self._refuse_all(LimitError(f"{self._job.title} cannot form, since a newcomer was refused: {error}"))

    def explain(self, candidate: Candidate) -> WaitReport:
        opening, generation = f"waiting to join {self._job.title}", self.generation
        if candidate.blocker is not None:
            return WaitReport(f"{opening}: {candidate.blocker.conflict}, which is silent but not yet known to be gone")
        why_no_seat = self._standing.why_no_seat(candidate.spec)
        if candidate in self.queue.cordoned:
            return WaitReport(f"{opening}: {why_no_seat}")
        if generation is not None and generation.live:
            text = f"{opening}: a spare for now, beside the {generation.size} of generation {generation.number}"
            return WaitReport(f"{text}; {why_no_seat}" if why_no_seat else text)
        report = self.who_is_missing(candidate.job_spec)
        return report._replace(text=f"{opening}: {report.text}")

    def who_is_missing(self, job_spec: JobSpec) -> WaitReport:
        text, missing = self.queue.describe(job_spec, self.seats.last_ranks, self.of_agents)
        if unfit := self._standing.describe_unfit():
            text += f"; unfit: {unfit}"
        awaited = self.seats.awaited.values()
        absent = [member.generation.absentee(member.rank) for member in islice(awaited, DETAILED_MEMBERS)]
        if absent:
            text += f"; seats are kept for:{describe_absentees(absent, len(awaited), self.of_agents)}"
        elif self._awaits_claims:
            text += "; the server has only just started, and hosts that were running the job may yet return"
        elif self._is_server_leaving:
            text += "; the agent that runs the job's server is leaving"
        elif self.backoff_seconds_left:
            text += f"; it keeps failing, so it restarts in {self.backoff_seconds_left:.1f} s (--restart-backoff)"
        elif seconds := self.last_call_seconds_left:
            text += f"; the last call for more ends in {seconds:.1f} s"
        return WaitReport(text, missing, absent)

    def describe_shortfall(self) -> str:
        """If any who came have given up waiting for the others."""
        if self.job_spec is None or (first := next(iter(self.queue.timed_out.values()), None)) is None:
            return ""
        return self.queue.describe(self.job_spec, self.seats.last_ranks, first.is_agent)[0]

    @property
    def last_call_seconds_left(self) -> float | None:
        return None if self._last_call_ends_at is None else max(self._last_call_ends_at - self._context.now, 0)

    @property
    def of_agents(self) -> bool:
        if self.generation is not None:
            return self.generation.of_agents
        return any(each.spec.is_agent for each in islice(self.queue.by_session.values(), 1))

    @property
    def is_deserted(self) -> bool:
        return self.job_spec is not None and not self.seats.by_name and not self.queue

    @property
    def backoff_seconds_left(self) -> float:
        return 0 if self._backoff_ends_at is None else max(self._backoff_ends_at - self._context.now, 0)

    @property
    def _awaits_claims(self) -> bool:
        return self._may_be_claimed and self.generation is None and self._context.now < CLAIMS_DUE_AT

    @property
    def _is_server_leaving(self) -> bool:
        return (agent := self._job.serving_agent) is not None and agent.is_leaving

    def standing_changed(self) -> None:
        """An operator has cordoned a host, or taken that back."""
        queue, is_cordoned = self.queue, self._standing.is_cordoned
        moved = [each for each in queue.cordoned if not is_cordoned(each.spec)]
        moved += [each for each in queue.by_name.values() if is_cordoned(each.spec)]
        for candidate in moved:
            queue.remove(candidate, timed_out=False)
            self._last_call_ends_at = None
        for candidate in moved:
            self._admit(candidate)
        self._job.settle_later()

    def _admit(self, candidate: Candidate) -> None:
        name, seats = candidate.spec.name, self.seats
        if self._standing.cordoned and self._standing.is_cordoned(candidate.spec):
            self._hold_cordoned(candidate)
            return
        if self.job_spec is None:
            self.job_spec, self.joining_since = candidate.job_spec, self._context.now
            self._owner.first_member_came(candidate.policy)
            if seconds := self._owner.pause_seconds_for(candidate.session):
                self._backoff_ends_at = self._context.now + seconds
                _tell_spare([candidate], True)
        may_differ = candidate.job_spec is not self.job_spec or candidate.policy is not None
        blocker = self._find_other_terms(candidate, self.job_spec) if may_differ else None
        if blocker := blocker or find_holder(candidate, self.queue, seats, self.generation):
            # The blocker may be dead and not yet known to be. It keeps what it holds by answering the probe.
            self.queue.add_blocked(candidate, blocker)
            blocker.session.send(_PROBE)
            return
        self.queue.add(candidate, is_newcomer=name not in seats.last_ranks)
        if self.generation is not None:
            if candidate.session in seats.by_session:
                del seats.awaited[name]
            if name in seats.last_ranks:
                self._last_call_ends_at = None
            if self.generation.live or self._backoff_ends_at is not None:
                _tell_spare([candidate], True)
            if self.generation.live and self._standing.is_benched(candidate.spec):
                self._tell_why(candidate)

    def _find_other_terms(self, candidate: Candidate, job_spec: JobSpec) -> Blocker | None:
        launch, policy = candidate.launch, self._owner.policy
        is_plain_newcomer = not candidate.spec.is_agent and candidate.session not in self.seats.by_session
        if is_plain_newcomer and (rule := other_restart_rules(candidate, job_spec, policy)):
            text = f"the job keeps the settings of the member that came first, so it has {rule[1]}, not {rule[0]}"
            candidate.session.send(Reply("holdup", (candidate.request.id, text)))
        is_stranger = self.generation is not None and launch is not None and self._owner.is_stranger(launch)
        return find_other_terms(candidate, job_spec, policy, is_stranger, self.queue, self.seats)

    def _hold_cordoned(self, candidate: Candidate) -> None:
        self.queue.add_cordoned(candidate)
        self._tell_why(candidate)
        if self.generation is not None and (self.generation.live or self._backoff_ends_at is not None):
            _tell_spare([candidate], True)
        self.release(candidate.session)

    def _tell_why(self, candidate: Candidate) -> None:
        candidate.session.explain(candidate.request.id, candidate.request.lane)

    def _tell_candidates(self, is_spare: bool) -> None:
        _tell_spare(chain(self.queue.by_name.values(), self.queue.cordoned), is_spare)

    def _refuse_all(self, error: LimitError) -> None:
        refusal = Reply.of_error(error)
        for candidate in self.queue.take_all():
            candidate.request.answer(refusal)
            self.release(candidate.session)
        self._last_call_ends_at = None

    # What happens to a member's session

    def disconnected(self, session: Session) -> None:
        self._standing.unfit.pop(session, None)
        if (member := self.seats.by_session.get(session)) is not None and not member.generation.ended:
            member.generation.disconnected(member)

    def heard_from(self, session: Session) -> None:
        for candidate, conflict in self.queue.take_blocked_by(session):
            self.queue.last_conflict = str(conflict)
            candidate.request.answer(Reply.of_error(conflict))

    # After a generation

    def await_rejoins(self, backoff_seconds: float = 0) -> None:
        """The generation has failed, and the job goes on. No join times out during a backoff."""
        assert self.job_spec is not None
        self.joining_since = self._context.now
        self.seats.kept_until = self._context.now + self.job_spec.rejoin_timeout
        self._job.settle_later()
        if backoff_seconds:
            self._backoff_ends_at = self._context.now + backoff_seconds
        else:
            self._tell_candidates(False)

    def job_closed(self, outcomes: Mapping[Session, Reply]) -> None:
        for candidate in self.queue.take_all():
            candidate.request.answer(outcomes[candidate.session])
        self.is_paused = False
        self.reset()

    def reset(self) -> None:
        self._end_backoff()
        self._drop_generation()
        self.job_spec = None
        self._context.timers.cancel(self._seal_timer)
        self._context.timers.cancel(self._waiting_timer)

    def _drop_generation(self) -> None:
        if self.generation is not None:
            self.generation.recorder.dropped()
            self.generation.members.clear()  # each refers to the generation, so they would wait for the collector
        self.generation, self.seats, self._last_call_ends_at, self._backoff_ends_at = None, Seats(), None, None
        self.queue.forget_past()

    # A generation that the server had lost

    def pause_sealing(self, is_paused: bool) -> None:
        self.is_paused = is_paused
        self._job.settle_later()

    def adopt(
        self, job_spec: JobSpec, generation: Generation, absent: Container[Member], launches: Iterable[Launch]
    ) -> None:
        """Those who have joined meanwhile must now get past its members, as any newcomer."""
        newcomers = self.queue.take_all()
        self._drop_generation()
        self.job_spec, self.generation = job_spec, generation
        generation.recorder.sealed(generation)
        for member in generation.members:
            self.seats.last_ranks[member.spec.name] = member.rank
            self.seats.add(member)
            if member in absent:
                self.seats.remove(member)
        self._owner.generation_sealed(generation, launches)
        for candidate in newcomers:
            candidate.blocker = None
            self._admit(candidate)
        self.pause_sealing(False)

    # Sealing

    def settle(self) -> None:
        """Those who wanted what another has given up are let in first, before any spare can take it."""
        gone, self._gone = self._gone, []
        for session in gone:
            for candidate, _ in self.queue.take_blocked_by(session):
                self._admit(candidate)
        if not self._gone:
            self._seal_when_ready()

    def _seal_when_ready(self) -> None:
        job_spec, context = self.job_spec, self._context
        if job_spec is None or self.is_paused or self._is_server_leaving:
            return
        if self.generation is not None and not self.generation.ended:
            context.timers.set(self._waiting_timer, context.now + _WAITING_DELAY_SECONDS)
            return
        if self._awaits_claims:
            context.timers.set(self._seal_timer, CLAIMS_DUE_AT)
            return
        if self.backoff_seconds_left:
            context.timers.set(self._seal_timer, context.now + self.backoff_seconds_left)
            return
        self._end_backoff()
        if self.seats.awaited:
            if context.now < self.seats.kept_until:
                context.timers.set(self._seal_timer, self.seats.kept_until)
            else:
                for member in list(self.seats.awaited.values()):
                    self.release(member.session)
            return
        came = len(self.queue.by_name)
        if came < job_spec.min_size or (size := job_spec.usable(came)) < job_spec.min_size:
            return
        regulars = came - len(self.queue.meant_as_spares) * (self.generation is None)
        if not regulars:  # A job does not begin with spares alone, and its own hosts get the last call to come.
            return
        if min(size, regulars) < job_spec.largest:
            if self._last_call_ends_at is None:
                self._last_call_ends_at = self.queue.end_of_last_call(job_spec, len(self.seats.last_ranks))
            if context.now < self._last_call_ends_at:
                context.timers.set(self._seal_timer, self._last_call_ends_at)
                return
        try:
            check_seal(context.limits, size, self.queue, self.seats.last_ranks)
        except LimitError as error:
            self._refuse_all(error)
        else:
            self._seal(job_spec)

    def _end_backoff(self) -> None:
        if self._backoff_ends_at is not None:
            self._backoff_ends_at = None
            self._tell_candidates(False)

    def _seal(self, job_spec: JobSpec) -> None:
        """Benched hosts count until now, so that they never make the job wait."""
        last_ranks, survivors = self.seats.last_ranks, self.seats.by_session
        specs = [each.spec for each in self.queue.by_name.values()]
        specs = self._standing.choose(specs, job_spec, last_ranks)
        size = job_spec.usable(len(specs))
        if (spares := self.queue.meant_as_spares) and self.generation is None:
            specs = sorted(specs, key=lambda spec: spec.name in spares)[: max(size, len(specs) - len(spares))]
        remark = self._describe_launch(specs) if self.generation is None and specs[0].is_agent else ""
        if self.generation is None:
            self._owner.forms_anew(self.queue.by_session)
        self._drop_generation()
        generation = self.generation = self._owner.new_generation(self._owner.take_number(), size)
        ordered = order_members(specs, size, last_ranks, len(last_ranks))
        # The core has no randomness of its own, but only the server and rank 0 know this session.
        secret = session_id(b"%b%d" % (self.queue.by_name[ordered[0].name].session.id, generation.number))
        assignments = assign_ranks(ordered, generation.number, self._owner.restarts, remark, secret)
        names = column("name", ordered)

        seats = self.seats
        ranks = seats.last_ranks = dict(zip(names, range(size), strict=True))
        taken = self.queue.take(ranks)
        for name, candidate in taken.items():  # in order of arrival, as they lie in memory
            session, rank = candidate.session, ranks[name]
            member = Member(generation, rank, session, candidate.spec, session in survivors)
            seats.by_name[name] = seats.by_session[session] = member
            candidate.request.commit(Reply("ok", assignments[rank]))
        generation.members += map(seats.by_name.__getitem__, names)
        seats.awaited = dict(zip(names, generation.members, strict=True))  # by rank: timeouts list the first few
        generation.recorder.sealed(generation)
        self._owner.generation_sealed(generation, (each.launch for each in taken.values() if each.launch))

        self._tell_candidates(True)
        for candidate in self.queue.by_name.values():
            if self._standing.is_benched(candidate.spec):
                self._tell_why(candidate)
        first = assignments[0]
        sizes = (
            f"{counted(size, 'member')}, {counted(first.world_size, 'worker')} and {counted(len(self.queue), 'spare')}"
        )
        self._job.log("generation_sealed", f"generation {generation.number} sealed with {sizes}")
        if first.warning not in (None, remark):
            self._job.log("address_warning", str(first.warning), logging.WARNING)

    def _describe_launch(self, specs: list[MemberSpec]) -> str:
        """What may surprise the user in a job's first generation."""
        launches = (self.queue.by_name[spec.name].launch for spec in specs)
        commands = len({launch.command for launch in launches if launch is not None and not launch.is_spare})
        mixture = f"the hosts run {commands} different commands: if they are of separate launches, give each a name"
        return "; ".join(filter(None, [mixture * (commands > 1), self._owner.describe_inheritance()]))

    def tell_waiting(self) -> None:
        """Tell the members how many spares could be admitted now, if that has changed."""
        generation, job_spec = self.generation, self.job_spec
        if generation is None or job_spec is None or not generation.live:
            return
        is_finishing = generation.rounds.exit is not None
        spares = sum(not self._standing.is_benched(each.spec) for each in self.queue.by_name.values())
        waiting = 0 if is_finishing else job_spec.usable(generation.size + spares) - generation.size
        if waiting != generation.waiting:
            generation.waiting = waiting
            event = generation.waiting_event()
            for member in generation.members:
                member.session.send(event)


def _tell_spare(candidates: Iterable[Candidate], is_spare: bool) -> None:
    for candidate in candidates:
        candidate.session.send(_SPARE[is_spare])
