"""Watches one generation for a hang: nothing has moved for a time, and ranks wait, or none of them works.

Agents say with their heartbeats how long ago a worker last moved, and the server sees its own barriers and keys. Only
when all that has stood still does it ask the agents where each worker is. Only a hang's start is stored: after a
restart of the server, the agents' next summaries bring the rest back.
"""

from __future__ import annotations

import logging
import math
from binascii import crc32
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import chain, count, filterfalse
from typing import Literal, NamedTuple

from rdzv.protocol.messages import HANG_WARNING_SECONDS, REASON_LENGTH_MAX, WATCHED_WORKERS_MAX, Progress
from rdzv.protocol.reports import HostReport, Purpose, Stack, WorkerReport, WorkerState
from rendezvous.core.base.requests import Reply, Request, WaitList
from rendezvous.core.base.timers import Timer
from rendezvous.core.base.wording import quote
from rendezvous.core.jobs.hangs.diagnosis import (
    Diagnosis,
    Meeting,
    OwnWait,
    diagnose,
    diagnose_stall,
    finished_ranks,
    name_ranks,
    waits_among,
    waits_in_mpi,
    with_gpu_waits_settled,
)
from rendezvous.core.jobs.hangs.inspection import Inspection
from rendezvous.core.jobs.hangs.stacks import MergedStacks, Ranks
from rendezvous.core.jobs.hangs.stragglers import Shares, Straggler, find_stragglers
from rendezvous.core.membership.causes import Cause
from rendezvous.core.membership.generation import Generation, Member

_KEPT_STACKS_BYTES, _SHOWN_STACKS_BYTES = 32 * 1024, 1024 * 1024
_CLEAR_SECONDS = 1.0
_REPEAT_SECONDS_MIN = 5.0
_STALL_SECONDS_MIN = 5.0  # Work is measured over seconds.
_RETURN_SECONDS = 5.0  # Requests that are sent again to a restarted server look like moves.
_SAME_MOMENT_SECONDS = 2.0


class HungSince(NamedTuple):
    """The stored start of the current hang, in Unix time."""

    get: Callable[[], float | None]
    set: Callable[[float | None], None]


class _Evidence(NamedTuple):
    workers: dict[int, WorkerReport]
    members: dict[int, Member]  # by the rank of each worker
    is_whole: bool  # whether every agent could have told of a move


