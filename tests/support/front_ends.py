"""Most behaviour is checked through both front ends, by giving the blocking one a face of coroutines."""

import asyncio
import inspect

import rdzv
import rdzv.aio
from tests.support.waiting import PATIENCE, in_background


class Threaded:
    def __init__(self, blocking):
        self._blocking = blocking

    def __getattr__(self, name):
        attribute = getattr(self._blocking, name)
        if not inspect.ismethod(attribute) or name in ("env", "on_failure", "on_waiting"):
            return _wrapped(attribute)
        return lambda *args, **kwargs: _on_thread(attribute, *args, **kwargs)

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exc_info):
        await _on_thread(self._blocking.__exit__, *exc_info)


def _wrapped(value):
    return Threaded(value) if isinstance(value, (rdzv.Group, rdzv.Store)) else value


async def _on_thread(function, *args, **kwargs):
    return _wrapped(await asyncio.wrap_future(in_background(function, *args, **kwargs)))


class Client:
    def __init__(self, blocking):
        self._blocking = blocking
        self._groups, self._stores = [], []

    def store(self, job="job", **options):
        options.setdefault("timeout", PATIENCE)
        self._stores.append(Threaded(rdzv.Store(job, **options)) if self._blocking else rdzv.aio.Store(job, **options))
        return self._stores[-1]

    async def join(self, job="job", **options):
        options.setdefault("timeout", PATIENCE)
        group = await (_on_thread(rdzv.join, job, **options) if self._blocking else rdzv.aio.join(job, **options))
        self._groups.append(group)
        return group

    async def group(self, count, job="job", **options):
        options.setdefault("size", count)
        return await asyncio.gather(*(self.join(job, name=f"m{index}", **options) for index in range(count)))

    async def end(self):
        await asyncio.gather(*(store.close() for store in self._stores), *(group.leave() for group in self._groups))
