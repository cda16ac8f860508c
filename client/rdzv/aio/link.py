"""A session kept connected by one task and one timer, however many calls are waiting."""

from __future__ import annotations

import asyncio
import inspect
import math
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, cast

from rdzv.aio.timeouts import within
from rdzv.host import Address, literal_address, local_address, look_up
from rdzv.process_hooks import open_links
from rdzv.session.arguments import Duration, seconds
from rdzv.session.calls import Call, Operation, T
from rdzv.session.causes import CLOSED, CloseReason, process_exited
from rdzv.session.options import SessionOptions
from rdzv.session.session import Session
from rdzv.threads import start_reserve

_TIMER_SECONDS_MIN, _TIMER_SECONDS_MAX = 0.001, 3600.0
_CLOSE_UNSENT_BYTES_MAX = 16 * 1024  # with more unsent, the server is not reading and a close would wait for ever

_running_callbacks: set[asyncio.Task[None]] = set()


class Link:
    _loop: asyncio.AbstractEventLoop

    def __init__(self, options: SessionOptions) -> None:
        self.session = Session(options, self._run_callback, time.time() - time.monotonic())
        self._task: asyncio.Task[None] | None = None
        self._connection: _Connection | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._detached = False

    async def call(self, operation: Operation[T], timeout: Duration | None) -> T:
        session, loop = self.session, asyncio.get_running_loop()
        limit = session.options.timeout if timeout is None else seconds("timeout", timeout)
        if session.ended is not None:
            raise session.ended.copy()
        if self._task is None:
            self._loop = loop
            self._task = loop.create_task(self._stay_connected())
            start_reserve()
            open_links.add(self)
        elif loop is not self._loop:
            raise RuntimeError("this client belongs to the event loop of its first call: make one for each loop")

        done = loop.create_future()
        call = Call(operation, limit, time.monotonic(), partial(_resolve, done, None))
        self.start(call)
        try:
            await done
        except asyncio.CancelledError:
            self.abandon(call)
            raise
        return cast(T, call.result())

    def start(self, *calls: Call) -> None:
        for call in calls:
            self.session.submit(call, time.monotonic())
        self.flush()

    def abandon(self, call: Call) -> None:
        self.session.abandon(call)
        self.flush()

    async def close(self, reason: CloseReason = CLOSED) -> None:
        self._end(reason)
        await asyncio.sleep(0)  # the transport closes in the next turn of the loop

    def close_threadsafe(self, reason: CloseReason = CLOSED) -> None:
        if self._task is not None and self.session.ended is None:
            with suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(self._end, reason)

    def close_at_exit(self, uncaught: BaseException | None) -> None:
        if self._loop.is_running():
            self.close_threadsafe(process_exited(uncaught))
        else:
            with suppress(RuntimeError):
                self._end(process_exited(uncaught))

    def wait_closed(self, seconds: float) -> None:
        give_up_at = time.monotonic() + seconds
        while self in open_links and self._loop.is_running() and time.monotonic() < give_up_at:
            time.sleep(_TIMER_SECONDS_MIN)

    def detach(self) -> list[int]:
        self._detached = True
        self.session.detach()
        connection = self._connection and self._connection.transport.get_extra_info("socket")
        return [connection.fileno()] if connection else []

    def flush(self) -> None:
        """Call after each change to the session: writes its output, then resets the timer or stops the link."""
        session, connection = self.session, self._connection
        if self._detached or self._task is None:
            return
        if (output := session.take_output()) and connection and not connection.transport.is_closing():
            connection.transport.write(output)
        if session.ended is not None:
            self._stop()
        elif session.wake_at < self._timer_due:
            if self._timer is not None:
                self._timer.cancel()
            self._timer_due = session.wake_at
            delay = min(max(session.wake_at - time.monotonic(), _TIMER_SECONDS_MIN), _TIMER_SECONDS_MAX)
            self._timer = self._loop.call_later(delay, self._tick)

    def _end(self, reason: CloseReason) -> None:
        self.session.end(*reason)
        self.flush()

    def _stop(self) -> None:
        assert self._task is not None
        if self._timer is not None:
            self._timer.cancel()
        if self._connection is not None:
            self._connection.drop(None)
        else:
            self._task.cancel()
        open_links.discard(self)

    def _tick(self) -> None:
        self._timer_due = math.inf
        if self._detached:
            return
        try:
            self.session.tick(time.monotonic())
        except TimeoutError as error:
            if self._connection is not None:
                self._connection.drop(error)
        self.flush()

    async def _stay_connected(self) -> None:
        session = self.session
        try:
            while session.ended is None:
                try:
                    failure = await (await self._dial()).lost
                except OSError as error:
                    failure = error
                self._connection = None
                if session.ended is None:
                    delay = session.connection_lost(failure, time.monotonic())
                    self.flush()
                    await asyncio.sleep(delay)
        finally:  # `asyncio.run` cancels this task as it returns
            if session.ended is None:
                self._end(process_exited(None))

    async def _dial(self) -> _Connection:
        reconnect = self.session.reconnect
        reconnect.looking_up(time.monotonic())
        addresses = literal_address(reconnect.endpoint)
        *others, last = addresses or await within(
            reconnect.look_up_timeout, asyncio.wrap_future(look_up(reconnect.endpoint))
        )
        for address in others:
            with suppress(OSError):
                return await self._connect(address)
        return await self._connect(last)

    async def _connect(self, address: Address) -> _Connection:
        family, peer = address
        self.session.reconnect.connecting(time.monotonic())
        scope = f"%{peer[3]}" if len(peer) > 3 and peer[3] else ""
        connecting = self._loop.create_connection(partial(_Connection, self), peer[0] + scope, peer[1], family=family)
        transport, connection = await within(self.session.reconnect.connect_timeout, connecting)
        self._connection = connection
        try:
            own_address = local_address(transport.get_extra_info("sockname") or peer, peer)
        except OSError as error:
            connection.drop(error)
        else:
            if self.session.ended is None:
                self.session.connection_made(own_address, time.monotonic())
                connection.start()
            self.flush()
        return connection

    def _run_callback(self, callback: Callable[[Any], object], argument: object) -> None:
        task = self._loop.create_task(_call_and_await(callback, argument))
        _running_callbacks.add(task)
        task.add_done_callback(_running_callbacks.discard)


class _Connection(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self, link: Link) -> None:
        self._link = link
        self._early: list[bytes] | None = []  # bytes that come before our greeting, as from another kind of server
        self.lost: asyncio.Future[OSError | None] = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def start(self) -> None:
        early, self._early = self._early or (), None
        for data in early:
            self.data_received(data)

    def data_received(self, data: bytes) -> None:
        if self._early is not None:
            self._early.append(data)
            return
        try:
            self._link.session.receive(data, time.monotonic())
        except ConnectionError as error:
            self.drop(error)
        self._link.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        _resolve(self.lost, exc if isinstance(exc, OSError) else None)

    def drop(self, error: OSError | None) -> None:
        """Close the connection. Without an error, buffered output is still sent."""
        if error is None and self.transport.get_write_buffer_size() < _CLOSE_UNSENT_BYTES_MAX:
            self.transport.close()
        else:
            self.transport.abort()
        _resolve(self.lost, error)


def _resolve(future: asyncio.Future[Any], result: object) -> None:
    if not future.done():
        future.set_result(result)


async def _call_and_await(callback: Callable[[Any], object], argument: object) -> None:
    if inspect.isawaitable(result := callback(argument)):
        await result
