"""The core's interface: tell it what happened and the time, then take the batch of what to persist and to send.

Connections are numbers chosen by the caller. Time is any clock in seconds that never runs backwards.

A step that raises may have left the state half changed. The core then gives out no more batches, so nothing of that
state is ever stored or acknowledged, whoever catches the exception.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from rdzv.protocol.errors import Error
from rdzv.protocol.messages import LogQuery
from rdzv.protocol.tcpstore import Command
from rendezvous.core.base.context import Batch, Context
from rendezvous.core.base.limits import ENTRY_BYTES, Limits
from rendezvous.core.base.requests import Reply, Request
from rendezvous.core.compat.tcpstore import TcpStoreClient
from rendezvous.core.dispatch import Dispatcher
from rendezvous.core.handlers import Handlers
from rendezvous.core.jobs.named_job import NamedJob
from rendezvous.core.jobs.registry import JobRegistry, Recorder
from rendezvous.core.persistence.changes import ChangeLog, RowTree
from rendezvous.core.persistence.server import ServerWriter
from rendezvous.core.session_manager import SessionManager
from rendezvous.core.sessions.access import Access
from rendezvous.core.sessions.leases import Tombstones

P = ParamSpec("P")
T = TypeVar("T")


def _step(method: Callable[Concatenate[Core, P], T]) -> Callable[Concatenate[Core, P], T]:
    @wraps(method)
    def guarded(core: Core, /, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            result = method(core, *args, **kwargs)
            if core._context.unsettled:
                core.jobs.settle()
            return result
        except Exception as error:
            core._fault = core._fault or error
            raise

    return guarded


class Core:
    def __init__(
        self, limits: Limits | None = None, access: Access | None = None, *, keeps_rows: bool = True, **facts: object
    ) -> None:
        """Unless it `keeps_rows`, its batches hold no changes. `facts` are what `rdzv doctor` is told of the server."""
        self.limits = limits or Limits()
        self.access = access or Access(None, float, bytes)
        context = self._context = Context(self.limits, self.access.unix_time)
        self.counters = context.counters
        self.batch = context.batch  # the one that is being filled
        self._changes = ChangeLog()
        self._writer = ServerWriter(self._changes)
        recorder = self._writer if keeps_rows else Recorder()
        self.jobs = JobRegistry(context, recorder)
        self._manager = SessionManager(self.jobs, self.access, Tombstones(context, recorder.tombstones))
        self.sessions = self._manager.sessions
        self._dispatcher = Dispatcher(self.jobs, self._manager, Handlers(self.jobs, self._manager, facts))
        self._fault: Exception | None = None

    @property
    def now(self) -> float:
        return self._context.now

    @property
    def next_deadline(self) -> float:
        return self._context.timers.next_due

    @property
    def used_bytes(self) -> int:
        return self._context.account.used

    @property
    def live_bytes(self) -> int:
        """Roughly what all rows take."""
        entries = 2 * len(self.sessions) + len(self.jobs.retired) + len(self._manager.tombstones.kept_until)
        return self.used_bytes + self.jobs.records.used_bytes + ENTRY_BYTES * entries

    def greeted(self, connection: int) -> bool:
        return connection in self._manager.connections

    def job_of(self, connection: int) -> str:
        known = self._manager.connections.get(connection)
        return "" if known is None else known.job.name

    @_step
    def take_batch(self) -> Batch:
        if self._fault is not None:
            raise self._fault
        batch, self._dispatcher.last_checked = self.batch, None
        batch.changes = self._changes.take()
        self.batch = self._context.batch = Batch()
        return batch

    def free(self) -> None:
        """For a core that is thrown away. Its parts refer to each other, so its values would wait for the collector."""
        for job in (each for named in self.jobs.by_name.values() for each in named.with_children()):
            if job.membership.generation is not None:
                job.membership.generation.kv.store.clear()
            job.free()

    def restore(self, rows: RowTree, now: float) -> None:
        """Take over from the core whose changes left these rows. Its members get a fresh lease.

        The first batch repairs any faults that were found in the rows.
        """
        self._context.now = now
        self._writer.restore(rows, self.jobs, self._manager)

    def receive(self, connection: int, message: Any, now: float) -> bool:
        """Returns whether the connection is still served: not if it was refused, or has said goodbye."""
        self._context.now = now
        try:  # what `_step` does, without its cost for every request
            is_served = self._dispatcher.receive(connection, message)
            if self._context.unsettled:
                self.jobs.settle()
            return is_served
        except Exception as error:
            self._fault = self._fault or error
            raise

    def receive_command(self, client: TcpStoreClient, command: Command, now: float) -> None:
        """After an `Error`, the connection must be closed: TCPStore's protocol has no other way to report one."""
        self._context.now = now
        try:
            client.serve(command)
        except Exception as error:
            if not isinstance(error, Error):
                self._fault = self._fault or error
            raise

    @_step
    def tick(self, now: float) -> None:
        self._context.now = now
        for timer in self._context.timers.take_due(now):
            timer.callback()
            self.jobs.settle()

    @_step
    def stalled(self, seconds: float, now: float) -> None:
        """The server could not listen for this long, and has left that time out of its clock."""
        self._context.now = now
        self._manager.leases.allow_for_stall(seconds)
        self.counters.stalled_seconds += seconds

    @_step
    def newcomers_queued(self, seconds: float, now: float) -> None:
        """The connections that are reported next have waited this long in the accept queue."""
        self._context.now = now
        self._manager.leases.allow_for_queue(seconds)

    @_step
    def connected(self, connection: int, now: float) -> None:
        self._manager.connected(connection, now)

    @_step
    def open_tcpstore(self, connection: int, job: str, unique_id: bytes, now: float) -> TcpStoreClient | Error:
        """Open a session with no greeting, token or lease, for a TCPStore client, or say why not."""
        self._context.now = now
        try:
            opened = self._manager.open_without_greeting(connection, job, unique_id)
        except Error as refusal:
            return refusal
        return TcpStoreClient(opened.session, opened.job.kv)

    @_step
    def ask_for_logs(self, job: NamedJob, request: Request, query: LogQuery, now: float) -> None:
        """For the HTTP port, whose requests have no session."""
        self._context.now = now
        try:
            job.ask_for_logs(request, query)
        except Error as refusal:
            request.answer(Reply.of_error(refusal))

    @_step
    def disconnected(self, connection: int, now: float) -> None:
        self._context.now = now
        self._manager.disconnected(connection)

    @_step
    def progressed(self, connection: int, now: float) -> None:
        """Part of a large frame has moved. That is a sign of life, and the client needs one in return."""
        self._context.now = now
        self._manager.progressed(connection)

    @_step
    def refuse(self, connection: int, error: Error, now: float) -> None:
        """Tell a peer what it did wrong, and hang up."""
        self._context.now = now
        self._manager.refuse(connection, error)
