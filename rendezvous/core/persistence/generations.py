"""The rows of a job's latest generation: its members, its cause and its open rounds."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rdzv.protocol.errors import FailureKind, WireError, error_from_wire
from rdzv.protocol.messages import MemberSpec
from rendezvous.core.base.context import Path
from rendezvous.core.compat.pmi import Pmi
from rendezvous.core.jobs.job import Job
from rendezvous.core.membership.causes import Cause
from rendezvous.core.membership.generation import Generation, GenerationRecorder, Member
from rendezvous.core.persistence.changes import ChangeLog, RowTree, Writer
from rendezvous.core.persistence.sessions import restore_request
from rendezvous.core.persistence.stores import StoreWriter
from rendezvous.core.sessions.session import LaneRequest, Session
from rendezvous.core.sync.collectives import Collective
from rendezvous.core.sync.round import Round, RoundKey
from rendezvous.core.sync.rounds import RoundRecorder


class GenerationRow(NamedTuple):
    number: int
    cause: Cause | None
    closes_job: bool
    ended: bool
    worker_cause: Cause | None
    is_last: bool = False


class MemberRow(NamedTuple):
    session_id: bytes
    spec: MemberSpec
    stayed: bool
    is_seated: bool


class GoneRow(NamedTuple):
    kind: FailureKind


class RoundRow(NamedTuple):
    key: RoundKey
    collective: Collective | None
    refusal: WireError | None


class ArrivalRow(NamedTuple):
    request_id: int
    lane: int
    parts: Sequence[bytes]


class RoundWriter(Writer, RoundRecorder):
    def __init__(self, log: ChangeLog, path: Path) -> None:
        super().__init__(log, path)
        self._serials: dict[Round, int] = {}

    def round_changed(self, round_: Round) -> None:
        serial = self._serials.setdefault(round_, self._log.next_serial())
        refusal = None if round_.refusal is None else round_.refusal.to_wire()
        self._log.put((*self._path, serial), RoundRow(round_.key, round_.collective, refusal))

    def arrived(self, round_: Round, rank: int, request: LaneRequest, parts: Sequence[bytes]) -> None:
        self._log.put((*self._path, self._serials[round_], rank), ArrivalRow(request.id, request.lane, parts))

    def round_ended(self, round_: Round) -> None:
        self._log.drop((*self._path, self._serials.pop(round_)))

    def cleared(self) -> None:
        self._serials = {}
        self._log.drop(self._path)

    def restore(self, node: RowTree, generation: Generation) -> None:
        for serial, child in node.in_order():
            (kind, name, ranges), collective, refusal = RoundRow(*child.row)
            round_ = generation.rounds.start(
                RoundKey(kind, name, tuple(ranges)), collective and Collective(*collective)
            )
            round_.refusal = None if refusal is None else error_from_wire(refusal)
            self._serials[round_] = self._log.restore_serial(serial)
            for rank, arrival in child.children.items():
                request_id, lane, parts = ArrivalRow(*arrival.row)
                request = restore_request(generation.members[rank].session, request_id, lane)
                generation.rounds.charge_for(round_, parts)
                round_.arrive(rank, request, parts)
                if round_.refusal:  # it has had its answer
                    request.wait = None
                    round_.requests.clear()


class GenerationWriter(Writer, GenerationRecorder):
    store: StoreWriter
    process_manager_store: StoreWriter
    rounds: RoundWriter

    def __init__(self, log: ChangeLog, path: Path) -> None:
        super().__init__(log, path)
        self.store = StoreWriter(log, (*path, "store"))
        self.process_manager_store = StoreWriter(log, (*path, "pmi"))
        self.rounds = RoundWriter(log, (*path, "round"))

    def sealed(self, generation: Generation) -> None:
        self.changed(generation)
        for member in generation.members:
            self._put_member(member, is_seated=True)

    def changed(self, generation: Generation) -> None:
        row = GenerationRow(*(getattr(generation, field) for field in GenerationRow._fields))
        self._log.put(self._path, row)

    def member_gone(self, rank: int, kind: FailureKind) -> None:
        self._log.put((*self._path, "gone", rank), GoneRow(kind))

    def member_unseated(self, member: Member) -> None:
        self._put_member(member, is_seated=False)

    def dropped(self) -> None:
        self._log.drop(self._path)

    def _put_member(self, member: Member, is_seated: bool) -> None:
        row = MemberRow(member.session.id, member.spec, member.stayed, is_seated)
        self._log.put((*self._path, "member", member.rank), row)

    def restore(self, node: RowTree, job: Job) -> None:
        row, membership = GenerationRow(*node.row), job.membership
        generation = membership.generation = job.new_generation(row.number, len(node["member"].children))
        generation.live, generation.ended = not row.ended, row.ended
        generation.gone = {rank: GoneRow(*child.row).kind for rank, child in node["gone"].children.items()}
        _restore_members(node["member"], job, generation)
        self.store.restore(node["store"], generation.kv.store)
        if node["pmi"].children:
            self.process_manager_store.restore(node["pmi"], Pmi.of(generation).store)
        self.rounds.restore(node["round"], generation)
        _forget_lanes_of_departed(job, generation)
        if row.ended:
            generation.is_last, generation.cause = row.is_last, row.cause and Cause(*row.cause)
            membership.await_rejoins()
        elif row.cause is not None:
            generation.report(Cause(*row.cause)._replace(at=job.context.now), row.closes_job)
        elif row.worker_cause is not None:
            generation.expect_worker_exit(Cause(*row.worker_cause)._replace(at=job.context.now))


def _restore_members(node: RowTree, job: Job, generation: Generation) -> None:
    sessions, membership = {session.id: session for session in job.sessions}, job.membership
    for rank, child in node.in_order():
        row = MemberRow(*child.row)
        session = sessions.get(row.session_id) or Session(job.session_scope, row.session_id, 0, 0)  # one that has gone
        member = Member(generation, rank, session, MemberSpec(*row.spec), row.stayed)
        generation.members.append(member)
        membership.seats.last_ranks[member.spec.name] = rank
        if row.is_seated:
            membership.seats.add(member)
            membership.disconnected(session)


def _forget_lanes_of_departed(job: Job, generation: Generation) -> None:
    """Their arrivals still count, but a reply that was kept for one would be a row without a session."""
    for member in generation.members:
        if member.session not in job.sessions:
            member.session.lanes.clear()
