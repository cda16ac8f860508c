"""The core's face: feed it what happened and the time, then take the batch of what to persist and to send.

Connections are numbers chosen by the caller. Time is any clock in seconds that never runs backwards.

A step that raises may have left the state half changed. The core then gives out no more batches, so nothing of that
state is ever stored or acknowledged, whoever catches the exception.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from rdzv.protocol.errors import Error, InvalidRequest
from rdzv.protocol.framing import Reply
from rdzv.protocol.messages import LANES
from rdzv.protocol.operations import ACCEPTORS
from rendezvous.core.access import Access
from rendezvous.core.batch import Batch
from rendezvous.core.context import Context
from rendezvous.core.dispatch import RULES, refusal_of
from rendezvous.core.jobs import Jobs
from rendezvous.core.limits import ENTRY_BYTES, Limits
from rendezvous.core.operator_requests import drop_job, look
from rendezvous.core.reception import Reception
from rendezvous.core.restore import restore
from rendezvous.core.rows import Rows
from rendezvous.core.sessions import PONG, Session
from rendezvous.core.stock_clients import StockClient

P = ParamSpec("P")
T = TypeVar("T")

_SESSION_OPERATIONS = frozenset({"ping", "cancel", "explain", "bye", "hello"})


def _step(method: Callable[Concatenate[Core, P], T]) -> Callable[Concatenate[Core, P], T]:
    @wraps(method)
    def guarded(core: Core, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return method(core, *args, **kwargs)
        except Exception as error:
            core._context.fault = core._context.fault or error
            raise

    return guarded


class Core:
    def __init__(
        self, limits: Limits | None = None, access: Access | None = None, *, keeps_rows: bool = True, **facts: object
    ) -> None:
        """Unless it `keeps_rows`, its batches hold no changes. `facts` are what `rdzv doctor` is told of the server."""
        self._facts = facts
        self.limits = limits or Limits()
        self.access = access or Access()
        self._context = Context(self.limits, keeps_rows)
        self.tally = self._context.tally
        self.batch = self._context.batch  # the one that is being filled
        self.jobs = Jobs(self._context)
        self._reception = Reception(self._context, self.access, self.jobs)
        self.sessions = self._reception.sessions
        self._by_connection = self._reception.by_connection
        self._last_accepted: object = None  # one message may be handed in for many connections, and is checked once

    @property
    def now(self) -> float:
        return self._context.now

    @property
    def next_deadline(self) -> float:
        return self._context.alarms.next_due

    @property
    def used_bytes(self) -> int:
        return self._context.account.used

    @property
    def live_bytes(self) -> int:
        """Roughly what all rows take."""
        entries = 2 * len(self.sessions) + len(self.jobs.retired) + len(self._reception.farewells.kept_until)
        return self.used_bytes + ENTRY_BYTES * entries

    def take_batch(self) -> Batch:
        if self._context.fault is not None:
            raise self._context.fault
        batch, self._last_accepted = self.batch, None
        self.batch = self._context.batch = Batch()
        return batch

    def restore(self, rows: Rows, now: float) -> None:
        """Take over from the core whose changes left these rows. Its members get a fresh lease.

        The first batch mends what was found amiss in the rows.
        """
        self._context.now = now
        self._reception.restore(restore(rows, self._context, self.jobs), rows["farewell"].children)

    @_step
    def tick(self, now: float) -> None:
        self._context.now = now
        self._context.alarms.ring_due(now)

    @_step
    def stalled(self, seconds: float, now: float) -> None:
        """The server could not listen for this long, and has left that time out of its clock."""
        self._context.now = now
        self._reception.leases.excuse(seconds)
        self.tally.stalled_seconds += seconds

    @_step
    def newcomers_queued(self, seconds: float, now: float) -> None:
        """The connections that are made known now have waited this long for that."""
        self._context.now = now
        self._reception.leases.allow_for_queue(seconds)

    @_step
    def connected(self, connection: int, now: float) -> None:
        self._reception.expect(connection, now)

    @_step
    def admit(self, connection: int, job: str, unique_id: bytes, now: float) -> StockClient | Error:
        """Open a session with no greeting, token or lease, for a TCPStore client, or say why not."""
        self._context.now = now
        try:
            return StockClient(self._reception.admit(connection, job, unique_id))
        except Error as refusal:
            return refusal

    def greeted(self, connection: int) -> bool:
        return connection in self._by_connection

    def job_of(self, connection: int) -> str:
        session = self._by_connection.get(connection)
        return "" if session is None else session.job.name

    @_step
    def disconnected(self, connection: int, now: float) -> None:
        self._context.now = now
        self._reception.disconnected(connection)

    @_step
    def progressed(self, connection: int, now: float) -> None:
        """Part of a large frame moved. That is a sign of life, and the client needs one in return."""
        if session := self._by_connection.get(connection):
            session.heard_at = self._context.now = now
            if now - session.told_at > session.ttl / 6:
                session.send(PONG)

    @_step
    def refuse(self, connection: int, error: Error, now: float) -> None:
        """Tell a peer what it did wrong, and hang up."""
        self._context.now = now
        self._reception.refuse(connection, error)

    def receive(self, connection: int, message: Any, now: float) -> bool:
        """Returns whether the connection is still served: not if it was refused, or has said goodbye."""
        try:  # as `_step`, without its cost for every request
            return self._receive(connection, message, now)
        except Exception as error:
            self._context.fault = self._context.fault or error
            raise

    def _receive(self, connection: int, message: Any, now: float) -> bool:
        self._context.now = now
        session = self._by_connection.get(connection)
        try:
            match message:
                case [request_id, lane, operation, arguments] if message is self._last_accepted or (
                    type(request_id) is type(lane) is int
                    and request_id >= 0
                    and 0 <= lane < LANES
                    and type(operation) is str
                    and type(arguments) is list
                ):
                    pass
                case _:
                    raise InvalidRequest("a request must be [id, lane, operation, arguments]")
            if session is None:
                return self._reception.greet(connection, operation, arguments)
            session.heard_at = now
            if operation in _SESSION_OPERATIONS:
                self._on_session(session, request_id, lane, operation, arguments)
                return session.connection is not None
            if not request_id:
                raise InvalidRequest("a request's id must be above 0")
        except Error as error:
            self._reception.refuse(connection, error)
            return False
        try:
            if request := session.begin(request_id, lane):
                if message is not self._last_accepted and not ACCEPTORS[operation](arguments):
                    raise refusal_of(operation, arguments, self.limits)
                self._last_accepted = message
                only_looks = session.only_looks = operation == "status"
                if only_looks:
                    look(request, self.jobs, self._describe_server, *arguments)
                elif operation == "drop_job":
                    drop_job(request, self.jobs, self._reception.dismiss, *arguments)
                else:
                    RULES[operation](request, arguments)
        except Error as error:
            session.send(Reply.of_error(error), request_id)
        return True

    def _on_session(self, session: Session, request_id: int, lane: int, operation: str, arguments: list[Any]) -> None:
        if not ACCEPTORS[operation](arguments):
            raise refusal_of(operation, arguments, self.limits)
        if operation == "ping":
            session.send(PONG)
            session.job.membership.heard_from(session)
        elif operation == "cancel":
            session.cancel(request_id, lane)
        elif operation == "explain":
            session.explain(request_id, lane)
        elif operation == "bye":
            self._reception.say_goodbye(session, *arguments)
        else:
            raise InvalidRequest("hello may be sent only once on a connection")

    def _describe_server(self) -> dict[str, object]:
        limits = {name: getattr(self.limits, name) for name in ("descriptors", "max_job_members")}
        return {**self._facts, **limits, "connections": len(self._by_connection)}
