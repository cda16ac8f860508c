"""The rows of a job's sessions, and of the replies that they keep for a retry."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from rdzv.protocol.errors import WireError
from rendezvous.core.base.context import Path
from rendezvous.core.base.requests import Reply
from rendezvous.core.jobs.job import Job
from rendezvous.core.persistence.changes import ChangeLog, RowTree, Writer
from rendezvous.core.sessions.session import LaneRequest, Session, SessionRecorder


class SessionRow(NamedTuple):
    ttl: float
    reconnect_grace: float
    is_participant: bool
    generations: Sequence[int]
    outcome: WireError | int | None  # a number is the serial of a `LargeReplyRow`
    attempt: int


class LaneRow(NamedTuple):
    request_id: int
    kind: str
    payload: Any


class LargeLaneRow(NamedTuple):
    request_id: int
    reply_serial: int


class LargeReplyRow(NamedTuple):
    kind: str
    payload: Any
    size: int


class SessionWriter(Writer, SessionRecorder):
    def __init__(self, log: ChangeLog, path: Path, job: Job) -> None:
        super().__init__(log, path)
        self._job = job
        self._serials: dict[Reply, int] = {}  # of the large replies

    def sessions_changed(self, *sessions: Session) -> None:
        participants = self._job.participants
        for each in sessions:
            generations, kept = participants.generations.get(each), participants.kept_outcomes.get(each)
            outcome = None if kept is None else self._serials.get(kept, kept.payload)
            row = SessionRow(
                each.ttl, each.reconnect_grace, generations is not None, generations or (), outcome, each.attempt
            )
            self._log.put((*self._path, "session", each.id), row)

    def session_ended(self, session: Session) -> None:
        self._log.drop((*self._path, "session", session.id))

    def reply_kept(self, request: LaneRequest, reply: Reply) -> None:
        serial = self._serials.get(reply)
        row = LaneRow(request.id, reply.kind, reply.payload) if serial is None else LargeLaneRow(request.id, serial)
        self._log.put((*self._path, "session", request.session.id, request.lane), row)

    def reply_forgotten(self, request: LaneRequest) -> None:
        self._log.drop((*self._path, "session", request.session.id, request.lane))

    def large_reply_held(self, reply: Reply) -> None:
        serial = self._serials.setdefault(reply, self._log.next_serial())
        self._log.put((*self._path, "reply", serial), LargeReplyRow(reply.kind, reply.payload, reply.size))

    def large_reply_released(self, reply: Reply) -> None:
        self._log.drop((*self._path, "reply", self._serials.pop(reply)))

    def restore(self, node: RowTree) -> None:
        large = {serial: Reply(*LargeReplyRow(*child.row)) for serial, child in node["reply"].children.items()}
        self._serials = {reply: self._log.restore_serial(serial) for serial, reply in large.items()}
        for session_id, child in node["session"].children.items():
            if child.row:
                self._restore_session(session_id, child, large)

    def drop_orphans(self, node: RowTree) -> None:
        """Format 1 may hold a reply for a member that had gone, with no row of its session."""
        for session_id, child in node["session"].children.items():
            if not child.row:
                self._log.drop((*self._path, "session", session_id))
        for reply in [reply for reply in self._serials if reply not in self._job.session_scope.holders]:
            self.large_reply_released(reply)

    def _restore_session(self, session_id: bytes, node: RowTree, large: dict[int, Reply]) -> None:
        job, row = self._job, SessionRow(*node.row)
        session = Session(job.session_scope, session_id, row.ttl, row.reconnect_grace)
        session.attempt, job.sessions[session] = row.attempt, None
        if row.is_participant:
            job.participants.generations[session] = tuple(row.generations)
        if row.outcome is not None:
            outcome = large[row.outcome] if isinstance(row.outcome, int) else Reply("error", row.outcome)
            job.participants.keep_outcome([session], outcome)
        for lane, child in node.children.items():
            if len(child.row) == len(LargeLaneRow._fields):
                request_id, serial = LargeLaneRow(*child.row)
                reply = large[serial]
            else:
                request_id, kind, payload = LaneRow(*child.row)
                reply = Reply(kind, payload)
            restore_request(session, request_id, lane).kept = reply
            session.scope.hold(reply)


def restore_request(session: Session, request_id: int, lane: int) -> LaneRequest:
    request = LaneRequest(session, request_id, lane)
    request.listening = False
    last = session.lanes.get(lane)
    if last is None or last.id < request_id:
        session.lanes[lane] = request
    return request
