"""Sessions and their requests, each of which takes effect exactly once.

A client sends every request on a lane, and reuses the lane only when it has no more interest in that request.
So the server need only remember the last request of each lane: a retry finds its reply there, and memory is
bounded by the number of calls that the client has had in flight at once.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from rdzv.protocol.errors import Timeout
from rendezvous.core.base.context import JobScope
from rendezvous.core.base.limits import ENTRY_BYTES, Account
from rendezvous.core.base.requests import Reply, Request

_UNCHARGED_LANES = 16  # so that a full job can still be emptied and closed
_LANE_BYTES = 2 * ENTRY_BYTES
_SILENT_SECONDS_MAX = 45.0  # a heartbeat comes every third of the ttl, and at least every 30 s


class SessionRecorder:
    def sessions_changed(self, *sessions: Session) -> None: ...
    def session_ended(self, session: Session) -> None: ...
    def reply_kept(self, request: LaneRequest, reply: Reply) -> None: ...
    def reply_forgotten(self, request: LaneRequest) -> None: ...
    def large_reply_held(self, reply: Reply) -> None: ...
    def large_reply_released(self, reply: Reply) -> None: ...


class SessionScope:
    """What the sessions of one job share. A large reply is counted and stored once, however many of them keep it."""

    def __init__(self, job: JobScope, recorder: SessionRecorder) -> None:
        self.job = job
        self.recorder = recorder
        self.lanes_account = Account(job.account, ignoring=job.waits_account)
        self.holders: dict[Reply, int] = {}

    def hold(self, reply: Reply, times: int = 1) -> None:
        if reply.size > ENTRY_BYTES and times:
            if reply not in self.holders:
                self.recorder.large_reply_held(reply)
                self.job.account.adjust(reply.size)
            self.holders[reply] = self.holders.get(reply, 0) + times

    def release(self, reply: Reply) -> None:
        if reply.size > ENTRY_BYTES:
            self.holders[reply] -= 1
            if not self.holders[reply]:
                del self.holders[reply]
                self.recorder.large_reply_released(reply)
                self.job.account.adjust(-reply.size)


class LaneRequest(Request):
    __slots__ = ("id", "kept", "lane", "listening", "session")

    def __init__(self, session: Session, request_id: int, lane: int) -> None:
        self.session = session
        self.id = request_id
        self.lane = lane
        self.listening = True  # whether the client still expects a reply
        self.wait = None
        self.kept: Reply | None = None

    def answer(self, reply: Reply) -> None:
        self.wait = None
        if self.listening:
            self.listening = False
            self.session.send(reply, self.id)

    def commit(self, reply: Reply) -> None:
        session = self.session
        if session.lanes.get(self.lane) is self:
            self.kept = reply
            if reply.size:
                session.scope.hold(reply)
            session.scope.recorder.reply_kept(self, reply)
            self.answer(reply)

    def time_out(self) -> None:
        wait = self.wait
        if wait is not None and self.listening:
            text, missing, absent = wait.explain()
            self.answer(Reply.of_error(Timeout(f"timed out {text}", missing, absent)))
            if wait.outlasts_caller:
                self.wait = wait
            else:
                wait.time_out(self)

    def abandon(self) -> None:
        self.listening = False
        wait = self.wait
        if wait is not None and not wait.outlasts_caller:
            self.wait = None
            wait.withdraw(self)


class Session:
    __slots__ = (
        *("attempt", "context", "expiry", "id", "scope"),  # identity
        *("connection", "disconnected_at", "heard_at", "lease_check_at", "reconnect_grace", "ttl"),  # lease
        *("lane_bytes", "lanes"),
    )

    def __init__(self, scope: SessionScope, session_id: bytes, ttl: float, reconnect_grace: float) -> None:
        self.scope = scope
        self.context = scope.job.context
        self.expiry = 0  # of the token that it has proved
        self.id = session_id
        self.attempt = 0  # the client numbers its connections, so that an older one cannot replace a newer

        self.ttl = ttl
        self.reconnect_grace = reconnect_grace
        self.connection: int | None = None
        self.heard_at = self.disconnected_at = self.context.now
        self.lease_check_at = math.inf

        self.lanes: dict[int, LaneRequest] = {}
        self.lane_bytes = 0

    @property
    def is_silent(self) -> bool:
        """Its connection is down, or it has missed a heartbeat."""
        return self.connection is None or self.context.now - self.heard_at > min(self.ttl / 2, _SILENT_SECONDS_MAX)

    def send(self, reply: Reply, request_id: int = 0) -> None:
        if (connection := self.connection) is None:
            return
        batch = self.context.batch
        if connection in batch.sends:
            batch.sends[connection].append((request_id, reply))
        else:
            batch.sends[connection] = [(request_id, reply)]
        batch.reply_bytes += reply.size

    def begin(self, request_id: int, lane: int) -> LaneRequest | None:
        """The request to run, or None for a retry of one that has already run."""
        last = self.lanes.get(lane)
        if last is not None:
            if request_id > last.id:
                if last.wait is not None:
                    last.abandon()
                if last.kept is not None:
                    if last.kept.size:
                        self.scope.release(last.kept)
                    self.scope.recorder.reply_forgotten(last)
            elif request_id < last.id:
                return None
            elif last.kept is not None:
                self.send(last.kept, request_id)
                return None
            elif last.wait is not None:
                last.listening = True
                return None
        elif len(self.lanes) >= _UNCHARGED_LANES:
            self.scope.lanes_account.charge(_LANE_BYTES)
            self.lane_bytes += _LANE_BYTES
        request = self.lanes[lane] = LaneRequest(self, request_id, lane)
        return request

    def cancel(self, request_id: int, lane: int) -> None:
        request = self.lanes.get(lane)
        if request is not None and request.id == request_id:
            request.time_out()

    def explain(self, request_id: int, lane: int) -> None:
        request = self.lanes.get(lane)
        if request is not None and request.id == request_id and request.wait is not None:
            self.send(Reply("holdup", (request_id, request.wait.explain().text)))

    def parked(self) -> list[LaneRequest]:
        return [request for request in self.lanes.values() if request.wait is not None]

    def activity(self) -> str:
        if self.connection is None:
            return "disconnected"
        for request in self.lanes.values():
            if request.wait is not None and request.listening:
                return f"waiting {request.wait.describe()}"
        return ""

    def forget_requests(self) -> None:
        for request in self.lanes.values():
            request.abandon()
            if request.kept is not None:
                self.scope.release(request.kept)
        self.lanes.clear()
        self.scope.lanes_account.adjust(-self.lane_bytes)


class Participants:
    """The sessions that have asked to join a job. Each must learn how it ended, even once its name is used again."""

    def __init__(self, scope: SessionScope) -> None:
        self._scope = scope
        self.generations: dict[Session, tuple[int, ...]] = {}  # each one's last two
        self.kept_outcomes: dict[Session, Reply] = {}  # the answer to any further join, once its job has closed

    def add(self, session: Session) -> None:
        if session not in self.generations:
            self.generations[session] = ()
            self._scope.recorder.sessions_changed(session)

    def remove(self, session: Session) -> None:
        self.generations.pop(session, None)
        if outcome := self.kept_outcomes.pop(session, None):
            self._scope.release(outcome)

    def sealed(self, number: int, sessions: Collection[Session]) -> None:
        for session in sessions:
            self.generations[session] = (*self.generations[session][-1:], number)
        self._scope.recorder.sessions_changed(*sessions)

    def job_closed(self, outcome: Reply) -> None:
        self.keep_outcome([session for session in self.generations if session not in self.kept_outcomes], outcome)

    def keep_outcome(self, sessions: Collection[Session], outcome: Reply) -> None:
        self.kept_outcomes |= dict.fromkeys(sessions, outcome)
        self._scope.hold(outcome, len(sessions))
        self._scope.recorder.sessions_changed(*sessions)
