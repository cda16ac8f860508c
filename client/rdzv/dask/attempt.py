"""One attempt of a gang, as its driver sees it: a task pinned to each worker, watched, and then unpinned."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, wait
from contextlib import suppress
from dataclasses import replace
from typing import Any

import rdzv
from rdzv.dask.health import LingeringMembers
from rdzv.dask.local import HeldPartitions
from rdzv.dask.member import GangOptions, MemberTask, SecondaryFailure, run_member, subscribe_to_failures
from rdzv.dask.partitions import CHECK_SECONDS, Divisible
from rdzv.session.causes import CAUSE_SECONDS

_MEMBER_PRIORITY = 1_000_000  # ahead of other tasks, since peers sit idle until the last member has started
_UNWINDING_SECONDS = 2 * CAUSE_SECONDS  # for a member to hear the cause, and to leave once it is interrupted


class Attempt:
    def __init__(
        self, client: Any, job: str, workers: list[str], options: GangOptions, held: list[HeldPartitions]
    ) -> None:
        self._client = client
        self._job = job
        self._workers = workers  # by rank
        self._options = replace(options, server=options.server.for_job(job))
        self._time_to_stop = options.stop_grace + _UNWINDING_SECONDS
        self._reports = subscribe_to_failures(client, job)
        self._members: list[Any] = []
        self._held = held

    def start(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        size = len(self._workers)
        by_rank = [each.divide(self._workers) if isinstance(each, Divisible) else [each] * size for each in arguments]
        for rank, worker in enumerate(self._workers):
            task = MemberTask(self._job, rank, size, self._options)
            member = self._client.submit(
                run_member,
                task,
                function,
                *(argument[rank] for argument in by_rank),
                key=task.key,
                workers=[worker],
                allow_other_workers=False,  # or Dask would run a lost member again, alone
                retries=0,
                priority=_MEMBER_PRIORITY,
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
        except SecondaryFailure as secondary:
            return self._original_exception(secondary.cause)
        except Exception as error:
            return error

    def stop(self, lingering: LingeringMembers) -> set[str]:
        """Cancel the tasks, and wait until they end. Returns the workers whose member would not stop."""
        if self._client.status != "running":  # the scheduler cancels the tasks of a client that it has lost
            return set()
        unfinished = {
            worker: member.key
            for worker, member in zip(self._workers, self._members, strict=False)
            if member.status not in ("finished", "error")
        }
        self._client.cancel(self._members)
        return lingering.wait_for(unfinished, self._time_to_stop)

    def _wait_for_an_end(self) -> bool:
        """Whether, after a moment, all members have finished or one has failed."""
        if running := [member for member in self._members if not member.done()]:
            with suppress(asyncio.TimeoutError, CancelledError):
                running[0].exception(CHECK_SECONDS)
        statuses = {member.status for member in self._members}
        return statuses == {"finished"} or not statuses.isdisjoint(("error", "cancelled"))

    def _failure(self) -> Exception | None:
        """A failure that has not ended any task: lost data, a dead worker or a member's report."""
        for partitions in self._held:
            partitions.check()
        return self._dead_worker() if self._reports.empty() else self._original_exception(self._reports.get())

    def _dead_worker(self) -> rdzv.GroupFailed | None:
        """A task that is pinned to a dead worker would wait for it for ever, and so would a join."""
        live = self._client.nthreads()
        for rank, worker in enumerate(self._workers):
            if worker not in live:
                reason = "its Dask worker is gone"
                message = f"job {self._job!r} ended: rank {rank} ({worker!r}) died: {reason}"
                return rdzv.GroupFailed(message, rank, worker, kind="died", reason=reason)
        return None

    def _original_exception(self, cause: rdzv.GroupFailed) -> Exception:
        """The group's first cause only describes an exception. The member that raised has the real one."""
        if cause.kind != "raised":
            return cause
        member = self._members[cause.rank]
        try:
            error: Exception | None = member.exception(self._time_to_stop)
        except asyncio.TimeoutError:
            return cause
        if error is None or isinstance(error, SecondaryFailure):
            return cause
        return error.with_traceback(member.traceback())
