"""Who belongs to a job: joining, sealing, the end of a generation and the closing of the job."""

from __future__ import annotations

import logging
import math
from typing import TYPE_CHECKING

from rdzv.protocol.errors import Conflict, FailureKind, GroupFailed, JobClosed, LimitError
from rdzv.protocol.framing import Reply
from rdzv.protocol.messages import JobSpec, MemberSpec
from rendezvous.core import worker_limit
from rendezvous.core.alarms import Alarm
from rendezvous.core.causes import Cause, closed_with_parent
from rendezvous.core.generation import Generation, Member, ended_event
from rendezvous.core.lateness import Lateness
from rendezvous.core.lobby import Candidate, Lobby
from rendezvous.core.onlookers import Onlookers
from rendezvous.core.rivals import rival_of
from rendezvous.core.rounds import describe_absentee
from rendezvous.core.seating import seat_members
from rendezvous.core.sessions import OK, Holdup, Request, Session
from rendezvous.core.spares import WaitingCount, tell_standby
from rendezvous.core.wording import DETAILED_MEMBERS, counted, listing, quote

if TYPE_CHECKING:
    from rendezvous.core.jobs import Job

_PROBE = Reply("probe")


class Membership:
    def __init__(self, job: Job) -> None:
        self.job = job
        self._context = job.context
        self.terms: JobSpec | None = None
        self.restarts = 0
        self.generation: Generation | None = None  # the latest, until the next is sealed
        self.lobby = Lobby()
        self.onlookers = Onlookers(job.title)
        self.lateness = Lateness()
        self.gathering_since = 0.0  # when the wait for the next generation began
        self.seated: dict[str, Member] = {}  # members of the latest generation that still have a right to a seat
        self.last_ranks: dict[str, int] = {}
        self._awaited: dict[str, Member] = {}  # the seated who have not asked for the next generation
        self._seats_kept_until = math.inf
        self._last_call_ends_at: float | None = None
        self._seal_alarm = Alarm(self._seal_when_ready)
        self._waiting = WaitingCount(self)

    # Requests

    def join(self, request: Request, terms: JobSpec, profile: MemberSpec, reason: str | None) -> None:
        session = request.session
        if outcome := session.outcome or self.job.outcome_for_good:
            request.answer(outcome)
            return
        if session.candidate is not None:
            raise Conflict("this member is already waiting to join")
        if session.member is not None and session.member.profile.name != profile.name:
            raise Conflict(f"a member keeps its name: rejoin as {session.member.profile.name!r}")
        limits = self._context.limits
        if terms is not self.terms:
            limits.check("max_job_members", terms.max_size, "the size of the job")
            limits.check_size(terms.smallest, "a job")
        if session.member is None:
            self._check_workers(terms, profile)
        if not session.applied:
            session.applied = True
            if self._context.keeps_rows:
                session.save()
        if session.member is not None:
            self._report(session.member, "raised" if reason else "resize", reason or "")
        candidate = Candidate(self, request, terms, profile)
        request.wait = session.candidate = candidate
        self._admit(candidate)
        if self.generation is not None or len(self.lobby.candidates) >= terms.min_size:
            self._seal_when_ready()
        self.job.launches.job_reopened()

    def abort(self, member: Member, kind: FailureKind, reason: str, detail: str, final: bool) -> None:
        cause = Cause(member.rank, kind, reason, self._context.now, detail)
        if not member.generation.ended:
            member.generation.report(cause, final)
        elif final:
            self.job.tell_parent(cause, member.profile, final)
            self._close_as_failed(cause.describe(member.profile), detail)

    def abort_from_outside(self, reason: str) -> None:
        text, generation = f"an operator aborted it{': ' * bool(reason)}{reason}", self.generation
        if generation is not None and generation.live:
            message = f"generation {generation.number} of {self.job.title} ended: {text}"
            ending = Reply.of_error(GroupFailed(message, kind="aborted", reason=text, generation=generation.number))
            self.job.record_ending(generation, ending)
            generation.end(ending)
            self._context.tally.generations_failed["aborted"] += 1
        elif generation is not None:
            generation.announce()  # its first cause stands, and may close the job by itself
        if self.job.is_in_use:
            self._close_as_failed(text, "")

    def newcomer_refused(self, error: LimitError) -> None:
        """If those who wait for a seat are too few without it, they are refused too."""
        if self.terms is None or (self.generation is not None and not self.generation.ended):
            return
        if len(self.lobby) + len(self._awaited) < self.terms.smallest:
            self._refuse_candidates(LimitError(f"{self.job.title} cannot form, since a newcomer was refused: {error}"))

    def withdraw(self, candidate: Candidate, gave_up: bool) -> None:
        session, name = candidate.session, candidate.profile.name
        session.candidate = None
        self.lobby.remove(candidate, gave_up)
        self._last_call_ends_at = None
        member = session.member
        if member is not None and not gave_up:
            self._awaited[name] = member
            return
        if member is not None:
            self._unseat(member)
        self._make_way(session)

    def roll_call(self, candidate: Candidate) -> Holdup:
        opening = f"waiting to join {self.job.title}"
        if candidate.holder is not None:
            return Holdup(f"{opening}: {candidate.conflict}, which is silent but not yet known to be gone")
        if self.generation is not None and self.generation.live:
            size = len(self.generation.members)
            return Holdup(f"{opening}: a spare for now, beside the {size} of generation {self.generation.number}")
        holdup = self.who_is_missing(candidate.terms)
        return holdup._replace(text=f"{opening}: {holdup.text}")

    def who_is_missing(self, terms: JobSpec) -> Holdup:
        text, missing = self.lobby.roll_call(terms, self.last_ranks)
        first_awaited = zip(self._awaited.values(), range(DETAILED_MEMBERS), strict=False)
        absent = [member.as_absentee() for member, _ in first_awaited]
        if absent:
            seats = listing(map(describe_absentee, absent), len(self._awaited), separator="\n  ")
            text += f"; seats are kept for:\n  {seats}"
        elif self._last_call_ends_at is not None and self._last_call_ends_at > self._context.now:
            text += f"; the last call for more ends in {self._last_call_ends_at - self._context.now:.1f} s"
        return Holdup(text, missing, absent)

    def close(self, request: Request, member: Member) -> None:
        member.generation.close(request, member)
        if self._waiting.told:
            self._waiting.tell()

    # News of sessions

    def disconnected(self, session: Session) -> None:
        if session.member is not None and not session.member.generation.ended:
            session.member.generation.disconnected(session.member)

    def reconnected(self, session: Session) -> None:
        """Repeat the news that the session may have missed."""
        for number in session.generations:
            if ending := self.job.ending_of(number):
                session.send(ended_event(number, ending))
        self.heard_from(session)
        if (member := session.member) is not None and not member.generation.ended:
            session.send(self._waiting.event(member.generation))
            member.generation.accounted_for(member)

    def heard_from(self, session: Session) -> None:
        for claimant in self.lobby.take_claims_on(session):
            self._turn_away(claimant, claimant.conflict)

    def died(self, session: Session, reason: str, at: float) -> None:
        if (member := session.member) is not None:
            known = member.generation.cause
            if known is None or (known.rank, known.kind) != (member.rank, "aborted"):  # else it went as it said
                member.generation.report(Cause(member.rank, "died", reason, at))
            self._unseat(member)
            member.generation.announce()  # no later news can outrank this
            self._make_way(session)

    def departed(self, session: Session, kind: FailureKind | None, reason: str) -> None:
        if (member := session.member) is None:
            return
        generation = member.generation
        if kind is not None or not generation.rounds.is_closing(member):
            self._report(member, kind or "left", reason)
        self._unseat(member)
        if not self.seated:
            generation.announce()
        generation.accounted_for(member)
        self._make_way(session)

    # The end of a generation

    def generation_failed(self, generation: Generation, cause: Cause) -> None:
        assert self.terms is not None
        culprit, first_report = generation.members[cause.rank].profile, cause
        cause = generation.with_others(cause)
        ending = Reply.of_error(cause.as_error(self.job.title, generation.number, culprit))
        self.job.record_ending(generation, ending)
        generation.end(ending)
        self._context.tally.generations_failed[cause.kind] += 1
        self.job.log(
            "generation_ended",
            f"generation {generation.number} ended: "
            + cause._replace(reason=cause.reason and quote(cause.reason)).describe(culprit),
            logging.WARNING if cause.spends_restart else logging.INFO,
        )
        self.job.tell_parent(first_report, culprit, generation.closes_job)
        self.restarts += cause.spends_restart
        self.job.save()
        max_restarts = self.terms.max_restarts
        if generation.closes_job:
            self._close_as_failed(cause.describe(culprit), cause.detail)
        elif max_restarts is not None and self.restarts > max_restarts:
            self._close_as_failed(
                cause.describe(culprit), cause.detail, f" with no restarts left ({max_restarts} allowed)"
            )
        else:
            self.keep_seats()
            tell_standby(self.lobby.candidates.values(), False)

    def keep_seats(self) -> None:
        assert self.terms is not None
        self.gathering_since = self._context.now
        self._seats_kept_until = self._context.now + self.terms.rejoin_timeout
        self._context.alarms.set(self._seal_alarm, self._context.now)

    def generation_finished(self, generation: Generation, closers: list[Request]) -> None:
        outcome = Reply.of_error(JobClosed(f"{self.job.title} has finished"))
        listeners = {request.session for request in closers if request.listening}
        for request in closers:
            request.answer(OK)
        self.job.record_ending(generation, outcome)
        generation.end(outcome, already_told=listeners)
        self.job.log("job_finished", f"finished in generation {generation.number}")
        self._close(outcome)

    def end_with_parent(self, ending: Reply) -> None:
        """The workers of a generation share its end, and its cause."""
        if self.generation is not None and not self.generation.ended:
            self.job.record_ending(self.generation, ending)
            self.generation.end(ending)
        self._close(Reply.of_error(closed_with_parent(self.job.title, ending)))

    def _close_as_failed(self, reason: str, detail: str, when: str = "") -> None:
        self.job.log("job_failed", f"failed{when}: {quote(reason)}", logging.WARNING)
        self._close(Reply.of_error(JobClosed(f"{self.job.title} failed{when}: {reason}", True, reason, detail)))

    def _close(self, outcome: Reply) -> None:
        for candidate in self.lobby.take_everyone():
            candidate.session.candidate = None
            candidate.request.answer(outcome)
        for member in self.seated.values():
            member.session.member = None
        self.onlookers.job_closed(outcome)
        self._start_afresh()
        self.job.close(outcome)

    def start_afresh_if_deserted(self) -> None:
        if self.terms is not None and not self.seated and not self.lobby:
            if self.generation is not None:
                self.generation.announce()
            self._start_afresh()
            self.job.launches.job_deserted()

    def _start_afresh(self) -> None:
        if self.generation is not None:
            self._context.drop(self.generation.path)
            self.generation.members.clear()
        self.terms, self.generation, self.restarts = None, None, 0
        self.seated, self._awaited, self.last_ranks = {}, {}, {}
        self._seats_kept_until, self._last_call_ends_at = math.inf, None
        self.lobby.forget_past()
        self.lateness.keep_only(())
        self._context.alarms.cancel(self._seal_alarm)
        self._waiting.reset()
        self.job.lanes.reserve = 0
        self.job.save()

    # Admission

    def _admit(self, candidate: Candidate) -> None:
        session, profile = candidate.session, candidate.profile
        if self.terms is None:
            self.terms, self.gathering_since = candidate.terms, self._context.now
        if rival := rival_of(candidate, self, self.terms):
            # The holder may be dead and not yet known to be. It keeps what it has by answering.
            holder, conflict = rival
            self.lobby.claim(candidate, holder, conflict)
            holder.send(_PROBE)
            return
        self.lobby.add(candidate, is_newcomer=profile.name not in self.last_ranks)
        if session.member is not None:
            del self._awaited[profile.name]
        if self.generation is not None:
            if profile.name in self.last_ranks:
                self._last_call_ends_at = None
            if self.generation.live:
                tell_standby([candidate], True)

    def _check_workers(self, terms: JobSpec, newcomer: MemberSpec) -> None:
        running = self.generation if self.generation is not None and self.generation.live else None
        try:
            worker_limit.check_newcomer(self._context.limits, terms, newcomer.slots, self.lobby, running)
        except LimitError as error:
            if terms is self.terms:  # a stray of another size must not end the job
                self.newcomer_refused(error)
            raise

    def _refuse_candidates(self, error: LimitError) -> None:
        refusal = Reply.of_error(error)
        for candidate in self.lobby.take_everyone():
            candidate.session.candidate = None
            candidate.request.answer(refusal)
            if candidate.session.member is not None:
                self._unseat(candidate.session.member)
        self._last_call_ends_at = None
        self.start_afresh_if_deserted()

    def _turn_away(self, candidate: Candidate, conflict: str) -> None:
        self.lobby.note_refusal(conflict)
        candidate.session.candidate = None
        candidate.request.answer(Reply.of_error(Conflict(conflict)))

    def _report(self, member: Member, kind: FailureKind, reason: str) -> None:
        member.generation.report(Cause(member.rank, kind, reason, self._context.now))

    def seat(self, member: Member) -> None:
        member.session.member = self.seated[member.profile.name] = self._awaited[member.profile.name] = member

    def _unseat(self, member: Member) -> None:
        member.session.member = None
        del self.seated[member.profile.name]
        self._awaited.pop(member.profile.name, None)
        member.save()

    def _make_way(self, gone: Session) -> None:
        """Let in those who wanted what `gone` held, before any spare can take it."""
        claimants = self.lobby.take_claims_on(gone)
        self.start_afresh_if_deserted()
        for claimant in claimants:
            if claimant.session.outcome is None:
                self._admit(claimant)
            else:
                claimant.session.candidate = None
                claimant.request.answer(claimant.session.outcome)
        self._seal_when_ready()

    # Sealing

    def _seal_when_ready(self) -> None:
        terms, context = self.terms, self._context
        if terms is None:
            return
        if self.generation is not None and not self.generation.ended:
            self._waiting.tell_soon()
            return
        if self._awaited:
            if context.now < self._seats_kept_until:
                context.alarms.set(self._seal_alarm, self._seats_kept_until)
            else:
                self._give_up_kept_seats()
            return
        came = len(self.lobby.candidates)
        if came < terms.min_size or (size := terms.usable(came)) < terms.min_size:
            return
        if size < terms.largest:
            if self._last_call_ends_at is None:
                self._last_call_ends_at = self.lobby.end_of_last_call(terms, len(self.last_ranks))
            if context.now < self._last_call_ends_at:
                context.alarms.set(self._seal_alarm, self._last_call_ends_at)
                return
        try:
            worker_limit.check_seal(context.limits, size, self.lobby, self.last_ranks)
        except LimitError as error:
            self._refuse_candidates(error)
        else:
            self._seal(size)

    def _give_up_kept_seats(self) -> None:
        late = list(self._awaited.values())
        for member in late:
            self._unseat(member)
        for member in late:
            self._make_way(member.session)

    def _seal(self, size: int) -> None:
        context, lobby = self._context, self.lobby
        survivors = {member.session for member in self.seated.values()}
        for session in survivors:
            session.member = None
        if self.generation is not None:
            context.drop(self.generation.path)
            self.generation.members.clear()

        generation = self.generation = Generation(self, self.job.next_generation(), size)
        generation.save()
        self.job.tell_parent(None)
        self.seated, self.last_ranks, seat = seat_members(
            generation, size, lobby, self.last_ranks, survivors, self.restarts
        )
        self._awaited = dict(zip(self.last_ranks, generation.members, strict=True))  # by rank, as they are listed

        self.onlookers.sealed(generation)
        lobby.forget_past()
        self._seats_kept_until, self._last_call_ends_at, self._waiting.told = math.inf, None, 0
        tell_standby(lobby.candidates.values(), True)
        context.tally.generations_sealed += 1
        self.lateness.keep_only(self.seated)
        self.job.log(
            "generation_sealed",
            f"generation {generation.number} sealed with {counted(size, 'member')}, "
            f"{counted(seat.world_size, 'worker')} and {counted(len(lobby), 'spare')}",
        )
        if seat.warning:
            self.job.log("address_warning", seat.warning, logging.WARNING)
