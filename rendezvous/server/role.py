"""Whether this server is the active one.

A server with a storage is active in *terms*. Each starts with a core restored from the storage. It ends when that
is lost, to another server or to a full disk: then the core is thrown away, with all that it had not yet acknowledged.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any, NoReturn

from rendezvous.core.base.wording import counted
from rendezvous.core.core import Core
from rendezvous.core.invariants import BrokenInvariant
from rendezvous.journal import Journal, Storage, StorageLost
from rendezvous.server.driver import Driver, log
from rendezvous.server.drop_log import DropLog

_RETRY_SECONDS = 0.5


class Role:
    """`driver` is None while the server is not active. `failure` is set if it never will be again."""

    def __init__(self, new_core: Callable[..., Core], storage: Storage | None, drop_log: DropLog) -> None:
        self.driver: Driver | None = None
        self.why_not = "it is starting"
        self.is_standby = False  # whether only another server is in its way
        self.failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self._fault: asyncio.Future[BrokenInvariant] = asyncio.get_running_loop().create_future()
        self._new_core = new_core
        self._storage = storage
        self._drop_log = drop_log
        self._settled = asyncio.Event()
        self._terms: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        """Returns once the server is active, unless it may have to wait for another one."""
        if self._storage is None:
            self.driver = Driver(self._new_core(keeps_rows=False), None, self._drop_log, self._stop_on_fault)
            return
        self._terms.append(asyncio.create_task(self._serve_terms(self._storage)))
        if not self._storage.shared:
            await self._settled.wait()
            if self.failure.done():
                await self.stop()
                raise self.failure.result()

    async def stop(self) -> None:
        """Deliver what is pending, and make way for a successor."""
        if self.driver is not None:
            await self.driver.stop()
        await _cancel(self._terms)
        if self._storage is not None:
            await self._storage.release()
            await self._storage.close()

    async def _serve_terms(self, storage: Storage) -> None:
        try:
            while True:
                try:
                    await storage.acquire(partial(self._note_inactive, is_standby=True))
                    await _run_until_one_raises(storage.hold(), self._serve_term(storage), self._raise_fault())
                except StorageLost as loss:
                    self._note_inactive(str(loss), is_standby=False)
                await storage.release()
                await asyncio.sleep(_RETRY_SECONDS)
        except Exception as error:
            self._fail(error)

    def _stop_on_fault(self, fault: Exception) -> None:
        text = "the server stops after a fault of its own, and nothing that followed it was stored or acknowledged"
        log.critical(text, exc_info=fault, extra={"event": "broken"})
        self.driver, self.why_not = None, "it has failed"
        error = BrokenInvariant(f"a fault in rdzv itself: {fault!r}")
        if self._storage is None:
            self._fail(error)
        else:
            self._fault.set_result(error)

    async def _raise_fault(self) -> NoReturn:
        raise await asyncio.shield(self._fault)

    def _fail(self, error: Exception) -> None:
        self.why_not, self.is_standby = "it has failed", False
        self.failure.set_result(error)
        self._settled.set()

    async def _serve_term(self, storage: Storage) -> NoReturn:
        journal, core = Journal(storage), self._new_core()
        core.restore(await journal.load(), now=0)
        found = f"{counted(len(core.jobs.by_name), 'job')} and {counted(len(core.sessions), 'session')}"
        log.info("active, with %s from %s", found, storage.name, extra={"event": "active"})
        if core.used_bytes > core.limits.max_total_bytes:
            text = "the state holds %d bytes, past the limit of %d (--max-total-bytes): it is whole, but may not grow"
            log.warning(text, core.used_bytes, core.limits.max_total_bytes, extra={"event": "storage_trouble"})
        driver = self.driver = Driver(core, journal, self._drop_log, self._stop_on_fault)
        self.is_standby = False
        self._settled.set()
        try:
            await _run_until_one_raises(journal.keep_writing(), journal.keep_compacting(lambda: core.live_bytes))
        finally:
            self.driver, self.why_not = None, "its term has ended"
            driver.abandon()

    def _note_inactive(self, why: str, is_standby: bool) -> None:
        if why != self.why_not:
            log.warning("this server is not active: %s", why, extra={"event": "not_active"})
        self.why_not, self.is_standby = why, is_standby
        self._settled.set()


async def _run_until_one_raises(*coroutines: Coroutine[Any, Any, NoReturn]) -> NoReturn:
    tasks = [asyncio.create_task(each) for each in coroutines]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task.done()).result()
    finally:
        await _cancel(tasks)


async def _cancel(tasks: Iterable[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
