"""One attempt of a gang, as its driver sees it: a task pinned to each worker, watched, and then unpinned."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future, wait
from typing import Any

import rdzv
from rdzv.dask.local import HeldPartitions
from rdzv.dask.member import Rules, Ticket, run_member
from rdzv.dask.shares import CHECK_SECONDS, Divisible
from rdzv.session.parting import CAUSE_SECONDS

_AHEAD_OF_OTHER_TASKS = 1_000_000  # a priority: peers sit idle until the last member has started
_UNWINDING_SECONDS = 2 * CAUSE_SECONDS  # for a member to hear the cause, and to leave once it is interrupted


class Attempt:
    def __init__(self, client: Any, job: str, workers: Sequence[str], rules: Rules) -> None:
        self._client = client
        self._job = job
        self._workers = workers  # by rank
        self._rules = rules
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
        gathering = self._in_background(self._client.gather(self._members, asynchronous=True))
        try:
            while not wait([gathering], CHECK_SECONDS).done:
                for partitions in self._held:
                    partitions.check()
                if death := self._death():
                    return death
        finally:
            gathering.cancel()
        try:
            return list(gathering.result())
        except Exception as error:
            return self._cause(error)

    def stop(self) -> set[str]:
        """Leave nothing pinned, and wait until nothing runs. Returns the workers whose member would not stop."""
        if self._client.status != "running":  # the scheduler cancels the tasks of a client that it has lost
            return set()
        unfinished = {
            worker: member.key
            for worker, member in zip(self._workers, self._members, strict=False)
            if member.status not in ("finished", "error")
        }
        self._client.cancel(self._members)
        stopping = {
            worker: self._in_background(self._client.run(_wait_until_gone, key, workers=[worker], asynchronous=True))
            for worker, key in unfinished.items()
        }
        give_up_at = time.monotonic() + self._rules.stop_grace + _UNWINDING_SECONDS
        running = set(stopping)
        while running and time.monotonic() < give_up_at:
            wait([stopping[worker] for worker in running], CHECK_SECONDS)
            running = {worker for worker in running & self._live_workers() if not stopping[worker].done()}
        for waiting in stopping.values():
            waiting.cancel()
        return running

    def _death(self) -> rdzv.GroupFailed | None:
        """A task that is pinned to a dead worker would wait for it for ever, and so would a join."""
        live = self._live_workers()
        for rank, worker in enumerate(self._workers):
            if worker not in live:
                reason = "its Dask worker is gone"
                message = f"job {self._job!r} ended: rank {rank} ({worker!r}) died: {reason}"
                return rdzv.GroupFailed(message, rank, worker, kind="died", reason=reason)
        return None

    def _cause(self, error: Exception) -> Exception:
        """The first member to fail may only be passing on the news. The one that raised has the real exception."""
        if isinstance(error, rdzv.GroupFailed) and error.kind == "raised":
            try:
                original: Exception | None = self._members[error.rank].exception(_UNWINDING_SECONDS)
            except asyncio.TimeoutError:
                return error
            if original is not None:
                return original.with_traceback(self._members[error.rank].traceback())
        return error

    def _live_workers(self) -> set[str]:
        return set(self._client.nthreads())

    def _in_background(self, coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._client.loop.asyncio_loop)


async def _wait_until_gone(key: tuple[str, int], dask_worker: Any) -> None:
    while key in dask_worker.state.tasks:
        await asyncio.sleep(CHECK_SECONDS)
