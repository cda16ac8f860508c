"""The asyncio group."""

from __future__ import annotations

from collections.abc import Coroutine, Generator, Iterable, MutableSequence
from contextlib import suppress
from types import TracebackType
from typing import Any

from rdzv.aio.link import Link
from rdzv.aio.store import GenerationStore, Store
from rdzv.protocol.errors import Error, FailureKind, GroupFailed, InvalidRequest, JobClosed, Timeout
from rdzv.protocol.messages import Member, RankAssignment
from rdzv.session import parting
from rdzv.session.application import Application, takes_join_arguments
from rdzv.session.arguments import Duration
from rdzv.session.place import Place
from rdzv.session.store_operations import StoreOperations


@takes_join_arguments
def join(application: Application) -> Joining:
    return Joining(_join(application))


async def _join(application: Application) -> Group:
    link = Link(application.options)
    try:
        try:
            seat = await link.call(application.first_join(), None)
        except InvalidRequest:
            if not application.is_too_new_for(link.session.features):
                raise
            seat = await link.call(application.join(), None)
        return Group(application, link, seat)
    except BaseException:
        await link.part(parting.closed())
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


class Group(Place):
    """`rdzv.Group` with coroutines. Its heartbeats need the event loop, so do not block that for `ttl`."""

    _link: Link

    def __init__(self, application: Application, link: Link, seat: RankAssignment) -> None:
        super().__init__(application, link.session, seat)
        self._link = link
        self.store: Store = GenerationStore(link, StoreOperations(seat.generation, self._news))

    async def __aenter__(self) -> Group:
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        exception: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._link.session.parted:
            return
        if exception is not None and not parting.is_normal_exit(exception):
            await self._newest()._part_raising(exception)
            return
        try:
            await self._newest().close()
        except BaseException as failure:
            await self._link.part(parting.after_closing(failure))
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

    async def close(self, *, wait: bool = True, timeout: Duration | None = None) -> None:
        if not wait:
            try:
                with suppress(Timeout):
                    await self.close(timeout=0)
            finally:
                await self._link.part(parting.closed())
            return
        try:
            await self._link.call(
                self._operations.close(), self._application.exit_timeout if timeout is None else timeout
            )
        except JobClosed as closed:
            if closed.failed:
                raise
        await self._link.part(self._finished())

    async def leave(self) -> None:
        newest = self._newest()
        try:
            if newest._news.ending is None:
                with suppress(Error):
                    await self._link.call(newest._operations.abort("left", ""), parting.CAUSE_SECONDS)
        finally:
            await self._link.part(newest._left())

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
            await self._link.call(self._operations.abort(kind, str(reason), str(detail), final), timeout)

    async def rejoin(self, *, timeout: Duration | None = None) -> Group:
        newest = self._newest()
        if newest is not self and newest._news.ending is None:
            return newest
        seat = await self._link.call(self._application.join(parting.reason_for_rejoining()), timeout)
        return Group(self._application, self._link, seat)

    async def _part_raising(self, exception: BaseException) -> None:
        try:
            if isinstance(exception, Exception):  # a cancellation waits for nothing
                await self._link.call(self._operations.report(exception), parting.CAUSE_SECONDS)
        except Error as cause:
            parting.note_first_cause(exception, cause, self.rank)
        finally:
            await self._link.part(parting.raised(exception))
