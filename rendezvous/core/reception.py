"""From connections to sessions: the greeting, a return over a new connection, and the end."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from rdzv.protocol.errors import AuthError, Error, FailureKind, InvalidRequest, LimitError, StateLost
from rdzv.protocol.framing import Reply
from rdzv.protocol.messages import OPERATOR, SESSION_LINGER_SECONDS, VERSION
from rdzv.protocol.operations import ACCEPTORS
from rendezvous.core.access import Access, session_id
from rendezvous.core.alarms import Alarm
from rendezvous.core.batch import HangUp
from rendezvous.core.context import Context
from rendezvous.core.dispatch import refusal_of
from rendezvous.core.farewells import Farewells
from rendezvous.core.jobs import Job, Jobs
from rendezvous.core.leases import Leases
from rendezvous.core.session_limits import SessionLimits
from rendezvous.core.sessions import Session


class Reception:
    def __init__(self, context: Context, access: Access, jobs: Jobs) -> None:
        self._context = context
        self._limits = context.limits
        self._access = access
        self._jobs = jobs
        self.sessions: dict[bytes, Session] = {}
        self.by_connection: dict[int, Session] = {}
        self._session_limits = SessionLimits(context.limits, self.sessions, self.by_connection)
        self.leases = Leases(context, self._cut_off, self._forget)
        self.farewells = Farewells(context)
        self._strangers: dict[int, float] = {}  # connections yet to greet, and when they came, oldest first
        self._strangers_alarm = Alarm(self._dismiss_strangers)

    def restore(self, sessions: Iterable[Session], ended_ids: Iterable[bytes]) -> None:
        for session in sessions:
            self.sessions[session.id] = session
            self.leases.watch_restored(session)
        with self._context.without_rows():
            for ended_id in ended_ids:
                self.farewells.add(ended_id)

    def expect(self, connection: int, now: float) -> None:
        if not self._strangers:
            self._context.alarms.set(self._strangers_alarm, now + self._limits.greeting_seconds)
        self._strangers[connection] = now

    def greet(self, connection: int, operation: str, arguments: list[Any]) -> bool:
        """Returns whether the connection now has a session."""
        if connection not in self._strangers:
            return False
        if operation != "hello" or not ACCEPTORS["hello"](arguments) or arguments[0] != VERSION:
            raise self._bad_greeting(operation, arguments)
        _, job_name, secret, attempt, resume, ttl, reconnect_grace, address, token, workers_of = arguments
        known_as = session_id(secret)
        session = known = self.sessions.get(known_as)
        opens_all = self._access.check(token, job_name, known is not None)

        if known_as in self.farewells.kept_until if known is None else attempt <= known.attempt:
            del self._strangers[connection]  # it was overtaken on its way by a later connection
            self._context.batch.hang_ups.append(HangUp(connection, None))
            return False
        if session is None:
            if resume:
                raise StateLost(
                    f"the server does not know this session of job {job_name!r}: it was restarted, "
                    f"or was out of reach for over {SESSION_LINGER_SECONDS / 60:g} minutes"
                )
            if address == OPERATOR and not workers_of and self._session_limits.has_room_for_operator:
                session = Session(self._jobs.open(job_name, even_if_full=True), known_as, ttl, reconnect_grace)
                self._session_limits.operators.add(session)
            else:
                session = Session(self._job_with_room(job_name, workers_of), known_as, ttl, reconnect_grace)
            self.sessions[known_as], session.job.sessions[session] = session, None
        elif (session.job.name, session.job.parent_generation) != (job_name, workers_of):
            raise AuthError("that session belongs to another job")
        elif session.connection is not None:
            self._cut_off(session)

        session.attempt, session.address, session.opens_all = attempt, address, opens_all
        self._attach(connection, session)
        self.leases.watch(session)
        self._context.batch.sends[connection] = [self._context.welcomes.welcome]
        if known is not None:
            session.job.membership.reconnected(session)
        return True

    def admit(self, connection: int, job_name: str, unique_id: bytes) -> Session:
        if connection not in self._strangers:
            raise InvalidRequest("its greeting came too late")
        session = Session(self._job_with_room(job_name, 0), unique_id, math.inf, 0)
        self.sessions[unique_id], session.job.sessions[session] = session, None
        self._attach(connection, session)
        return session

    def disconnected(self, connection: int) -> None:
        self._strangers.pop(connection, None)
        if session := self.by_connection.get(connection):
            self._detach(session)

    def refuse(self, connection: int, error: Error) -> None:
        if connection in self._strangers or connection in self.by_connection:
            batch = self._context.batch
            batch.sends.setdefault(connection, []).append((0, Reply("refused", error.to_wire())))
            batch.hang_ups.append(HangUp(connection, str(error)))
            self.disconnected(connection)

    def say_goodbye(self, session: Session, kind: FailureKind | None, reason: str) -> None:
        assert session.connection is not None
        self._context.batch.hang_ups.append(HangUp(session.connection, None))
        del self.by_connection[session.connection]
        session.connection = None
        self._forget(session, kind, reason)
        if session.attempt > 1:
            self.farewells.add(session.id)

    def dismiss(self, session: Session, error: Error) -> None:
        """End a session from the server's side."""
        if session.connection is not None:
            session.send(Reply("refused", error.to_wire()))
            self._cut_off(session)
        self._forget(session)

    def _bad_greeting(self, operation: str, arguments: list[Any]) -> Error:
        if operation != "hello":
            return InvalidRequest("the first request must be hello")
        if arguments and type(arguments[0]) is int and arguments[0] != VERSION:
            return InvalidRequest(f"the client speaks protocol version {arguments[0]}, and the server {VERSION}")
        return refusal_of(operation, arguments, self._limits)

    def _job_with_room(self, name: str, workers_of: int) -> Job:
        """For one more session."""
        job = self._jobs.by_name.get(name)
        if len(self.sessions) >= self._session_limits.within_all:
            try:
                self._session_limits.check_room(job)
            except LimitError as error:
                if asked_for := job and (job.children.get(workers_of) if workers_of else job):
                    asked_for.newcomer_refused(error)
                raise
        if workers_of:
            return self._jobs.open_child(name, workers_of)
        return job if job is not None and job.sessions else self._jobs.open(name)

    def _attach(self, connection: int, session: Session) -> None:
        del self._strangers[connection]
        self.by_connection[connection] = session
        session.connection = connection
        session.heard_at = session.told_at = self._context.now
        if self._context.keeps_rows:
            session.save()  # with its attempt, so that no successor takes an older connection for the newest

    def _cut_off(self, session: Session) -> None:
        assert session.connection is not None
        self._context.batch.hang_ups.append(HangUp(session.connection, None))
        self._detach(session)

    def _detach(self, session: Session) -> None:
        assert session.connection is not None
        del self.by_connection[session.connection]
        session.connection, session.held_back, session.disconnected_at = None, None, self._context.now
        session.job.membership.disconnected(session)
        for request in session.parked():
            request.abandon()
        self.leases.watch(session)

    def _forget(self, session: Session, kind: FailureKind | None = None, reason: str = "") -> None:
        job = session.job
        session.forget_requests()
        del self.sessions[session.id], job.sessions[session]
        self.leases.unwatch(session)
        self._session_limits.operators.discard(session)
        job.membership.departed(session, kind, reason)
        self._context.drop(session.path)
        if not session.only_looks:
            (job.parent or job).used_at = self._context.now
        self._jobs.drop_when_idle(job)

    def _dismiss_strangers(self) -> None:
        now = self._context.now
        for connection, came_at in list(self._strangers.items()):
            if (deadline := came_at + self._limits.greeting_seconds) > now:
                self._context.alarms.set(self._strangers_alarm, max(deadline, now + 1))
                return
            # No refusal is sent: a real client whose greeting was held up should simply try again.
            del self._strangers[connection]
            self._context.batch.hang_ups.append(HangUp(connection, "no greeting came"))
