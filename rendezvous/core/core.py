"""The core's face: feed it what happened and the time, then take the batch of what to persist and to send.

Connections are numbers chosen by the caller. Time is any clock in seconds that never runs backwards.
"""

from __future__ import annotations

import math
from typing import Any

from rdzv.protocol.errors import AuthError, Error, FailureKind, InvalidRequest, StateLost
from rdzv.protocol.framing import Reply
from rdzv.protocol.messages import LANES, SESSION_LINGER_SECONDS, VERSION, Hello
from rendezvous.core.access import Access, session_id
from rendezvous.core.alarms import Alarm
from rendezvous.core.batch import Batch, HangUp
from rendezvous.core.context import Context
from rendezvous.core.dispatch import check_request, dispatch
from rendezvous.core.farewells import Farewells
from rendezvous.core.jobs import Jobs
from rendezvous.core.leases import Leases
from rendezvous.core.limits import ENTRY_BYTES, Limits
from rendezvous.core.operator_requests import look
from rendezvous.core.restore import restore
from rendezvous.core.rows import Rows
from rendezvous.core.sessions import PONG, Request, Session

_SESSION_OPERATIONS = frozenset({"ping", "cancel", "explain", "bye", "hello"})


class Core:
    def __init__(self, limits: Limits | None = None, access: Access | None = None, **facts: object) -> None:
        """`facts` are what `rdzv doctor` is told of the server."""
        self._facts = facts
        self.limits = limits or Limits()
        self.access = access or Access()
        self._context = Context(self.limits)
        self.tally = self._context.tally
        self.jobs = Jobs(self._context)
        self.sessions: dict[bytes, Session] = {}
        self._by_connection: dict[int, Session] = {}
        self._strangers: dict[int, float] = {}  # connections yet to greet, and their deadlines, oldest first
        self._strangers_alarm = Alarm(self._dismiss_strangers)
        self._leases = Leases(self._context, self._cut_off, self._forget)
        self._farewells = Farewells(self._context)
        self._welcome = Reply("welcome", (VERSION, self.limits.max_frame_bytes))

    @property
    def now(self) -> float:
        return self._context.now

    @property
    def next_deadline(self) -> float:
        return self._context.alarms.next_due

    @property
    def pending_reply_bytes(self) -> int:
        return self._context.batch.reply_bytes

    @property
    def used_bytes(self) -> int:
        return self._context.account.used

    @property
    def live_bytes(self) -> int:
        """Roughly what all rows take."""
        return self.used_bytes + ENTRY_BYTES * (2 * len(self.sessions) + len(self.jobs.retired) + len(self._farewells))

    def take_batch(self) -> Batch:
        batch, self._context.batch = self._context.batch, Batch()
        return batch

    def restore(self, rows: Rows, now: float) -> None:
        """Take over from the core whose changes left these rows. Its members get a fresh lease."""
        self._context.now = now
        for session in restore(rows, self._context, self.jobs):
            self.sessions[session.id] = session
            self._leases.watch_restored(session)
        for ended_id in rows["farewell"].children:
            self._farewells.add(ended_id)
        self.take_batch()

    def tick(self, now: float) -> None:
        self._context.now = now
        self._context.alarms.ring_due(now)

    def stalled(self, seconds: float, now: float) -> None:
        """The server could not listen for this long, and has left that time out of its clock."""
        self._context.now = now
        self._leases.excuse(seconds)
        self.tally.stalled_seconds += seconds

    def connected(self, connection: int, now: float) -> None:
        deadline = self._strangers[connection] = now + self.limits.greeting_seconds
        self._context.alarms.set(self._strangers_alarm, deadline)

    def admit(self, connection: int, job: str, unique_id: bytes, now: float) -> None:
        """Open a session with no greeting, token or lease, for a protocol that has none. May raise `LimitError`."""
        self._context.now = now
        if connection in self._strangers:
            hello = Hello(VERSION, job, unique_id, 1, False, math.inf, 0, "", None, 0)
            self._attach(connection, self._open_session(hello), hello)

    def greeted(self, connection: int) -> bool:
        return connection in self._by_connection

    def job_of(self, connection: int) -> str:
        session = self._by_connection.get(connection)
        return "" if session is None else session.job.name

    def disconnected(self, connection: int, now: float) -> None:
        self._context.now = now
        self._strangers.pop(connection, None)
        if session := self._by_connection.get(connection):
            self._detach(session)

    def progressed(self, connection: int, now: float) -> None:
        """Part of a large frame moved. That is a sign of life, and the client needs one in return."""
        if session := self._by_connection.get(connection):
            session.heard_at = self._context.now = now
            if now - session.told_at > session.ttl / 6:
                session.send(PONG)

    def receive(self, connection: int, message: Any, now: float) -> None:
        self._context.now = now
        match message:
            case [int(request_id), int(lane), str(operation), list(arguments)] if (
                0 <= request_id < 2**64 and 0 <= lane < LANES
            ):
                pass
            case _:
                self.refuse(connection, InvalidRequest("a request must be [id, lane, operation, arguments]"), now)
                return
        session = self._by_connection.get(connection)
        try:
            if session is None:
                if connection in self._strangers:
                    self._greet(connection, operation, arguments)
                return
            session.heard_at = now
            if operation in _SESSION_OPERATIONS:
                self._on_session(session, request_id, lane, operation, arguments)
                return
            if not request_id:
                raise InvalidRequest("a request's id must be above 0")
        except Error as error:
            self.refuse(connection, error, now)
            return
        try:
            if request := session.begin(request_id, lane):
                check_request(operation, arguments, self.limits)
                session.only_looks = operation == "status"
                if session.only_looks:
                    self._look(request, *arguments)
                else:
                    dispatch(request, operation, arguments)
        except Error as error:
            session.send(Reply.of_error(error), request_id)

    def refuse(self, connection: int, error: Error, now: float) -> None:
        """Tell a peer what it did wrong, and hang up."""
        if connection in self._strangers or connection in self._by_connection:
            batch = self._context.batch
            batch.sends.append((connection, 0, Reply("refused", error.to_wire())))
            batch.hang_ups.append(HangUp(connection, str(error)))
            self.disconnected(connection, now)

    def _greet(self, connection: int, operation: str, arguments: list[Any]) -> None:
        if operation != "hello":
            raise InvalidRequest("the first request must be hello")
        if arguments and type(arguments[0]) is int and arguments[0] != VERSION:
            raise InvalidRequest(f"the client speaks protocol version {arguments[0]}, and the server {VERSION}")
        check_request(operation, arguments, self.limits)
        hello = Hello(*arguments)
        hello = hello._replace(session=session_id(hello.session))
        session = self.sessions.get(hello.session)
        known = session is not None
        opens_all = self.access.check(hello.token, hello.job, is_open=known)

        if hello.session in self._farewells or (session is not None and hello.attempt <= session.attempt):
            del self._strangers[connection]  # it was overtaken on its way by a later connection
            self._context.batch.hang_ups.append(HangUp(connection, None))
            return
        if session is None:
            session = self._open_session(hello)
        elif (session.job.name, session.job.parent_generation) != (hello.job, hello.workers_of):
            raise AuthError("that session belongs to another job")
        elif session.connection is not None:
            self._cut_off(session)

        self._attach(connection, session, hello)
        session.opens_all = opens_all
        session.send(self._welcome)
        if known:
            session.job.membership.reconnected(session)

    def _attach(self, connection: int, session: Session, hello: Hello) -> None:
        del self._strangers[connection]
        self._by_connection[connection] = session
        session.connection, session.attempt, session.address = connection, hello.attempt, hello.address
        session.heard_at = self._context.now
        session.save()  # with its attempt, so that no successor takes an older connection for the newest
        self._leases.watch(session)

    def _open_session(self, hello: Hello) -> Session:
        if hello.resume:
            raise StateLost(
                f"the server does not know this session of job {hello.job!r}: it was restarted, "
                f"or was out of reach for over {SESSION_LINGER_SECONDS / 60:g} minutes"
            )
        connections = len(self._by_connection) + 1
        self.limits.check_descriptors(connections, f"serving {connections} connections")
        self.limits.check("max_sessions", len(self.sessions) + 1, "the number of sessions")
        if known_job := self.jobs.by_name.get(hello.job):
            self.limits.check(
                "max_job_sessions", known_job.session_count + 1, f"the number of sessions of {known_job.title}"
            )
        job = self.jobs.open_child(hello.job, hello.workers_of) if hello.workers_of else self.jobs.open(hello.job)
        session = self.sessions[hello.session] = Session(job, hello.session, hello.ttl, hello.reconnect_grace)
        job.sessions[session] = None
        return session

    def _on_session(self, session: Session, request_id: int, lane: int, operation: str, arguments: list[Any]) -> None:
        check_request(operation, arguments, self.limits)
        if operation == "ping":
            session.send(PONG)
            session.job.membership.heard_from(session)
        elif operation == "cancel":
            session.cancel(request_id, lane)
        elif operation == "explain":
            session.explain(request_id, lane)
        elif operation == "bye":
            self._say_goodbye(session, *arguments)
        else:
            raise InvalidRequest("hello may be sent only once on a connection")

    def _look(self, request: Request, view: str, *options: Any) -> None:
        if view != "server":
            look(request, self.jobs, view, *options)
            return
        limits = {name: getattr(self.limits, name) for name in ("descriptors", "max_job_members")}
        request.answer(Reply("ok", {**self._facts, **limits, "connections": len(self._by_connection)}))

    def _say_goodbye(self, session: Session, kind: FailureKind | None, reason: str) -> None:
        assert session.connection is not None
        self._context.batch.hang_ups.append(HangUp(session.connection, None))
        del self._by_connection[session.connection]
        session.connection = None
        self._forget(session, kind, reason)
        if session.attempt > 1:
            self._farewells.add(session.id)

    def _cut_off(self, session: Session) -> None:
        assert session.connection is not None
        self._context.batch.hang_ups.append(HangUp(session.connection, None))
        self._detach(session)

    def _detach(self, session: Session) -> None:
        assert session.connection is not None
        del self._by_connection[session.connection]
        session.connection, session.disconnected_at = None, self._context.now
        session.job.membership.disconnected(session)
        for request in session.parked():
            request.abandon()
        self._leases.watch(session)

    def _forget(self, session: Session, kind: FailureKind | None = None, reason: str = "") -> None:
        job = session.job
        session.forget_requests()
        del self.sessions[session.id], job.sessions[session]
        self._leases.unwatch(session)
        job.membership.departed(session, kind, reason)
        self._context.drop(session.path)
        if not session.only_looks:
            (job.parent or job).used_at = self._context.now
        self.jobs.drop_when_idle(job)

    def _dismiss_strangers(self) -> None:
        now = self._context.now
        for connection, deadline in list(self._strangers.items()):
            if deadline > now:
                self._context.alarms.set(self._strangers_alarm, max(deadline, now + 1))
                return
            # No refusal is sent: a real client whose greeting was held up should simply try again.
            del self._strangers[connection]
            self._context.batch.hang_ups.append(HangUp(connection, "no greeting came"))
