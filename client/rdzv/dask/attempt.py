"""One attempt of a gang, as its driver sees it: a task pinned to each worker, watched, and then unpinned."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, wait
from contextlib import suppress
from typing import Any

import rdzv
from rdzv.dask.local import HeldPartitions
from rdzv.dask.member import Echo, Rules, Ticket, run_member
from rdzv.dask.reports import open_inbox
from rdzv.dask.shares import CHECK_SECONDS, Divisible
from rdzv.dask.stragglers import Stragglers
from rdzv.session.causes import CAUSE_SECONDS

_AHEAD_OF_OTHER_TASKS = 1_000_000  # a priority: peers sit idle until the last member has started
_UNWINDING_SECONDS = 2 * CAUSE_SECONDS  # for a member to hear the cause, and to leave once it is interrupted


class Attempt:
    def __init__(self, client: Any, job: str, workers: Sequence[str], rules: Rules) -> None:
        self._client = client
        self._job = job
        self._workers = workers  # by rank
        self._rules = rules
        self._time_to_stop = rules.stop_grace + _UNWINDING_SECONDS
        self._reports = open_inbox(client, job)
        self._members: list[Any] = []
        self._held: list[HeldPartitions] = []

    def start(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        size = len(self._workers)
        self._held = [argument for argument in arguments if isinstance(argument, HeldPartitions)]
        by_rank = [each.divide(self._workers) if isinstance(each, Divisible) else [each] * size for each in arguments]
        for rank, worker in enumerate(self._workers):
            ticket = Ticket(self._job, rank, size, self._rules)
            member = self._client.submit(
                run_member,
                ticket,
                function,
                *(argument[rank] for argument in by_rank),
                key=ticket.key,
                workers=[worker],
                allow_other_workers=False,  # or Dask would run a lost member again, alone
                retries=0,
                priority=_AHEAD_OF_OTHER_TASKS,
            )
            self._members.append(member)

    def outcome(self) -> list[Any] | Exception:
        """The members' results by rank, or the first cause."""
        while not self._wait_for_an_end():  # gathering too early and then giving up fills the log with Dask's errors
            if failure := self._failure():
                return failure
        gathering = asyncio.run_coroutine_threadsafe(
            self._client.gather(self._members, asynchronous=True), self._client.loop.asyncio_loop
        )
        try:
            while not wait([gathering], CHECK_SECONDS).done:
                if failure := self._failure():
                    return failure
        finally:
            gathering.cancel()
        try:
            return list(gathering.result())
        except Echo as echo:
            return self._original(echo.cause)
        except Exception as error:
            return error

    def stop(self, stragglers: Stragglers) -> set[str]:
        """Leave nothing pinned, and wait until nothing runs. Returns the workers whose member would not stop."""
        if self._client.status != "running":  # the scheduler cancels the tasks of a client that it has lost
            return set()
        unfinished = {
            worker: member.key
            for worker, member in zip(self._workers, self._members, strict=False)
            if member.status not in ("finished", "error")
        }
        self._client.cancel(self._members)
        return stragglers.wait_for(unfinished, self._time_to_stop)

    def _wait_for_an_end(self) -> bool:
        """Whether, after a moment, all members have finished or one has failed."""
        if running := [member for member in self._members if not member.done()]:
            with suppress(asyncio.TimeoutError, CancelledError):
                running[0].exception(CHECK_SECONDS)
        statuses = {member.status for member in self._members}
        return statuses == {"finished"} or not statuses.isdisjoint(("error", "cancelled"))

    def _failure(self) -> Exception | None:
        """One that no task's end has shown."""
        for partitions in self._held:
            partitions.check()
        return self._death() if self._reports.empty() else self._original(self._reports.get())

    def _death(self) -> rdzv.GroupFailed | None:
        """A task that is pinned to a dead worker would wait for it for ever, and so would a join."""
        live = self._client.nthreads()
        for rank, worker in enumerate(self._workers):
            if worker not in live:
                reason = "its Dask worker is gone"
                message = f"job {self._job!r} ended: rank {rank} ({worker!r}) died: {reason}"
                return rdzv.GroupFailed(message, rank, worker, kind="died", reason=reason)
        return None

    def _original(self, cause: rdzv.GroupFailed) -> Exception:
        """The group's first cause only describes an exception. The member that raised has the real one."""
        if cause.kind != "raised":
            return cause
        member = self._members[cause.rank]
        try:
            error: Exception | None = member.exception(self._time_to_stop)
        except asyncio.TimeoutError:
            return cause
        return cause if error is None or isinstance(error, Echo) else error.with_traceback(member.traceback())
