"""Runs the core on an event loop: gives it the time, and carries out its batches."""

from __future__ import annotations

import asyncio
import logging
import math
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Protocol

from rdzv.protocol.framing import Reply
from rendezvous.core import Batch, Core
from rendezvous.journal import Journal
from rendezvous.server.clock import AwakeClock
from rendezvous.server.complaints import Complaints

log = logging.getLogger("rendezvous")

_TICK_SECONDS_MAX = 0.1
_TICK_SECONDS_MIN = 0.002
_STALL_SECONDS_LOGGED = 1.0


class Connection(Protocol):
    """What the driver needs of a peer's connection, whatever it speaks."""

    def queue(self, request_id: int, reply: Reply) -> None: ...
    def write_queued(self) -> None: ...
    def hang_up(self) -> None: ...
    def stop_serving(self) -> None: ...
    def has_delivered_all(self) -> bool: ...
    def describe_peer(self) -> str: ...


class Driver:
    def __init__(self, core: Core, journal: Journal) -> None:
        self.core = core
        self.clock = AwakeClock()
        self.complaints = Complaints(log)
        self.connections: dict[int, Connection] = {}
        self._journal = journal
        self._loop = asyncio.get_running_loop()
        self._numbers = count(1)
        self._flush_scheduled = False
        self._after_flush: list[Callable[[], None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._stopped = False
        self.clock.catch_up()
        self._set_timer()

    def register(self, connection: Connection) -> int:
        number = next(self._numbers)
        self.connections[number] = connection
        self.core.connected(number, self.clock.now())
        return number

    def unregister(self, number: int) -> None:
        del self.connections[number]
        if not self._stopped:
            self.core.disconnected(number, self.clock.now())
            self.flush_soon()

    def flush_soon(self, then: Callable[[], None] | None = None) -> None:
        """All that one turn of the loop brought in goes out as one batch."""
        if then is not None:
            self._after_flush.append(then)
        if not self._flush_scheduled:
            self._flush_scheduled = True
            self._loop.call_soon(self._flush)

    async def stop(self) -> None:
        """Take no more requests, and hand what is pending to the connections."""
        self._stopped = True
        if self._timer is not None:
            self._timer.cancel()
        for connection in self.connections.values():
            connection.stop_serving()
        flushed = asyncio.Event()
        self.flush_soon(flushed.set)
        await flushed.wait()
        self.complaints.summarize()

    def _flush(self) -> None:
        self._flush_scheduled = False
        batch, after, self._after_flush = self.core.take_batch(), self._after_flush, []
        if self.core.next_deadline < self._timer_due and not self._stopped:
            self._set_timer()
        self._journal.commit(batch.changes, partial(self._deliver, batch, after))

    def _deliver(self, batch: Batch, after: list[Callable[[], None]]) -> None:
        connections = self.connections
        receivers: dict[Connection, None] = {}
        for number, request_id, reply in batch.sends:
            if (connection := connections.get(number)) is not None:
                connection.queue(request_id, reply)
                receivers[connection] = None
        for connection in receivers:
            connection.write_queued()
        for number, complaint in batch.hang_ups:
            if (connection := connections.get(number)) is not None:
                if complaint is not None:
                    self.complaints.add(f"dropped the connection from {connection.describe_peer()}: {complaint}")
                connection.hang_up()
        for text, level in batch.notices:
            log.log(level, "%s", text)
        for callback in after:
            callback()

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._account_for_stall()
        now = self.clock.now()
        delay = min(max(self.core.next_deadline - now, _TICK_SECONDS_MIN), _TICK_SECONDS_MAX)
        self.clock.expect_wake_up(delay)
        self._timer_due = min(now + delay, self.core.next_deadline)
        self._timer = self._loop.call_later(delay, self._tick)

    def _tick(self) -> None:
        self._account_for_stall()
        try:
            self.core.tick(self.clock.now())
        finally:
            self._set_timer()
            self.flush_soon()
        self.complaints.summarize_when_due()

    def _account_for_stall(self) -> None:
        if stall := self.clock.catch_up():
            self.core.stalled(stall, self.clock.now())
            if stall >= _STALL_SECONDS_LOGGED:
                log.warning("the server was paused or overloaded for %.1f s, which counts against no lease", stall)
