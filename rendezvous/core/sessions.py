"""Sessions and their requests, each of which takes effect exactly once.

A client sends every request on a lane, and reuses the lane only when it has no more interest in that request.
So the server need only remember the last request of each lane: a retry finds its reply there, and memory is
bounded by the number of calls that the client has had in flight at once.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from rdzv.protocol.errors import Absentee, Timeout
from rdzv.protocol.framing import Reply
from rendezvous.core.batch import Path, Replies
from rendezvous.core.limits import ENTRY_BYTES

if TYPE_CHECKING:
    from rendezvous.core.generation import Member
    from rendezvous.core.jobs import Job
    from rendezvous.core.lobby import Candidate

OK = Reply("ok")
PONG = Reply("pong")

_UNCHARGED_LANES = 16  # so that a full job can still be emptied and closed
_LANE_BYTES = 2 * ENTRY_BYTES
_SILENT_SECONDS_MAX = 45.0  # a heartbeat comes every third of the ttl, and at least every 30 s


class Holdup(NamedTuple):
    """Why a request is still waiting."""

    text: str
    missing: Sequence[int] = ()  # as ranges
    absent: Sequence[Absentee] = ()


class Wait(ABC):
    """Whatever a request is parked on."""

    __slots__ = ()

    stands = False  # whether the request counts even while nobody listens for its reply

    @abstractmethod
    def describe(self) -> str:
        """Completes "waiting ...", for those who in turn wait for this member."""

    def withdraw(self, request: Request) -> None:  # noqa: B027
        """Forget a request that does not stand."""

    def give_up(self, request: Request) -> None:
        """As `withdraw`, when the caller's time is up and not merely its connection lost."""
        self.withdraw(request)

    def explain(self) -> Holdup:
        return Holdup(f"waiting {self.describe()}")


class Request:
    __slots__ = ("generation", "id", "kept", "lane", "listening", "session", "wait")

    def __init__(self, session: Session, request_id: int, lane: int) -> None:
        self.session = session
        self.id = request_id
        self.lane = lane
        self.generation = 0
        self.listening = True
        self.wait: Wait | None = None
        self.kept: Reply | None = None

    def answer(self, reply: Reply) -> None:
        """Reply to a request that changed nothing, so that a retry may simply run again."""
        self.wait = None
        if self.listening:
            self.listening = False
            self.session.send(reply, self.id)

    def commit(self, reply: Reply) -> None:
        """Reply to a request that took effect, and keep the reply for a retry."""
        session = self.session
        if session.lanes.get(self.lane) is self:
            self.kept = reply
            if session.context.keeps_rows or reply.size > ENTRY_BYTES:
                session.context.save((*session.path, self.lane), (self.id, *session.job.replies.hold(reply)))
            self.answer(reply)

    def expire(self) -> None:
        wait = self.wait
        if wait is not None and self.listening:
            text, missing, absent = wait.explain()
            self.answer(Reply.of_error(Timeout(f"timed out {text}", missing, absent)))
            if wait.stands:
                self.wait = wait
            else:
                wait.give_up(self)

    def abandon(self) -> None:
        self.listening = False
        wait = self.wait
        if wait is not None and not wait.stands:
            self.wait = None
            wait.withdraw(self)


class Session:
    __slots__ = (
        "address",
        "applied",
        "attempt",
        "candidate",
        "connection",
        "context",
        "disconnected_at",
        "generations",
        "heard_at",
        "held_back",
        "id",
        "job",
        "lane_bytes",
        "lanes",
        "lease_check_at",
        "member",
        "only_looks",
        "opens_all",
        "outcome",
        "reconnect_grace",
        "told_at",
        "ttl",
    )

    def __init__(self, job: Job, session_id: bytes, ttl: float, reconnect_grace: float) -> None:
        self.context = job.context
        self.job = job
        self.id = session_id
        self.ttl = ttl
        self.reconnect_grace = reconnect_grace
        self.lanes: dict[int, Request] = {}
        self.lane_bytes = 0

        self.connection: int | None = None
        self.attempt = 0
        self.only_looks = False  # by its last request
        self.opens_all = False  # by the token of its present connection
        self.address = ""
        self.heard_at = self.disconnected_at = self.context.now
        self.told_at = -math.inf
        self.lease_check_at = math.inf
        self.held_back: Replies | None = None  # goes out before whatever it is told next

        self.applied = False  # whether it has asked to join, and so must hear when the job closes
        self.candidate: Candidate | None = None
        self.member: Member | None = None
        self.generations: tuple[int, ...] = ()  # its last two, whose endings it may not have heard
        self.outcome: Reply | None = None

    @property
    def path(self) -> Path:
        return (*self.job.path, "session", self.id)

    @property
    def is_silent(self) -> bool:
        """Its connection is down, or it has missed a heartbeat."""
        return self.connection is None or self.context.now - self.heard_at > min(self.ttl / 2, _SILENT_SECONDS_MAX)

    def save(self) -> None:
        if self.context.keeps_rows:
            outcome = self.outcome and (self.job.replies.serial_of(self.outcome) or self.outcome.payload)
            row = self.ttl, self.reconnect_grace, self.applied, self.generations, outcome, self.attempt
            self.context.save(self.path, row)

    def send(self, reply: Reply, request_id: int = 0) -> None:
        if (connection := self.connection) is None:
            return
        batch = self.context.batch
        if connection in batch.sends:
            batch.sends[connection].append((request_id, reply))
        elif self.held_back is None:
            batch.sends[connection] = [(request_id, reply)]
        else:
            self.held_back.append((request_id, reply))
            batch.sends[connection], self.held_back = self.held_back, None
        batch.reply_bytes += reply.size
        self.told_at = self.context.now

    def begin(self, request_id: int, lane: int) -> Request | None:
        """The request to run, or None for a retry that the lane's record has dealt with."""
        last = self.lanes.get(lane)
        if last is not None:
            if request_id > last.id:
                if last.wait is not None:
                    last.abandon()
                if last.kept is not None and (self.context.keeps_rows or last.kept.size > ENTRY_BYTES):
                    self.job.replies.release(last.kept)
                    self.context.drop((*self.path, lane))
            elif request_id < last.id:
                return None
            elif last.kept is not None:
                self.send(last.kept, request_id)
                return None
            elif last.wait is not None:
                last.listening = True
                return None
        elif len(self.lanes) >= _UNCHARGED_LANES:
            self.job.lanes.charge(_LANE_BYTES)
            self.lane_bytes += _LANE_BYTES
        request = self.lanes[lane] = Request(self, request_id, lane)
        return request

    def cancel(self, request_id: int, lane: int) -> None:
        request = self.lanes.get(lane)
        if request is not None and request.id == request_id:
            request.expire()

    def explain(self, request_id: int, lane: int) -> None:
        request = self.lanes.get(lane)
        if request is not None and request.id == request_id and request.wait is not None:
            self.send(Reply("holdup", (request_id, request.wait.explain().text)))

    def parked(self) -> list[Request]:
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
                self.job.replies.release(request.kept)
        self.lanes.clear()
        self.job.lanes.adjust(-self.lane_bytes)
        if self.outcome is not None:
            self.job.replies.release(self.outcome)
