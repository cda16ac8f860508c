"""Ties each connection to a session and its job: the greeting, a return over a new connection, and the end."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sized
from dataclasses import dataclass
from typing import Any

from rdzv.protocol.errors import AuthError, Error, InvalidRequest, LimitError, StateLost
from rdzv.protocol.messages import OPERATOR, SESSION_LINGER_SECONDS, VERSION, Fault
from rdzv.protocol.operations import signature
from rendezvous.core.base.context import HangUp
from rendezvous.core.base.limits import RESERVED_DESCRIPTORS, Limits
from rendezvous.core.base.requests import PONG, Reply
from rendezvous.core.base.timers import Timer
from rendezvous.core.jobs.job import Job
from rendezvous.core.jobs.registry import JobRegistry
from rendezvous.core.sessions.access import Access, Challenge, session_id
from rendezvous.core.sessions.leases import Leases, Tombstones
from rendezvous.core.sessions.session import Session

_OPERATORS_MAX = RESERVED_DESCRIPTORS // 4
_RUNNING_JOBS_SHARE = 8  # they may take the server past its limit by an eighth


@dataclass(slots=True)
class Connection:
    """What the core knows of a connection that has greeted."""

    session: Session
    job: Job
    address: str  # the client's own, as it sees it
    ponged_at: float  # when a large frame's progress was last acknowledged


class SessionManager:
    def __init__(self, jobs: JobRegistry, access: Access, tombstones: Tombstones) -> None:
        context = self._context = jobs.context
        self._limits = context.limits
        self._jobs = jobs
        self._access, context.link_correction = access, access.link_correction
        self.tombstones = tombstones
        self.sessions: dict[bytes, Session] = {}
        self.connections: dict[int, Connection] = {}
        self.leases = Leases(context, self)
        self._session_limits = SessionLimits(context.limits, self.sessions, self.connections)
        self._welcome = 0, Reply("welcome", (VERSION, context.limits.max_frame_bytes, None))
        self._ungreeted: dict[int, float] = {}  # new connections, and when they came, oldest first
        self._challenges: dict[int, Challenge] = {}  # of those among them that have said hello
        self._greeting_timer = Timer(self._hang_up_on_ungreeted)

    def adopt_restored(self, sessions: Iterable[Session]) -> None:
        for session in sessions:
            self.sessions[session.id] = session
            self.leases.watch_restored(session)

    # A connection begins

    def connected(self, number: int, now: float) -> None:
        if not self._ungreeted:
            self._context.timers.set(self._greeting_timer, now + self._limits.greeting_seconds)
        self._ungreeted[number] = now

    def greet(self, number: int, operation: str, arguments: list[Any]) -> bool:
        """For a connection with no session yet. Returns whether it is still served."""
        if number not in self._ungreeted:
            return False
        if (challenge := self._challenges.pop(number, None)) is None:
            self._challenge(number, operation, arguments)
            return True
        if operation == "bye":  # The client has not accepted the server's proof.
            raise self._access.mismatch(challenge)
        if operation != "open":
            raise InvalidRequest("the second request must be open")
        if not signature(operation)(arguments):
            raise self._limits.refusal_of(operation, arguments)
        return self._open(number, challenge, arguments)

    def _challenge(self, number: int, operation: str, arguments: list[Any]) -> None:
        if operation != "hello":
            raise InvalidRequest("the first request must be hello")
        if arguments and arguments[0] != VERSION and type(arguments[0]) is int:
            versions = f"the client speaks protocol version {arguments[0]}, and the server {VERSION}"
            raise InvalidRequest(f"{versions}: install the same release of rdzv on both")
        if not signature(operation)(arguments):
            raise self._limits.refusal_of(operation, arguments)
        challenge = self._challenges[number] = self._access.challenge(*arguments[1:])
        self._context.batch.sends[number] = [(0, Reply("challenge", challenge.payload))]

    def _open(self, number: int, challenge: Challenge, arguments: list[Any]) -> bool:
        proof, secret, attempt, resume, ttl, reconnect_grace, address, workers_of = arguments
        job_name, its_id = challenge.job, session_id(secret)
        session = known = self.sessions.get(its_id)
        self._access.check_proof(challenge, proof, known is not None)

        if its_id in self.tombstones.kept_until if known is None else attempt <= known.attempt:
            del self._ungreeted[number]  # a later connection of the same client got here first
            self._context.batch.hang_ups.append(HangUp(number, None))
            return False
        if session is None:
            if resume:
                raise StateLost(
                    f"the server does not know this session of job {job_name!r}: it was restarted, "
                    f"or was out of reach for over {SESSION_LINGER_SECONDS / 60:g} minutes"
                )
            is_operator = address == OPERATOR and not workers_of and self._session_limits.has_room_for_operator
            job = self._jobs.open(job_name, even_if_full=True) if is_operator else self._open_job(job_name, workers_of)
            session = Session(job.session_scope, its_id, ttl, reconnect_grace)
            if is_operator:
                self._session_limits.operators.add(session)
        else:
            job = self._jobs.job_of(session)
            if (job.name, job.parent_generation) != (job_name, workers_of):
                raise AuthError("that session belongs to another job")
            if session.connection is not None:
                self.hang_up(session)
                self._jobs.settle()  # The end of the old connection is a step of its own.

        session.attempt, session.expiry = attempt, challenge.expiry
        self._attach(number, session, job, address)
        self.leases.watch(session)
        welcome = self._welcome
        if self._context.agent is not None and (agent := job.serving_agent):
            welcome = 0, Reply("welcome", (VERSION, self._limits.max_frame_bytes, agent.host))
        self._context.batch.sends.setdefault(number, []).append(welcome)
        if known is not None:
            job.reconnected(session)
        return True

    def open_without_greeting(self, number: int, job_name: str, unique_id: bytes) -> Connection:
        if number not in self._ungreeted:
            raise InvalidRequest("its greeting came too late")
        job = self._open_job(job_name, 0)
        self._attach(number, Session(job.session_scope, unique_id, math.inf, 0), job, "")
        return self.connections[number]

    def _open_job(self, name: str, workers_of: int) -> Job:
        """Raises if there is no room for one more session."""
        job = self._jobs.by_name.get(name)
        if len(self.sessions) >= self._session_limits.lowest_limit:
            try:
                self._session_limits.check_room(job)
            except LimitError as error:
                if asked_for := job and (job.children.get(workers_of) if workers_of else job):
                    asked_for.newcomer_refused(error)
                raise
        if workers_of:
            return self._jobs.open_child(name, workers_of)
        return job if job is not None and job.sessions else self._jobs.open(name)

    def _attach(self, number: int, session: Session, job: Job, address: str) -> None:
        del self._ungreeted[number]
        self.sessions[session.id], job.sessions[session] = session, None
        session.connection, session.heard_at = number, self._context.now
        self.connections[number] = Connection(session, job, address, session.heard_at)
        session.scope.recorder.sessions_changed(session)  # for its attempt, so that a restart keeps their order

    def _hang_up_on_ungreeted(self) -> None:
        now = self._context.now
        for number, came_at in list(self._ungreeted.items()):
            if (deadline := came_at + self._limits.greeting_seconds) > now:
                self._context.timers.set(self._greeting_timer, max(deadline, now + 1))
                return
            # No refusal is sent: a real client whose greeting was held up should simply try again.
            self.disconnected(number)
            self._context.batch.hang_ups.append(HangUp(number, "no greeting came"))

    def progressed(self, number: int) -> None:
        if connection := self.connections.get(number):
            now = connection.session.heard_at = self._context.now
            if now - connection.ponged_at > connection.session.ttl / 6:
                connection.ponged_at = now
                connection.session.send(PONG)

    # A connection ends, and its session stays

    def disconnected(self, number: int) -> None:
        self._ungreeted.pop(number, None)
        self._challenges.pop(number, None)
        if connection := self.connections.pop(number, None):
            session = connection.session
            session.connection, session.disconnected_at = None, self._context.now
            connection.job.membership.disconnected(session)
            for request in session.parked():
                request.abandon()
            self.leases.watch(session)

    def refuse(self, number: int, error: Error) -> None:
        if number in self._ungreeted or number in self.connections:
            batch = self._context.batch
            batch.sends.setdefault(number, []).append((0, Reply("refused", error.to_wire())))
            batch.hang_ups.append(HangUp(number, str(error)))
            self.disconnected(number)

    def hang_up(self, session: Session) -> None:
        assert session.connection is not None
        self._context.batch.hang_ups.append(HangUp(session.connection, None))
        self.disconnected(session.connection)

    def holds_seat(self, session: Session) -> bool:
        return session in self._jobs.job_of(session).membership.seats.by_session

    def declare_dead(self, session: Session, reason: str, at: float) -> None:
        self._jobs.job_of(session).member_died(session, reason, at)

    # A session ends

    def say_goodbye(self, session: Session, fault: Fault | None, reason: str) -> None:
        assert session.connection is not None
        self._context.batch.hang_ups.append(HangUp(session.connection, None))
        del self.connections[session.connection]
        session.connection = None
        self.end(session, fault, reason)
        if session.attempt > 1:
            self.tombstones.add(session.id)

    def evict(self, session: Session, error: Error) -> None:
        if session.connection is not None:
            session.send(Reply("refused", error.to_wire()))
            self.hang_up(session)
        self.end(session)

    def end(self, session: Session, fault: Fault | None = None, reason: str = "") -> None:
        job = self._jobs.job_of(session)
        session.forget_requests()
        del self.sessions[session.id]
        self.leases.unwatch(session)
        self._session_limits.operators.discard(session)
        job.remove_session(session, fault, reason)
        session.scope.recorder.session_ended(session)
        self._jobs.drop_when_idle(job.name)


class SessionLimits:
    """A few operators' sessions count towards no limit, so that a full server can still be inspected and freed."""

    def __init__(self, limits: Limits, sessions: Sized, connections: Sized) -> None:
        self._limits = limits
        self._sessions = sessions
        self._connections = connections
        self.operators: set[Session] = set()
        self.lowest_limit = min(limits.descriptors - RESERVED_DESCRIPTORS, limits.max_sessions, limits.max_job_sessions)

    @property
    def has_room_for_operator(self) -> bool:
        return len(self.operators) < _OPERATORS_MAX

    def check_room(self, job: Job | None) -> None:
        limits, operators = self._limits, self.operators
        connections = len(self._connections) - sum(each.connection is not None for each in operators) + 1
        if connections + RESERVED_DESCRIPTORS > limits.descriptors:
            raise limits.too_few_descriptors(connections, f"serving {connections} connections")
        own = 0 if job is None else job.session_count - sum(each in job.sessions for each in operators)
        total = len(self._sessions) - len(operators)
        # Other jobs must not keep a running one from its workers, or from the replacement of a member.
        is_running = job is not None and job.membership.generation is not None and own < limits.max_sessions
        if not is_running or total > limits.max_sessions + limits.max_sessions // _RUNNING_JOBS_SHARE:
            limits.check("max_sessions", total + 1, "the number of sessions")
        if job is not None:
            limits.check("max_job_sessions", own + 1, f"the number of sessions of {job.title}")
