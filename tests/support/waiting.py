"""Waiting on conditions, and running members side by side."""

import asyncio
import threading
import time
from concurrent.futures import Future

import rdzv
import rdzv.aio

PATIENCE = 60


def wait_until(condition, patience=PATIENCE, pause=0.005):
    give_up_at = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < give_up_at, "the condition never came true"
        time.sleep(pause)
    return result


async def until(condition):
    return await asyncio.to_thread(wait_until, condition)


def in_background(function, *args, **kwargs):
    future = Future()

    def run():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def on_each(items, function):
    return [future.result(PATIENCE) for future in [in_background(function, item) for item in items]]


def join_all(count, job="job", **options):
    """Blocking groups, by rank."""
    options = {"size": count, "timeout": PATIENCE} | options
    return on_each(range(count), lambda index: rdzv.join(job, name=f"m{index}", **options))


async def join_all_aio(count, job="job", **options):
    options = {"size": count, "timeout": PATIENCE} | options
    return await asyncio.gather(*(rdzv.aio.join(job, name=f"m{index}", **options) for index in range(count)))


def peek(server, look):
    """`look(core)`, run on the embedded server's own thread."""

    async def run():
        return look(server.server.core)

    return asyncio.run_coroutine_threadsafe(run(), server._thread.loop).result(PATIENCE)


def parked(server):
    """How many requests are waiting in the server with someone listening."""
    return peek(server, lambda core: sum(r.listening for s in core.sessions.values() for r in s.parked()))
