"""Runs the core on an event loop: gives it the time, and carries out its batches."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count

from rdzv.aio.timeouts import within
from rendezvous.core.base.context import Batch
from rendezvous.core.base.requests import PONG
from rendezvous.core.core import Core
from rendezvous.journal import Journal
from rendezvous.server.drop_log import DropLog
from rendezvous.server.egress.budget import SendBudgets
from rendezvous.server.egress.fan_out import FanOut, HeldWelcomes
from rendezvous.server.peer import Peer
from rendezvous.server.short_reads import ShortReads

log = logging.getLogger("rendezvous")

_TICK_SECONDS_MAX = 0.1
_TICK_SECONDS_MIN = 0.002
_STALL_SECONDS_LOGGED = 1.0
_SLOW_COMMIT_SECONDS = 0.25
_BACKLOG_BYTES_MAX = 16 * 2**20
_DRAIN_SECONDS = 5.0
_DRAIN_CHECK_SECONDS = 0.005
_LATENESS_ALLOWED_SECONDS = 0.1


class AwakeClock:
    """Monotonic time, less the time in which the server was paused or too busy to listen.

    The driver says when it expects to wake. If it wakes later, the delay is left out, so it counts against no lease.
    """

    def __init__(self) -> None:
        self._skipped = self._stops_at = time.monotonic()

    def now(self) -> float:
        real = time.monotonic()
        return (real if real < self._stops_at else self._stops_at) - self._skipped

    def catch_up(self) -> float:
        """Run again from here. Returns how long the clock has stood still."""
        stall = max(time.monotonic() - self._stops_at, 0.0)
        self._skipped += stall
        self._stops_at += stall
        return stall

    def expect_wake_up(self, delay: float) -> None:
        self._stops_at = max(self._stops_at, time.monotonic() + delay + _LATENESS_ALLOWED_SECONDS)


class Driver:
    def __init__(
        self, core: Core, journal: Journal | None, drop_log: DropLog, on_fault: Callable[[Exception], None]
    ) -> None:
        """`on_fault` is called if a batch cannot be trusted or carried out. The driver has then stopped for good."""
        self.core = core
        self.clock = AwakeClock()
        self.drop_log = drop_log
        self.send_budgets = SendBudgets(core.limits.max_job_unsent_bytes, core.limits.stall_seconds, self.clock.now)
        self.connections: dict[int, Peer] = {}
        self.max_frame_bytes = core.limits.max_frame_bytes
        self.max_items = max(core.limits.max_request_keys, core.limits.max_job_members + 1)
        self.tcpstore_bounds = core.limits.tcpstore_bounds
        self.is_congested = False  # the journal is behind, so a peer's requests must be stored before more are read
        self._journal = journal
        self._on_fault = on_fault
        self._loop = asyncio.get_running_loop()
        self._commits_began_at: deque[float] = deque()
        self._numbers = count(1)
        self._flush_scheduled = False
        self._short_reads = ShortReads()
        self._fan_out = FanOut(self.connections)
        self._welcomes = HeldWelcomes()
        self._after_flush: list[Callable[[], None]] = []
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._stopped = self._abandoned = False
        self.clock.catch_up()
        self._set_timer()

    def register(self, connection: Peer) -> int:
        number = next(self._numbers)
        self.connections[number] = connection
        if self._stopped:  # it was accepted in the last turn of this driver
            self._loop.call_soon(connection.hang_up)
        else:
            self.core.connected(number, self.clock.now())
        return number

    def unregister(self, number: int) -> None:
        connection = self.connections.pop(number)
        self.send_budgets.unblocked(connection)
        self.send_budgets.release(connection)
        if not self._stopped:
            self.core.disconnected(number, self.begin_serving())

    def begin_serving(self) -> float:
        """Call before a peer's requests go to the core. Returns the time."""
        if not self._flush_scheduled:
            self.flush_soon()
        if self._short_reads.firsts:
            self._short_reads.serve(self.core, self.clock.now())
        return self.clock.now()

    def take_short_read(self, connection: Peer, data: bytes) -> bool:
        """Queue a read, to be served before anything else reaches the core. Returns False if it is not short."""
        if not self._flush_scheduled:
            self.flush_soon()
        return not self.is_congested and self._short_reads.take(connection, data)

    def flush_soon(self, then: Callable[[], None] | None = None) -> None:
        """All that one turn of the loop brought in goes out as one batch."""
        if then is not None:
            self._after_flush.append(then)
        if not self._flush_scheduled:
            self._flush_scheduled = True
            if self._journal is not None:
                self.is_congested = self._journal.backlog_bytes > _BACKLOG_BYTES_MAX or self._commit_is_slow()
            self._loop.call_soon(self._flush)

    def hang_up_after_replies(self, connection: Peer) -> None:
        self._fan_out.flush([connection.number])
        connection.hang_up()

    async def stop(self) -> None:
        """Take no more requests, deliver what is pending, and close every connection."""
        self._stop_serving()
        flushed = asyncio.Event()
        self.flush_soon(flushed.set)
        give_up_at = time.monotonic() + _DRAIN_SECONDS
        with suppress(TimeoutError):
            await within(_DRAIN_SECONDS, flushed.wait())
        while self.connections:
            self._fan_out.flush(self.connections)
            out_of_time = time.monotonic() > give_up_at
            for connection in list(self.connections.values()):
                if out_of_time or connection.has_delivered_all():
                    connection.hang_up()
            await asyncio.sleep(_DRAIN_CHECK_SECONDS)  # the kernel has no event for "all acknowledged"

    def abandon(self) -> None:
        """The journal is lost or the core is broken, so what is pending must never be delivered."""
        self._abandoned = True
        self._loop.call_soon(self.core.free)  # A step may be under way.
        self._stop_serving()
        for connection in list(self.connections.values()):
            connection.hang_up()

    def _stop_serving(self) -> None:
        self._stopped = True
        if self._timer is not None:
            self._timer.cancel()
        for connection in self.connections.values():
            connection.stop_serving()

    def _flush(self) -> None:
        try:
            self._process_batch()
        except Exception as fault:
            self._fail(fault)

    def _fail(self, fault: Exception) -> None:
        if not self._abandoned:
            self.abandon()
            self._on_fault(fault)

    def _process_batch(self) -> None:
        if self._short_reads.firsts:
            self._short_reads.serve(self.core, self.clock.now())
        self._flush_scheduled = False
        if self._abandoned:
            return
        batch, callbacks, self._after_flush = self.core.take_batch(), self._after_flush, []
        if self.core.next_deadline < self._timer_due and not self._stopped:
            self._set_timer()
        if self._journal is None:
            self._deliver(batch, callbacks)
            return
        self._commits_began_at.append(time.monotonic())
        acknowledges = any(reply is not PONG for replies in batch.sends.values() for _, reply in replies)
        self._journal.commit(batch.changes, acknowledges, partial(self._committed, batch, callbacks))

    def _committed(self, batch: Batch, callbacks: list[Callable[[], None]]) -> None:
        self._commits_began_at.popleft()
        try:
            self._deliver(batch, callbacks)
        except Exception as fault:
            self._fail(fault)

    def _deliver(self, batch: Batch, callbacks: list[Callable[[], None]]) -> None:
        self._welcomes.rearrange(batch, self.clock.now())
        self._fan_out.send(batch.sends)
        for number, fault in batch.hang_ups:
            if (connection := self.connections.get(number)) is not None:
                if fault is not None:
                    self.drop_log.add(f"dropped the connection from {connection.describe_peer()}: {fault}")
                self.hang_up_after_replies(connection)
        for text, level, event, job in batch.log_lines:
            log.log(level, "%s", text, extra={"event": event, "job": job})
        for callback in callbacks:
            callback()

    def _set_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._commit_is_slow():  # clients hear nothing meanwhile, so that time must count against no lease
            self._timer_due, self._timer = -math.inf, self._loop.call_later(_TICK_SECONDS_MAX, self._set_timer)
            return
        self._account_for_stall()
        now = self.clock.now()
        delay = min(max(self.core.next_deadline - now, _TICK_SECONDS_MIN), _TICK_SECONDS_MAX)
        self.clock.expect_wake_up(delay)
        self._timer_due = min(now + delay, self.core.next_deadline)
        self._timer = self._loop.call_later(delay, self._tick)

    def _tick(self) -> None:
        self._account_for_stall()
        try:
            self._check_blocked_readers()
            self.core.tick(self.begin_serving())
        finally:
            self._set_timer()
        self.drop_log.summarize_when_due()

    def _check_blocked_readers(self) -> None:
        for connection in self.send_budgets.stalled():
            self.drop_log.add(f"dropped the connection from {connection.describe_peer()}: it takes no replies")
            self.send_budgets.unblocked(connection)
            connection.hang_up()
        for connection in self.send_budgets.waiting():  # they are not being read, so their heartbeats cannot count
            self.core.progressed(connection.number, self.clock.now())

    def _commit_is_slow(self) -> bool:
        began_at = self._commits_began_at
        return bool(began_at) and time.monotonic() - began_at[0] > _SLOW_COMMIT_SECONDS

    def _account_for_stall(self) -> None:
        if stall := self.clock.catch_up():
            self.core.stalled(stall, self.clock.now())
            if stall >= _STALL_SECONDS_LOGGED:
                text = "the server was paused or held up for %.1f s, which counts against no lease"
                log.warning(text, stall, extra={"event": "stalled"})
