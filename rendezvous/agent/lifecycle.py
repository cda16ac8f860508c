"""One host's part in a gang: start together, fail together, restart together.

The agent never ends its workers before the server has settled why the generation is over. Otherwise their deaths
would show as failures on the other hosts, and compete with the first cause.
"""

from __future__ import annotations

import asyncio
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Protocol

import rdzv
import rdzv.aio
from rdzv.protocol.messages import JobSpec
from rendezvous.agent.diagnosis.failures import Failure
from rendezvous.agent.exit_barrier import wait_for_peers
from rendezvous.agent.process.console import Console
from rendezvous.agent.watch import Watch
from rendezvous.core.wording import counted

_LEAVE_SECONDS = 1.0


class Interrupted(Exception):
    """The agent was told to stop, and has."""

    def __init__(self, number: signal.Signals) -> None:
        super().__init__(f"stopped by {number.name}")
        self.number = number


class AnyWorkers(Protocol):
    """What runs on this host in one generation: the launcher's processes, or the command in a pod."""

    async def start(self) -> None: ...
    async def stop(self, number: signal.Signals) -> None: ...
    def kill(self) -> None: ...
    def forward(self, number: signal.Signals) -> None: ...


class Agent:
    """`make_workers` gets the group, and what to call as each slot ends: with its failure, or with None."""

    def __init__(
        self,
        join: Callable[[], Awaitable[rdzv.aio.Group]],
        make_workers: Callable[[rdzv.aio.Group, Callable[[Failure | None], None]], AnyWorkers],
        console: Console,
        terms: JobSpec,
        finish_timeout: float,
        before_rejoining: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self._join = join
        self._make_workers = make_workers
        self._before_rejoining = before_rejoining
        self._console = console
        self._terms = terms
        self._finish_timeout = finish_timeout
        self._watch: Watch | None = None
        self._group: rdzv.aio.Group | None = None
        self._workers: AnyWorkers | None = None
        self._interruption: asyncio.Future[signal.Signals] = asyncio.get_running_loop().create_future()

    def interrupt(self, number: signal.Signals) -> None:
        """Pass the signal to the workers and leave the job."""
        if self._watch is not None:
            self._watch.end()  # whatever now befalls the workers is part of leaving
        if not self._interruption.done():
            self._interruption.set_result(number)

    def kill_workers(self) -> None:
        if self._workers is not None:
            self._workers.kill()

    def forward(self, number: signal.Signals) -> None:
        if self._workers is not None:
            self._workers.forward(number)

    async def run(self) -> None:
        """Returns when the job has succeeded. Else raises `Interrupted`, or an `rdzv.Error` such as `JobClosed`."""
        serving = asyncio.create_task(self._serve())
        racing: list[asyncio.Future[Any]] = [serving, self._interruption]
        try:
            await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED)
            if not self._interruption.done():
                return serving.result()
            serving.cancel()
            await asyncio.gather(serving, return_exceptions=True)
            await self._give_notice(self._interruption.result())
            raise Interrupted(self._interruption.result())
        finally:
            await self._stop_workers()
            if self._group is not None:
                await self._group.leave()

    async def _serve(self) -> None:
        try:
            self._group = await self._join()
            while not await self._run_generation(self._group):
                if self._before_rejoining is not None:
                    await self._before_rejoining()
                self._group = await self._group.rejoin()
        except rdzv.JobClosed as closed:
            if closed.failed:
                raise
            self._console.say("; ".join(filter(None, ["the job has finished without this host", closed.reason])))

    async def _run_generation(self, group: rdzv.aio.Group) -> bool:
        """Returns whether every worker on every host succeeded."""
        self._console.say(_describe_start(group))
        watch = self._watch = Watch(group, self._terms)
        self._workers = self._make_workers(group, watch.worker_exited)
        try:
            await self._workers.start()
            await watch.outcome
            await self._stop_workers()  # whatever they have left running
            await wait_for_peers(group, self._finish_timeout, self._console)
        except rdzv.GroupFailed as failure:
            is_last = group.restarts == self._terms.max_restarts  # then the job's outcome will bring the detail
            self._console.say(with_detail(str(failure), "" if is_last else failure.detail))
            await self._stop_workers()
            return False
        finally:
            watch.end()
        return True

    async def _give_notice(self, number: signal.Signals) -> None:
        """The seat is kept until the workers have gone, so the next generation does not overlap them."""
        if self._group is not None and self._workers is not None:
            self._console.say(f"got {number.name}: passing it to the workers, and leaving the job")
            with suppress(rdzv.Error):
                await self._group.abort(f"its agent got {number.name}", kind="left", timeout=_LEAVE_SECONDS)
            await self._stop_workers(number)

    async def _stop_workers(self, number: signal.Signals = signal.SIGTERM) -> None:
        if self._workers is not None:
            await self._workers.stop(number)
            self._workers = None


def with_detail(text: str, detail: str) -> str:
    return "\n  | ".join([text, *detail.splitlines()])


def _describe_start(group: rdzv.aio.Group) -> str:
    first, last = group.worker_ranks[0], group.worker_ranks[-1]
    workers = f"worker {first}" if first == last else f"workers {first}-{last}"
    restarts = f", after {group.restarts} restart{'s' * (group.restarts > 1)}" if group.restarts else ""
    return (
        f"generation {group.generation} of job {group.job!r}: rank {group.rank} of {counted(group.size, 'host')}, "
        f"starting {workers} of {group.world_size}{restarts}"
    )
