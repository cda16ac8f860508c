"""The blocking group."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, MutableSequence
from contextlib import suppress
from typing import Any

from rdzv.blocking.link import Link
from rdzv.blocking.store import GenerationStore, Store
from rdzv.protocol.errors import Error, FailureKind, GroupFailed, JobClosed, StateLost, Timeout
from rdzv.protocol.messages import Fault, Member, RankAssignment
from rdzv.session import causes
from rdzv.session.arguments import Duration
from rdzv.session.base_group import BaseGroup
from rdzv.session.join_config import JoinConfig, takes_join_arguments
from rdzv.session.store_operations import StoreOperations


@takes_join_arguments
def join(config: JoinConfig) -> Group:
    link = Link(config.options)
    try:
        return Group(config, link, link.call(config.first_join(), None))
    except BaseException:
        link.close()
        raise


class Group(BaseGroup):
    """A member's handle on its generation. Leaving `with` passes the exit barrier, or on an exception fails
    the group. Any thread may call it."""

    _link: Link

    def __init__(self, config: JoinConfig, link: Link, assignment: RankAssignment) -> None:
        super().__init__(config, link.session, assignment)
        self._link = link
        self.store: Store = GenerationStore(link, StoreOperations(assignment.generation, self._state))
        self._before_close: list[Callable[[Duration], None]] = []  # hand-offs' teardowns, run before the exit barrier

    def __enter__(self) -> Group:
        return self

    def __exit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        if self._link.session.closed:
            return
        if exception is not None and not causes.is_normal_exit(exception):
            self._latest()._close_with_exception(exception)
            return
        try:
            self._latest().close()
        except BaseException as failure:
            self._link.close(causes.exit_barrier_raised(failure))
            raise

    def members(self, *, timeout: Duration | None = None) -> list[Member]:
        """Every member, by rank."""
        return self._link.call(self._operations.members(), timeout)

    def history(self, *, timeout: Duration | None = None) -> list[GroupFailed]:
        """The first causes of the job's latest failed generations, oldest first."""
        return self._link.call(self._operations.history(), timeout)

    def barrier(
        self, name: str = "default", ranks: Iterable[int] | None = None, *, timeout: Duration | None = None
    ) -> None:
        """Wait for all members, or for `ranks`. After a timeout, calling again resumes the same round."""
        self._link.call(self._operations.barrier(name, ranks), timeout)

    def broadcast(
        self, value: Any = None, src: int = 0, *, pickle: bool = False, timeout: Duration | None = None
    ) -> Any:
        """Return the value of rank `src` on every member."""
        return self._link.call(self._operations.broadcast(value, src, pickle), timeout)

    def broadcast_object_list(
        self,
        objects: MutableSequence[Any],
        src: int = 0,
        *,
        pickle: bool = False,
        timeout: Duration | None = None,
    ) -> None:
        """Fill `objects` with those of rank `src`, whatever it held."""
        self._link.call(self._operations.broadcast_object_list(objects, src, pickle), timeout)

    def all_gather(self, value: Any, *, pickle: bool = False, timeout: Duration | None = None) -> list[Any]:
        """Return every member's value, by rank."""
        return self._link.call(self._operations.all_gather(value, pickle), timeout)

    def gather(
        self, value: Any, dst: int = 0, *, pickle: bool = False, timeout: Duration | None = None
    ) -> list[Any] | None:
        """Return every member's value on rank `dst`, and None elsewhere."""
        return self._link.call(self._operations.gather(value, dst, pickle), timeout)

    def scatter(
        self,
        values: Iterable[Any] | None = None,
        src: int = 0,
        *,
        pickle: bool = False,
        timeout: Duration | None = None,
    ) -> Any:
        """Return this member's item of the `values` of rank `src`."""
        return self._link.call(self._operations.scatter(values, src, pickle), timeout)

    def should_stop(self, step: int, *, timeout: Duration | None = None) -> bool:
        """Whether to save and exit now. Every member calls it with the same steps, and gets True at the same one.

        It sends nothing until a stop is asked for.
        """
        self._state.stop.is_programs = True
        return self._is_stop_step(step, timeout)

    def _is_stop_step(self, step: int, timeout: Duration | None = None) -> bool:
        stop = self._state.stop
        if stop.note(step) and not stop.is_reached:
            stop.is_reached = self._link.call(stop.question(self.generation), timeout)
        return stop.is_reached

    def close(self, *, wait: bool = True, timeout: Duration | None = None) -> None:
        """Pass the exit barrier and end the session. The default timeout is `exit_timeout`.

        With `wait=False`, arrive and go: the arrival stands, and this member never learns how the job ended.
        The teardown of a hand-off to MPI or JAX still waits for all members.
        """
        if not wait:
            try:
                self._tear_down(self._exit_timeout)
                with suppress(Timeout):
                    self.close(timeout=0)
            finally:
                self._link.close()
            return
        limit = self._exit_timeout if timeout is None else timeout
        self._tear_down(limit)
        try:
            self._link.call(self._operations.close(), limit)
        except JobClosed as closed:
            if closed.failed:
                raise
        except StateLost:
            if not self._link.session.options.workers_of:  # Else the agents' own exit barrier decides the outcome.
                raise
        self._link.close(self._finished_reason())

    def leave(self) -> None:
        """Leave the job and end the session. The others' generation ends, and the job stays open."""
        latest = self._latest()
        try:
            if latest._state.ended is None:
                with suppress(Error):
                    self._link.call(latest._operations.abort(Fault("left")), causes.CAUSE_SECONDS)
        finally:
            self._link.close(latest._left_reason())

    def abort(
        self,
        reason: str,
        final: bool = False,
        *,
        kind: FailureKind = "aborted",
        detail: str = "",
        timeout: Duration | None = None,
    ) -> None:
        """End this generation for everyone. With `final`, also close the job as failed."""
        self._link.told[threading.get_ident()] = self.generation
        with suppress(GroupFailed, JobClosed):
            self._link.call(self._operations.abort(Fault(kind, str(reason), str(detail)), final), timeout)

    def rejoin(self, *, timeout: Duration | None = None) -> Group:
        """Return the group of the next generation, ending this one if it is still live."""
        latest = self._latest()
        if latest is not self and latest._state.ended is None:
            return latest
        self._link.told[threading.get_ident()] = latest.generation
        assignment = self._link.call(self._next_join(), timeout)
        return Group(self._config, self._link, assignment)

    def _tear_down(self, timeout: Duration) -> None:
        while self._before_close:  # a teardown that times out stays listed, so the next `close` resumes it
            self._before_close[-1](timeout)
            self._before_close.pop()

    def _close_with_exception(self, exception: BaseException) -> None:
        try:
            if isinstance(exception, Exception):  # after Ctrl-C, do not wait for the server
                self._link.call(self._operations.report(exception), causes.CAUSE_SECONDS)
        except Error as cause:
            causes.note_first_cause(exception, cause, self.rank)
        finally:
            self._link.close(causes.raised(exception))
