"""The asyncio group."""

from __future__ import annotations

from collections.abc import Coroutine, Generator, Iterable, MutableSequence
from contextlib import suppress
from typing import Any

from rdzv.aio.link import Link
from rdzv.aio.store import GenerationStore, Store
from rdzv.protocol.errors import Error, FailureKind, GroupFailed, JobClosed, StateLost, Timeout
from rdzv.protocol.messages import Fault, Member, RankAssignment
from rdzv.session import causes
from rdzv.session.arguments import Duration
from rdzv.session.base_group import BaseGroup
from rdzv.session.join_config import JoinConfig, takes_join_arguments
from rdzv.session.store_operations import StoreOperations


@takes_join_arguments
def join(config: JoinConfig) -> Joining:
    return Joining(_join(config))


async def _join(config: JoinConfig) -> Group:
    link = Link(config.options)
    try:
        return Group(config, link, await link.call(config.first_join(), None))
    except BaseException:
        await link.close()
        raise


class Joining(Coroutine[Any, Any, "Group"]):
    """What `join` returns: a coroutine that also serves `async with`."""

    def __init__(self, joining: Coroutine[Any, Any, Group]) -> None:
        self._joining = joining

    def __await__(self) -> Generator[Any, None, Group]:
        return self._joining.__await__()

    def send(self, value: Any) -> Any:
        return self._joining.send(value)

    def throw(self, *exception: Any) -> Any:
        return self._joining.throw(*exception)

    def close(self) -> None:
        self._joining.close()

    async def __aenter__(self) -> Group:
        self._group = await self._joining
        return self._group

    async def __aexit__(self, *exc_info: Any) -> None:
        await self._group.__aexit__(*exc_info)


class Group(BaseGroup):
    """`rdzv.Group` with coroutines. Its heartbeats need the event loop, so do not block that for `ttl`."""

    _link: Link

    def __init__(self, config: JoinConfig, link: Link, assignment: RankAssignment) -> None:
        super().__init__(config, link.session, assignment)
        self._link = link
        self.store: Store = GenerationStore(link, StoreOperations(assignment.generation, self._state))

    async def __aenter__(self) -> Group:
        return self

    async def __aexit__(self, kind: object, exception: BaseException | None, traceback: object) -> None:
        if self._link.session.closed:
            return
        if exception is not None and not causes.is_normal_exit(exception):
            await self._latest()._close_with_exception(exception)
            return
        try:
            await self._latest().close()
        except BaseException as failure:
            await self._link.close(causes.exit_barrier_raised(failure))
            raise

    async def members(self, *, timeout: Duration | None = None) -> list[Member]:
        return await self._link.call(self._operations.members(), timeout)

    async def history(self, *, timeout: Duration | None = None) -> list[GroupFailed]:
        return await self._link.call(self._operations.history(), timeout)

    async def barrier(
        self, name: str = "default", ranks: Iterable[int] | None = None, *, timeout: Duration | None = None
    ) -> None:
        await self._link.call(self._operations.barrier(name, ranks), timeout)

    async def broadcast(
        self, value: Any = None, src: int = 0, *, pickle: bool = False, timeout: Duration | None = None
    ) -> Any:
        return await self._link.call(self._operations.broadcast(value, src, pickle), timeout)

    async def broadcast_object_list(
        self,
        objects: MutableSequence[Any],
        src: int = 0,
        *,
        pickle: bool = False,
        timeout: Duration | None = None,
    ) -> None:
        await self._link.call(self._operations.broadcast_object_list(objects, src, pickle), timeout)

    async def all_gather(self, value: Any, *, pickle: bool = False, timeout: Duration | None = None) -> list[Any]:
        return await self._link.call(self._operations.all_gather(value, pickle), timeout)

    async def gather(
        self, value: Any, dst: int = 0, *, pickle: bool = False, timeout: Duration | None = None
    ) -> list[Any] | None:
        return await self._link.call(self._operations.gather(value, dst, pickle), timeout)

    async def scatter(
        self,
        values: Iterable[Any] | None = None,
        src: int = 0,
        *,
        pickle: bool = False,
        timeout: Duration | None = None,
    ) -> Any:
        return await self._link.call(self._operations.scatter(values, src, pickle), timeout)

    async def should_stop(self, step: int, *, timeout: Duration | None = None) -> bool:
        stop = self._state.stop
        if stop.note(step) and not stop.is_reached:
            stop.is_reached = await self._link.call(stop.question(self.generation), timeout)
        return stop.is_reached

    async def close(self, *, wait: bool = True, timeout: Duration | None = None) -> None:
        if not wait:
            try:
                with suppress(Timeout):
                    await self.close(timeout=0)
            finally:
                await self._link.close()
            return
        try:
            await self._link.call(self._operations.close(), self._exit_timeout if timeout is None else timeout)
        except JobClosed as closed:
            if closed.failed:
                raise
        except StateLost:
            if not self._link.session.options.workers_of:  # Else the agents' own exit barrier decides the outcome.
                raise
        await self._link.close(self._finished_reason())

    async def leave(self) -> None:
        latest = self._latest()
        try:
            if latest._state.ended is None:
                with suppress(Error):
                    await self._link.call(latest._operations.abort(Fault("left")), causes.CAUSE_SECONDS)
        finally:
            await self._link.close(latest._left_reason())

    async def abort(
        self,
        reason: str,
        final: bool = False,
        *,
        kind: FailureKind = "aborted",
        detail: str = "",
        timeout: Duration | None = None,
    ) -> None:
        with suppress(GroupFailed, JobClosed):
            await self._link.call(self._operations.abort(Fault(kind, str(reason), str(detail)), final), timeout)

    async def rejoin(self, *, timeout: Duration | None = None) -> Group:
        latest = self._latest()
        if latest is not self and latest._state.ended is None:
            return latest
        assignment = await self._link.call(self._next_join(), timeout)
        return Group(self._config, self._link, assignment)

    async def _close_with_exception(self, exception: BaseException) -> None:
        try:
            if isinstance(exception, Exception):  # after a cancellation, do not wait for the server
                await self._link.call(self._operations.report(exception), causes.CAUSE_SECONDS)
        except Error as cause:
            causes.note_first_cause(exception, cause, self.rank)
        finally:
            await self._link.close(causes.raised(exception))
