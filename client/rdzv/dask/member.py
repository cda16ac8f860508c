"""The task that is one member of an attempt, on its worker."""

from __future__ import annotations

import ctypes
import math
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, cast
from weakref import WeakValueDictionary

from distributed import get_worker, secede

import rdzv
from rdzv.blocking.link import Link
from rdzv.dask.partitions import CHECK_SECONDS, Share
from rdzv.dask.server import Server, network_host
from rdzv.protocol.errors import FailureKind, error_from_wire
from rdzv.session.arguments import Duration
from rdzv.session.causes import CAUSE_SECONDS, CLOSED, describe_exception, format_traceback
from rdzv.session.join_config import JoinConfig

_CANCELLED = "the gang's driver called the attempt off"
_TOPIC = "rdzv-gang-failures"  # one for all gangs, since Dask never forgets a topic

_queues: WeakValueDictionary[str, SimpleQueue[rdzv.GroupFailed]] = WeakValueDictionary()


@dataclass(frozen=True)
class GangOptions:
    """The settings that all attempts of a gang share."""

    server: Server
    timeout: float
    ttl: Duration | None
    stop_grace: float


@dataclass(frozen=True)
class MemberTask:
    """Which member of which attempt a Dask task is."""

    job: str
    rank: int
    size: int
    options: GangOptions

    @property
    def key(self) -> tuple[str, int]:
        return self.job, self.rank


class Interrupted(BaseException):
    """Raised inside a member that runs on after its attempt has failed."""


class SecondaryFailure(Exception):
    """Wraps a first cause that lies elsewhere. A bare `GroupFailed` could be the function's own, for another job."""

    def __init__(self, cause: rdzv.GroupFailed) -> None:
        super().__init__(cause)
        self.cause = cause


def run_member(task: MemberTask, function: Callable[..., Any], *arguments: Any) -> Any:
    """Raises the member's own exception if that is the first cause, and otherwise a `SecondaryFailure`."""
    secede()  # or two gangs could each take some of the workers' threads, and wait for the rest
    return _Member(task, get_worker()).run(function, arguments)


class _Member:
    def __init__(self, task: MemberTask, worker: Any) -> None:
        options = task.options
        self._task = task
        self._worker = worker
        self._config = JoinConfig(
            task.job,
            size=task.size,
            rank=task.rank,
            name=worker.address,
            address=network_host(worker.address),
            endpoint=options.server.endpoint_from(worker),
            token=options.server.token,
            insecure=options.server.insecure,
            tls=options.server.tls,
            timeout=options.timeout,
            exit_timeout=math.inf,  # a peer may have far more to do, so wait for as long as it lives
            ttl=options.ttl,
            max_restarts=0,  # each attempt is a job, so a lingering member cannot enter the next
        )
        self._link = Link(self._config.options)  # not `rdzv.join`, which another thread could not cancel
        self._group: rdzv.Group | None = None
        self._failure: rdzv.Error | None = None
        self._finished = threading.Event()
        self._interrupting = threading.Lock()
        self._thread_in_function: int | None = None

    def run(self, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        threading.Thread(target=self._watch, name="rdzv-member-watch", daemon=True).start()
        try:
            group = self._group = rdzv.Group(self._config, self._link, self._link.call(self._config.first_join(), None))
            group.on_failure(self._note_failure)
            try:
                result = self._call(function, group, arguments)
                group.close()
            except BaseException as error:
                cause = self._first_cause(group, error)
                if cause is error:
                    raise
                raise cause from error
            return result
        finally:
            self._finished.set()
            self._link.close()

    def _call(self, function: Callable[..., Any], group: rdzv.Group, arguments: Sequence[Any]) -> Any:
        shares = [argument for argument in arguments if isinstance(argument, Share)]
        for share in shares:
            share.attach(self._worker, self._check)
        try:
            self._thread_in_function = threading.get_ident()
            return function(group, *arguments)
        finally:
            with self._interrupting:
                self._thread_in_function = None
            for share in shares:
                share.detach()

    def _first_cause(self, group: rdzv.Group, error: BaseException) -> Exception:
        """Always an `Exception`: Dask would close the worker over a `SystemExit`."""
        cause = self._fail(group, "raised", describe_exception(error), format_traceback(error))
        is_own = cause is None or (cause.rank, cause.kind) == (group.rank, "raised")
        if is_own and isinstance(error, Exception):
            return error
        if cause is not None:
            return SecondaryFailure(cause)
        return self._failure or rdzv.Error(f"rank {group.rank} raised {describe_exception(error)}")

    def _fail(self, group: rdzv.Group, kind: FailureKind, reason: str, detail: str = "") -> rdzv.GroupFailed | None:
        """End the generation, and return its first cause, or None if the server does not answer."""
        timeout = self._config.options.reconnect_grace + CAUSE_SECONDS
        with suppress(rdzv.Error):
            group.abort(reason, kind=kind, detail=detail, timeout=timeout)
            try:
                group.store.check([], timeout=timeout)
            except rdzv.GroupFailed as cause:
                return cause
        return None

    def _note_failure(self, failure: rdzv.Error) -> None:
        self._failure = failure
        if isinstance(failure, rdzv.GroupFailed):
            report_failure(self._worker, self._task.job, failure)

    def _check(self) -> None:
        if self._failure is not None:
            raise self._failure.copy()

    # In the watching thread

    def _watch(self) -> None:
        while self._failure is None:
            if self._finished.wait(CHECK_SECONDS):
                return
            if self._is_cancelled():
                self._cancel()
        while not self._finished.wait(max(self._task.options.stop_grace, CHECK_SECONDS)):
            self._interrupt()

    def _is_cancelled(self) -> bool:
        """Dask cannot stop a running task. It only marks it, when the driver cancels it or is gone."""
        task = self._worker.state.tasks.get(self._task.key)
        return task is None or task.state == "cancelled" or self._worker.status.name in ("closing", "closed")

    def _cancel(self) -> None:
        if self._group is not None and (cause := self._fail(self._group, "aborted", _CANCELLED)):
            self._failure = cause
        else:
            self._failure = rdzv.GroupFailed(_CANCELLED, kind="aborted", reason=_CANCELLED)
            self._link.close(CLOSED._replace(error=self._failure))

    def _interrupt(self) -> None:
        """Takes effect when the thread next runs Python, as Ctrl-C does."""
        with self._interrupting:
            if self._thread_in_function is not None:
                thread = ctypes.c_ulong(self._thread_in_function)
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(Interrupted))
                self._link.close()  # it may be waiting for the server, as in `rejoin()`


def report_failure(worker: Any, job: str, cause: rdzv.GroupFailed) -> None:
    worker.log_event(_TOPIC, {"job": job, "cause": cause.to_wire()})


def subscribe_to_failures(client: Any, job: str) -> SimpleQueue[rdzv.GroupFailed]:
    """The queue receives what the members of `job` report, for as long as the caller holds it."""
    queue = _queues[job] = SimpleQueue()
    client.subscribe_topic(_TOPIC, _deliver)  # a client has one handler for a topic, so its gangs share this one
    return queue


def _deliver(event: tuple[float, dict[str, Any]]) -> None:
    _, report = event
    if (queue := _queues.get(report["job"])) is not None:
        queue.put(cast(rdzv.GroupFailed, error_from_wire(report["cause"])))
