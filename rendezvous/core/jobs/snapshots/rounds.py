"""Keeps a generation's agents in step about snapshots: first their offers, and then one round after another.

An agent has two slots for each rank, and may overwrite the older only once the newer is whole everywhere. So in each
round every rank takes one snapshot, every agent copies its own to its partner and reports, and all get the verdict.

None of this has rows. Agents send their requests again after a restart, with all that the server needs.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from itertools import accumulate
from typing import Generic, TypeVar

from rdzv.protocol.messages import MemberSpec
from rdzv.protocol.snapshots import CALLS_MAX, Choice, Holder, Mark, Offer, Report, Verdict
from rendezvous.core.base.requests import Reply, Request, Wait
from rendezvous.core.base.timers import Timer
from rendezvous.core.base.wording import quote
from rendezvous.core.jobs.job import Job
from rendezvous.core.jobs.records import JobRecord, Records, Resumed, SafeSteps
from rendezvous.core.jobs.snapshots.choice import Chosen, Refusal, choose
from rendezvous.core.membership.generation import Generation
from rendezvous.core.sessions.session import LaneRequest, Session

T = TypeVar("T")

_SPARES_SECONDS = 10.0  # for the offers of hosts that have lost their seats
_HOLDERS_MAX, _MISSES_MAX = 3, 12


class _Arrivals(Wait, Generic[T]):
    """One request of each agent, with what it says."""

    def __init__(self, description: str) -> None:
        self._description = description
        self.by_session: dict[Session, tuple[LaneRequest, T]] = {}

    def add(self, request: LaneRequest, content: T) -> None:
        if earlier := self.by_session.get(request.session):
            earlier[0].answer(Reply("ok"))
        self.by_session[request.session], request.wait = (request, content), self

    def answer_all(self, reply_for: Callable[[Session], Reply]) -> None:
        arrivals, self.by_session = self.by_session, {}
        for session, (request, _) in arrivals.items():
            request.answer(reply_for(session))

    def withdraw(self, request: Request) -> None:
        assert isinstance(request, LaneRequest)
        del self.by_session[request.session]

    def describe(self) -> str:
        return self._description


class SnapshotRounds:
    def __init__(self, job: Job, generation: Generation, records: Records, floor: Mark) -> None:
        self._job, self._generation, self._records = job, generation, records
        self.floor = max([floor, *_fresh_starts(job.record, generation.number)])
        self._run = 0.0 if job.record is None else job.record.run.started_at
        self._offers = _Arrivals[Offer]("for all workers to ask for their snapshots")
        self._spares = _Arrivals[Offer]("with snapshots that the job may need")
        self._reports = _Arrivals[Report]("for all hosts to have the next snapshot")
        self._outcome: Chosen | Refusal = Refusal("the server was restarted during the restore")
        self._verdict = Verdict()
        self._safe = Mark()
        self._misses = self._doublings = 0
        self._timer = Timer(lambda: self._choose(may_wait=False))
        self._first_ranks = [0, *accumulate(each.spec.slots for each in generation.members)]
        # Half of the way round this order is outside a host's rack, unless that has over half of the hosts.
        ring = sorted(generation.members, key=lambda each: (tuple(each.spec.topology), each.spec.host))
        self._members = {each.session: each for each in ring}
        self._partners = {each.session: ring[(place + len(ring) // 2) % len(ring)] for place, each in enumerate(ring)}

    def close(self, ending: Reply) -> None:
        self._job.context.timers.cancel(self._timer)
        for arrivals in (self._offers, self._spares, self._reports):
            arrivals.answer_all(lambda _: ending)

    # The start

    def offer(self, request: LaneRequest, offer: Offer) -> None:
        """A spare's is answered once the job has no more use for what it holds."""
        if request.session not in self._members:
            self._spares.add(request, offer)
            if self.floor.generation >= self._generation.number:
                self._release_spares()
        elif self._has_chosen:  # The answer was lost with a connection.
            request.answer(self._choice_for(request.session))
        else:
            self._offers.add(request, offer)
        self._choose(may_wait=True)

    @property
    def _has_chosen(self) -> bool:
        record = self._job.record
        own = None if record is None else record.generations.get(self._generation.number)
        return own is not None and own.resumed is not None

    def _choose(self, may_wait: bool) -> None:
        if len(self._offers.by_session) < self._generation.size:
            return
        job, queue = self._job, self._job.membership.queue.by_session
        offers = [(_holder(each.spec), self._offers.by_session[each.session][1]) for each in self._generation.members]
        spares = self._spares.by_session
        offers += [(_holder(queue[each].spec), offer) for each, (_, offer) in spares.items() if each in queue]
        outcome = choose(offers, self._run, self.floor, job.history.endings)
        may_get_more = any(job.participants.generations.get(each) and each not in spares for each in queue)
        if may_wait and may_get_more and isinstance(outcome, Refusal) and outcome.is_for_lack:
            job.context.timers.set(self._timer, job.context.now + _SPARES_SECONDS)
        else:
            self._settle(outcome)

    def _settle(self, outcome: Chosen | Refusal) -> None:
        self._job.context.timers.cancel(self._timer)
        self._outcome = outcome
        if isinstance(outcome, Refusal):
            self.outdate(0, outcome.reason)
        else:
            self.floor = self._safe = outcome.held.mark
            self._records.note_resumed(self._job.name, self._generation.number, Resumed(outcome.held.step))
            self._note(SafeSteps(outcome.held.step))
        self._offers.answer_all(self._choice_for)

    def _choice_for(self, session: Session) -> Reply:
        outcome, partner, place = self._outcome, self._partner_of(session), self._members[session].rank
        if isinstance(outcome, Refusal):
            return Reply("ok", Choice(self._run, outcome.reason, partner=partner))
        size, ranks = outcome.held.world_size, range(*self._first_ranks[place : place + 2])
        holders = [[holder for _, holder in outcome.copies[rank % size][:_HOLDERS_MAX]] for rank in ranks]
        return Reply("ok", Choice(self._run, "", outcome.held.mark, size, holders, partner))

    def outdate(self, call: int, refusal: str) -> None:
        """No snapshot from before that call may be restored. With a `refusal`, the workers have restored none."""
        self.floor = max(self.floor, Mark(self._generation.number, call))
        if refusal:
            self._records.note_resumed(self._job.name, self._generation.number, Resumed(None, refusal))
        if self._safe < self.floor and not self._verdict.trouble:
            self._note(SafeSteps())
        self._release_spares()

    def _release_spares(self) -> None:
        reply = Reply("ok", (self._run, self.floor))
        self._spares.answer_all(lambda _: reply)

    # The rounds

    def report(self, request: LaneRequest, report: Report) -> None:
        if report.previous.round > self._verdict.round:
            self._announce(report.previous)
        self._reports.add(request, report)
        if report.trouble and not self._verdict.trouble:
            self._turn_off(report.trouble)
        elif self._verdict.trouble or report.previous.round < self._verdict.round:
            del self._reports.by_session[request.session]
            request.answer(self._reply_for(request.session))
        elif len(self._reports.by_session) == self._generation.size:
            self._decide({session: each for session, (_, each) in self._reports.by_session.items()})

    def _decide(self, reports: dict[Session, Report]) -> None:
        first, last = min(each.first_call for each in reports.values()), max(e.last_call for e in reports.values())
        steps, partners = {each.step for each in reports.values()}, {each: self._partner_of(each) for each in reports}
        if first == last and len(steps) > 1:
            return self._turn_off(f"the ranks have called save with different steps, {min(steps)} and {max(steps)}")
        # A spare that has come since the last round may be about to take the job over.
        is_partner_new = any(
            each.is_for_stop and partner and partner.name != each.partner
            for each, partner in zip(reports.values(), partners.values(), strict=True)
        )
        is_whole = first == last and not is_partner_new
        self._misses = 0 if is_whole else self._misses + 1
        self._doublings = max(self._doublings + (-1 if is_whole else 1), 0)  # A verdict has come too late for some.
        if self._misses > _MISSES_MAX:
            return self._turn_off("the ranks do not take their snapshots at the same steps: give all the same `every`")
        if is_whole and (mark := Mark(self._generation.number, last)) >= self.floor:
            self.floor = self._safe = mark
            is_apart = all(each and each.host != self._members[session].spec.host for session, each in partners.items())
            is_copied = is_apart and all(each.is_copied for each in reports.values())
            self._note(SafeSteps(step := steps.pop(), step if is_copied else None))
            self._release_spares()
        interval = min(max(each.interval for each in reports.values()) << min(self._doublings, _MISSES_MAX), CALLS_MAX)
        safe = Mark(self._generation.number, last) if is_whole else None
        return self._announce(Verdict(self._verdict.round + 1, safe, min(last + interval, CALLS_MAX), interval))

    def _turn_off(self, trouble: str) -> None:
        self._job.log("snapshots_off", f"snapshots are off: {quote(trouble, len(trouble))}", logging.WARNING)
        if self._offers.by_session or not (self._has_chosen or self._verdict.round):
            self._settle(Refusal(trouble))
        self.outdate(CALLS_MAX, "")
        self._note(SafeSteps(trouble=trouble))
        self._announce(Verdict(self._verdict.round + 1, trouble=trouble))

    def _announce(self, verdict: Verdict) -> None:
        self._verdict = verdict
        self._reports.answer_all(self._reply_for)

    def _reply_for(self, session: Session) -> Reply:
        return Reply("ok", (self._verdict, self._partner_of(session)))

    def _partner_of(self, session: Session) -> Holder | None:
        """A host that is alone has the spare that would get its seat."""
        if self._generation.size > 1:
            return _holder(self._partners[session].spec)
        spares = self._job.membership.queue.by_name.values()
        return next((_holder(each.spec) for each in spares if each.spec.peer_port), None)

    def _note(self, steps: SafeSteps) -> None:
        self._records.note_safe_steps(self._job.name, steps)


def _fresh_starts(record: JobRecord | None, current: int) -> Iterator[Mark]:
    """Of the generations that have trained from no snapshot, perhaps with a script that keeps none."""
    for number, each in () if record is None else record.generations.items():
        if number < current and each.steps is not None and (each.resumed is None or each.resumed.refusal):
            yield Mark(number)


def _holder(spec: MemberSpec) -> Holder:
    return Holder(spec.name, spec.host, spec.address or "", spec.peer_port)
