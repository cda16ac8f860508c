"""The asyncio store."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from rdzv.aio.link import Link
from rdzv.session.arguments import Duration, Keys, Value
from rdzv.session.options import session_options
from rdzv.session.store_operations import Items, StoreOperations
from rdzv.tls import TlsArgument


class Store:
    """`rdzv.Store` with coroutines. It belongs to the event loop of its first call."""

    def __init__(
        self,
        job: str | None = None,
        *,
        endpoint: str | None = None,
        token: str | None = None,
        insecure: bool = False,
        tls: TlsArgument = None,
        timeout: Duration = 600,
    ) -> None:
        self._link = Link(session_options(job, endpoint, token, tls, timeout, insecure=insecure))
        self._operations = StoreOperations()
        weakref.finalize(self, self._link.close_threadsafe).atexit = False

    async def __aenter__(self) -> Store:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def set(self, key: str, value: Value, *, timeout: Duration | None = None) -> None:
        await self._link.call(self._operations.set(key, value), timeout)

    async def get(self, key: str, *, timeout: Duration | None = None) -> bytes:
        return await self._link.call(self._operations.get(key), timeout)

    async def add(self, key: str, amount: int = 1, *, timeout: Duration | None = None) -> int:
        return await self._link.call(self._operations.add(key, amount), timeout)

    async def append(self, key: str, value: Value, *, timeout: Duration | None = None) -> None:
        await self._link.call(self._operations.append(key, value), timeout)

    async def compare_set(
        self, key: str, expected: Value | None, desired: Value, *, timeout: Duration | None = None
    ) -> tuple[bool, bytes | None]:
        return await self._link.call(self._operations.compare_set(key, expected, desired), timeout)

    async def check(self, keys: Keys, *, timeout: Duration | None = None) -> bool:
        return await self._link.call(self._operations.check(keys), timeout)

    async def wait(self, keys: Keys, *, timeout: Duration | None = None) -> None:
        await self._link.call(self._operations.wait(keys), timeout)

    async def delete(self, key: str, *, timeout: Duration | None = None) -> bool:
        return await self._link.call(self._operations.delete(key), timeout)

    async def multi_get(self, keys: Keys, *, timeout: Duration | None = None) -> list[bytes]:
        return await self._link.call(self._operations.multi_get(keys), timeout)

    async def multi_set(
        self,
        items: Items | Iterable[str],
        values: Iterable[Value] | None = None,
        *,
        timeout: Duration | None = None,
    ) -> None:
        await self._link.call(self._operations.multi_set(items, values), timeout)

    async def keys(self, prefix: str = "", *, timeout: Duration | None = None) -> list[str]:
        return await self._link.call(self._operations.keys(prefix), timeout)

    async def queue_push(self, key: str, value: Value, *, timeout: Duration | None = None) -> None:
        await self._link.call(self._operations.queue_push(key, value), timeout)

    async def queue_pop(self, key: str, *, timeout: Duration | None = None) -> bytes:
        return await self._link.call(self._operations.queue_pop(key), timeout)

    async def queue_len(self, key: str, *, timeout: Duration | None = None) -> int:
        return await self._link.call(self._operations.queue_len(key), timeout)

    async def close(self) -> None:
        await self._link.close()


class GenerationStore(Store):
    """A group's store. It uses the group's session, and is deleted when the generation ends."""

    def __init__(self, link: Link, operations: StoreOperations) -> None:
        self._link = link
        self._operations = operations

    async def close(self) -> None:
        """Does nothing: the session is the group's."""
