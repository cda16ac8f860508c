"""The way of a decoded message to its handler: it is checked, and then runs unless it is a retry."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rdzv.protocol.errors import Error, InvalidRequest
from rdzv.protocol.messages import LANES, Fault
from rdzv.protocol.operations import OPERATIONS, signature
from rendezvous.core.base.requests import PONG, Reply
from rendezvous.core.handlers import Handlers
from rendezvous.core.jobs.registry import JobRegistry
from rendezvous.core.session_manager import Connection, SessionManager

_SESSION_OPERATIONS = frozenset({"ping", "cancel", "explain", "bye", "hello", "open"})  # no lane, and no reply
# Any other request that takes effect or begins to wait shows that the job is not hung.
_NO_MOVES = frozenset(
    {"abort", "join", "members", "quit", "reclaim", "remind", "stacks", "warn"}
    | {"cordon", "plan_stop", "restart_job", "should_stop", "uncordon"}
    | {"await_signal", "logs", "offer", "snapshot"}
)


class Dispatcher:
    def __init__(self, jobs: JobRegistry, sessions: SessionManager, handlers: Handlers) -> None:
        self._context = jobs.context
        self._jobs = jobs
        self._sessions = sessions
        self._handlers: dict[str, Callable[..., None]] = {
            name: getattr(handlers, name) for name in OPERATIONS.keys() - _SESSION_OPERATIONS
        }
        self.last_checked: object = None  # the members in a barrier all send one message, which is checked once

    def receive(self, number: int, message: Any) -> bool:
        """A broken message costs its sender the connection. A bad request only gets an error."""
        connection, is_checked = self._sessions.connections.get(number), message is self.last_checked
        try:
            match message:
                case [request_id, lane, operation, arguments] if is_checked or (
                    type(request_id) is type(lane) is int
                    and request_id >= 0
                    and 0 <= lane < LANES
                    and type(operation) is str
                    and type(arguments) is list
                ):
                    pass
                case _:
                    raise InvalidRequest("a request must be [id, lane, operation, arguments]")
            if connection is None:
                return self._sessions.greet(number, operation, arguments)
            session, job = connection.session, connection.job
            session.heard_at = self._context.now
            if operation in _SESSION_OPERATIONS:
                self._on_session(connection, request_id, lane, operation, arguments)
                return session.connection is not None
            if not request_id:
                raise InvalidRequest("a request's id must be above 0")
        except Error as error:
            self._sessions.refuse(number, error)
            return False
        try:
            if request := session.begin(request_id, lane):
                if not is_checked:
                    if operation not in OPERATIONS or not signature(operation)(arguments):
                        raise self._context.limits.refusal_of(operation, arguments)
                    self.last_checked = message
                if self._context.unsettled:  # The end of the lane's last request is a step of its own.
                    self._jobs.settle()
                if job.viewers:
                    job.viewers.discard(session)
                self._handlers[operation](request, job, *arguments)
                if (request.wait is not None or request.kept is not None) and operation not in _NO_MOVES:
                    job.root.moved_at = session.heard_at
        except Error as error:
            session.send(Reply.of_error(error), request_id)
        return True

    def _on_session(
        self, connection: Connection, request_id: int, lane: int, operation: str, arguments: list[Any]
    ) -> None:
        session = connection.session
        if not signature(operation)(arguments):
            raise self._context.limits.refusal_of(operation, arguments)
        if operation == "ping":
            session.send(PONG)
            connection.job.membership.heard_from(session)
        elif operation == "cancel":
            session.cancel(request_id, lane)
        elif operation == "explain":
            session.explain(request_id, lane)
        elif operation == "bye":
            self._sessions.say_goodbye(session, arguments[0] and Fault(*arguments[0]), arguments[1])
        else:
            raise InvalidRequest(f"{operation} may be sent only once on a connection")