class HangWatch:
    """`meeting` gives the job in which the workers meet: the workers' job, or with no agents the job itself."""

    def __init__(self, generation: Generation, meeting: Callable[[bool], Meeting | None], stored: HungSince) -> None:
        self._generation = generation
        self._job = generation.job
        self._context = generation.context
        self._meeting = meeting
        self._progress: dict[int, Progress] = {}  # by node rank, of the agents that watch their workers
        self._warning, self._timeout = HANG_WARNING_SECONDS, math.inf
        self._inspections: dict[int, Inspection] = {}
        self._serials = count(1)
        self._is_checking = self._is_listing = False
        self._checked_at = -math.inf
        self._review: Literal["not begun", "open", "done"] = "not begun"
        self._stack_requests = WaitList("for the agents to send their workers' stacks")
        self._timer = Timer(self._check)
        self._hang: Hang | None = None
        self._fatal: Hang | None = None  # the hang that was offered as the generation's cause
        self._job.moved_at = self._worked_at = self._began_at = self._context.now
        self._stored = stored
        self._agents_moved_at = self._agents_worked_at = -math.inf  # which may be before this watch began
        self._context.timers.set(self._timer, self._context.now + _RETURN_SECONDS)

    @property
    def hang(self) -> Hang | None:
        hang = self._hang
        return hang if hang is not None and hang.began_at == self._still_since(hang.diagnosis) else None

    @property
    def final_hang(self) -> Hang | None:
        """For the record of a generation that ends: the hang that ended it, or that stood until then."""
        return self._fatal or self.hang

    @property
    def has_agents(self) -> bool:
        return bool(self._progress)

    def stragglers(self) -> list[Straggler]:
        members = self._generation.members
        return find_stragglers(
            [Shares(members[rank].spec.host, p.first_rank, p.samples, p.shares) for rank, p in self._progress.items()]
        )

    def stop(self, ending: Reply) -> None:
        self._context.timers.cancel(self._timer)
        for inspection in self._inspections.values():
            inspection.cancel()
        self._inspections.clear()
        self._stack_requests.answer_all(ending)

    # From the agents

    def note_progress(self, member: Member, progress: Progress) -> None:
        """Where hosts were given different times, the shortest counts."""
        last = self._progress.get(member.rank)
        if last is None:
            self._warning = min(self._warning, progress.warning) if self._progress else progress.warning
            self._timeout = min(self._timeout, progress.timeout)
        self._progress[member.rank] = progress
        if last is None or last.moves != progress.moves:  # The time alone would creep with the network's delay.
            self._agents_moved_at = max(self._agents_moved_at, self._context.now - progress.still_seconds)
            self._job.moved_at = max(self._job.moved_at, self._agents_moved_at)
        if last is None or last.works != progress.works:
            self._agents_worked_at = max(self._agents_worked_at, self._context.now - progress.idle_seconds)
            self._worked_at = max(self._worked_at, self._agents_worked_at)
        if self._hang is not None and self.hang is None:
            self._context.timers.set(self._timer, self._context.now)
        elif last is None or progress.is_waiting > last.is_waiting:
            self._context.timers.set(self._timer, self._job.moved_at + self._patience)

    def add_report(self, member: Member, serial: int, report: HostReport) -> None:
        if (inspection := self._inspections.get(serial)) is not None:
            inspection.add(member, report)

    # Looking for a hang

    @property
    def _patience(self) -> float:
        """A hang that stood when the server was restarted need not last all that time again."""
        may_go_on = self._has_no_own_move and self._stored.get() is not None
        return min(self._warning, self._timeout, _RETURN_SECONDS if may_go_on else math.inf)

    @property
    def _has_no_own_move(self) -> bool:
        return self._job.moved_at <= self._began_at + _RETURN_SECONDS and self._agents_moved_at < self._began_at

    @property
    def _idle_since(self) -> float:
        return max(self._job.moved_at, self._worked_at)

    @property
    def _stall_due(self) -> float:
        return self._idle_since + max(self._patience, _STALL_SECONDS_MIN) if self.has_agents else math.inf

    def _still_since(self, diagnosis: Diagnosis) -> float:
        """Work ends a stall. It does not end a wait for a rank that works on something else."""
        return self._idle_since if diagnosis.verdict == "stalled" else self._job.moved_at

    def _check(self) -> None:
        if not self._generation.live or self._is_checking:
            return
        now, moved_at = self._context.now, self._job.moved_at if self.hang is None else self.hang.began_at
        if self.hang is None:
            self._clear()
        due = moved_at + self._patience
        if self._checked_at >= due:
            due = self._checked_at + max(self._patience, _REPEAT_SECONDS_MIN)
            due = min(due, self._stall_due) if self._checked_at < self._stall_due else due
            due = min(due, moved_at + self._timeout) if self._checked_at < moved_at + self._timeout else due
        if now < due:
            self._context.timers.set(self._timer, min(due, now + _CLEAR_SECONDS) if self._hang else due)
        elif not (self._has_waiting_worker() or any(self._own_waits()) or now >= self._stall_due):
            self._clear()
            self._context.timers.set(self._timer, min(now + self._patience, self._stall_due))
        elif self.has_agents:
            self._is_checking = True
            self._inspect("hang", self._conclude)
        else:
            self._conclude(None)

    def _has_waiting_worker(self) -> bool:
        is_closing = self._generation.rounds.is_closing
        return any(each.is_waiting and not is_closing(rank) for rank, each in self._progress.items())

    def _conclude(self, inspection: Inspection | None) -> None:
        now, moved_at = self._context.now, self._job.moved_at
        self._is_checking = False
        if self._generation.live and now >= moved_at + self._patience:
            self._checked_at = now
            evidence = self._evidence(inspection)
            if (diagnosis := self._diagnose(evidence) or self._diagnose_stall(evidence, inspection)) is None:
                self._clear()
            else:
                hang = self._as_hang(diagnosis, evidence, inspection)
                self._announce(hang)
                is_sure = evidence.is_whole and (diagnosis.verdict == "stalled" or self._is_sure_of_a_wait(evidence))
                if now >= hang.began_at + self._timeout and is_sure:
                    self._blame(hang, hang.cause(f"nothing moved for {self._timeout:g} s (--hang-timeout)"))
        self._check()

    def _is_sure_of_a_wait(self, evidence: _Evidence) -> bool:
        """A request for a key may be from a thread or a task that only watches for it."""
        has_blocked_worker = any(worker.wait for worker in evidence.workers.values())
        return has_blocked_worker or any(wait.absent is not None for wait in self._own_waits())

    def _announce(self, hang: Hang) -> None:
        is_new, self._hang = self.hang is None, hang
        if is_new:
            self._context.counters.hangs += 1
            seconds, text = f"{self._context.unix_time() - hang.since:.0f} s", hang.diagnosis.describe()
            if hang.since != self._stored.get():
                self._stored.set(hang.since)
                host = next((each.host for each in hang.diagnosis.suspects), "")
                self._job.tell("hang", f"nothing has moved for {seconds}: {text}", host=host, key=round(hang.since))
            self._job.log("hang", f"nothing has moved for {seconds}: {quote(text, 1000)}", logging.WARNING)
            self.tell_agents(f"the job seems hung, as nothing has moved for {seconds}: {text}")

    def _clear(self) -> None:
        if self._hang is not None or not self._has_no_own_move:
            self._stored.set(None)
        if self._hang is not None:
            seconds = f"{self._context.unix_time() - self._hang.since:.0f} s"
            self._hang = None
            self._job.log("hang_cleared", f"it moves again, after {seconds}")
            self.tell_agents(f"the job moves again, after {seconds}")

    def tell_agents(self, text: str) -> None:
        event = Reply("notice", (self._generation.number, text))
        for member in self._generation.members:
            if member.spec.is_agent or member.rank in self._progress:
                member.session.send(event)

    # A failure that may be another rank's fault

    def is_reviewing(self, cause: Cause) -> bool:
        """Whether the announcement of this cause must wait. It is then made from here."""
        if self._review == "not begun" and self.has_agents and cause.symptom:
            self._review = "open"
            if (hang := self.hang) is not None and cause.symptom != "lost_peer":
                self._blame(hang, hang.cause_behind(cause))
                self._review = "done"
            else:
                self._inspect("failure", self._finish_review)
        return self._review == "open"

    def _finish_review(self, inspection: Inspection) -> None:
        self._review, cause = "done", self._generation.cause
        if cause is not None and cause.symptom:
            evidence = self._evidence(inspection)
            if cause.symptom == "waited":
                self._review_exit(cause, evidence, inspection)
            elif cause.symptom == "timed_out" or inspection.has_timed_out:
                diagnosis = None if self.hang else self._diagnose(evidence)
                if hang := self.hang or (diagnosis and self._as_hang(diagnosis, evidence, inspection)):
                    self._blame(hang, hang.cause_behind(cause))
            elif better := blame_for_complaint(cause, evidence.workers, evidence.members):
                self._generation.replace_cause(better)
        self._generation.announce_when_sure()

    def _review_exit(self, cause: Cause, evidence: _Evidence, inspection: Inspection) -> None:
        """Its wait may have ended well. Only a rank that still runs, and is still behind, shows that it did not."""
        diagnosis = self._diagnose(evidence)
        suspects = [evidence.workers.get(each.rank) for each in diagnosis.suspects] if diagnosis else []
        if diagnosis and suspects and all(each and each.state not in ("failed", "left") for each in suspects):
            hang = self._as_hang(diagnosis, evidence, inspection)
            self._blame(hang, hang.cause_behind(cause))
        else:
            self._generation.replace_cause(cause._replace(symptom=None))

    def _blame(self, hang: Hang, cause: Cause) -> None:
        self._fatal = hang
        if self._generation.live:
            self._generation.report(cause)
        else:
            self._generation.replace_cause(cause)

    # Stacks for an operator

    def list_stacks(self, request: Request, as_reply: Callable[[MergedStacks], Reply]) -> None:
        """Requests that come during an inspection share its answer."""
        if not self._is_listing:
            self._is_listing = True
            self._inspect("stacks", partial(self._send_stacks, as_reply))
        self._stack_requests.add(request)

    def _send_stacks(self, as_reply: Callable[[MergedStacks], Reply], inspection: Inspection) -> None:
        self._is_listing = False
        for member in self._generation.members:
            if not inspection.workers.get(member.rank):
                self._unreported(member, inspection)
        reply = as_reply(inspection.stacks.merged(min(_SHOWN_STACKS_BYTES, self._context.limits.max_frame_bytes // 8)))
        self._stack_requests.answer_all(reply)

    # Evidence

    def _inspect(self, purpose: Purpose, on_done: Callable[[Inspection], None]) -> None:
        serial, generation = next(self._serials), self._generation

        def finish(inspection: Inspection) -> None:
            del self._inspections[serial]
            on_done(inspection)

        question = Reply("inspect", (generation.number, serial, purpose, self._patience / 2))
        # An agent that has only just started may not have sent a summary yet.
        agents = (member.rank for member in generation.members if member.spec.is_agent or member.rank in self._progress)
        asked = agents if purpose == "stacks" else self._progress
        connected = (rank for rank in asked if generation.members[rank].session.connection is not None)
        expected = filterfalse(generation.rounds.is_closing, connected)
        self._inspections[serial] = Inspection(generation, expected, question, finish)

    def _evidence(self, inspection: Inspection | None) -> _Evidence:
        """Fills in the workers of the members that did not answer, in the inspection's stacks too."""
        generation, workers, members = self._generation, {}, {}
        for member in generation.members:
            for report in (inspection and inspection.workers.get(member.rank)) or self._unreported(member, inspection):
                workers[report.rank], members[report.rank] = report, member
        if (meeting := self._meeting(self.has_agents)) is not None:
            for rank in workers.keys() & finished_ranks(meeting):
                workers[rank] = WorkerReport(rank, "left", workers[rank].where, "is in the exit barrier")
        is_whole = all(rank in self._progress or generation.rounds.is_closing(rank) for rank in range(generation.size))
        is_whole &= inspection is None or not inspection.is_partial
        return _Evidence(with_gpu_waits_settled(workers), members, is_whole)

    def _unreported(self, member: Member, inspection: Inspection | None) -> Iterator[WorkerReport]:
        """Notes the member's workers in the inspection's stacks. Like an agent, it reports only the first ones."""
        ranks, progress = self._generation.worker_ranks(member.rank), self._progress.get(member.rank)
        if progress is not None:
            ranks = range(progress.first_rank, progress.first_rank + len(progress.shares))
        has_not_answered = inspection is not None and member.rank in inspection.unanswered
        state: WorkerState
        if self._generation.rounds.is_closing(member.rank):
            state, note = "left", "has finished"
        elif member.session.is_silent or (has_not_answered and progress is not None):
            state, note = "held", "is on a host that does not answer"
        else:
            state, note = "unknown", "is not watched by an agent"
        if inspection is not None and ranks:
            inspection.stacks.add(Stack(note, "", ranks), member.spec.host)
        return (WorkerReport(rank, state, note=note) for rank in ranks[:WATCHED_WORKERS_MAX])

    def _own_waits(self) -> Iterator[OwnWait]:
        meeting = self._meeting(self.has_agents)
        return chain(waits_in_mpi(self._generation), waits_among(meeting) if meeting else ())

    def _diagnose(self, evidence: _Evidence) -> Diagnosis | None:
        hosts = {rank: member.spec.host for rank, member in evidence.members.items()}
        return diagnose(evidence.workers, hosts, self._own_waits())

    def _diagnose_stall(self, evidence: _Evidence, inspection: Inspection | None) -> Diagnosis | None:
        """A host that has not answered may be working."""
        if inspection is None or not evidence.is_whole or self._context.now < self._stall_due:
            return None
        running = filterfalse(self._generation.rounds.is_closing, range(self._generation.size))
        return diagnose_stall(evidence.workers) if all(map(inspection.workers.get, running)) else None

    def _as_hang(self, diagnosis: Diagnosis, evidence: _Evidence, inspection: Inspection | None) -> Hang:
        suspect = diagnosis.suspects[0].rank if diagnosis.suspects else -1
        stacks = inspection.stacks.merged(_KEPT_STACKS_BYTES, suspect) if inspection else MergedStacks()
        began_at = self._still_since(diagnosis)
        is_known = self._hang is not None and self._hang.began_at == began_at
        since = self._hang.since if self._hang and is_known else self._true_start(began_at, diagnosis)
        return Hang(diagnosis, stacks, evidence.members[suspect].rank if suspect >= 0 else -1, began_at, since)

    def _true_start(self, began_at: float, diagnosis: Diagnosis) -> float:
        """In Unix time. The limits count from a restart of the server, but the hang may be older."""
        if not self._has_no_own_move:
            return self._context.unix_time_of(began_at)
        moved_at = max(self._agents_moved_at, self._agents_worked_at if diagnosis.verdict == "stalled" else -math.inf)
        since = self._context.unix_time_of(moved_at if self.has_agents else began_at)
        stored = self._stored.get()
        return (
            stored if stored is not None and (not self.has_agents or since < stored + _SAME_MOMENT_SECONDS) else since
        )


class Hang(NamedTuple):
    diagnosis: Diagnosis
    stacks: MergedStacks
    node_rank: int  # of the first suspect, or -1
    began_at: float  # the last move
    since: float  # the same, in Unix time

    def cause(self, ending: str, detail: str = "") -> Cause:
        reason = f"{self.diagnosis.describe()[: REASON_LENGTH_MAX - len(ending) - 2]}; {ending}"
        where = self.diagnosis.suspects[0].where if self.diagnosis.suspects else ""
        signature = where and f"{crc32(where.encode(errors='replace')):x}"
        return Cause(self.node_rank, "hung", reason, self.began_at, detail, signature=signature)

    def cause_behind(self, complaint: Cause) -> Cause:
        return self.cause(f"then {complaint.reason[: REASON_LENGTH_MAX // 2]}", complaint.detail)


def blame_for_complaint(
    complaint: Cause, workers: Mapping[int, WorkerReport], members: Mapping[int, Member]
) -> Cause | None:
    """gloo closes a rank's connections when it leaves its loop early, and it is the others that fail."""
    if culprits := sorted(rank for rank, worker in workers.items() if worker.is_culprit):
        first = members[culprits[0]]
        reason = f"rank {culprits[0]} {workers[culprits[0]].note}; then {complaint.reason}"
        return complaint._replace(rank=first.rank, kind="raised", reason=reason[:REASON_LENGTH_MAX], symptom=None)
    left = sorted(rank for rank, worker in workers.items() if worker.state == "left")
    if not left or 2 * len(left) > len(workers):
        return None
    first = members[left[0]]
    text = f"{name_ranks(Ranks.of(left))} left early, while others still needed {'it' if len(left) == 1 else 'them'}"
    text += f" (rank {left[0]} on {first.spec.host} {workers[left[0]].note})"
    return complaint._replace(rank=first.rank, reason=f"{text}; then {complaint.reason}"[:REASON_LENGTH_MAX])
