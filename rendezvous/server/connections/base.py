"""What both protocols share: each connection gets a bounded turn, and is read only while it takes replies."""

from __future__ import annotations

import asyncio
import time
from typing import cast

from rdzv.protocol.framing import reply_frame
from rendezvous.core.base.context import Replies
from rendezvous.server.driver import Driver
from rendezvous.server.peer import REPLY_BYTES_A_TURN, describe_peer, has_delivered

_REQUESTS_A_TURN = 256
_SECONDS_A_TURN = 0.005


class PeerConnection(asyncio.Protocol):
    __slots__ = ("_driver", "_reading", "_transport", "_waiting_for_turn", "_writable", "number", "serving")

    _driver: Driver
    _transport: asyncio.Transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]
        self._transport.set_write_buffer_limits(0)
        self.serving = self._reading = self._writable = True
        self._waiting_for_turn = False
        self.number = self._driver.register(self)

    def pause_writing(self) -> None:
        self._writable = False
        self._driver.send_budgets.blocked(self)
        if self.serving:
            self._set_reading(False)

    def resume_writing(self) -> None:
        self._writable = True
        self._driver.send_budgets.unblocked(self)
        self._driver.flush_soon(self._resume)

    def send(self, replies: Replies) -> None:
        raise NotImplementedError

    def hang_up(self) -> None:
        self.serving = False
        if self._writable:
            self._transport.close()
        else:  # a close would wait for a reader that has stalled
            self._transport.abort()

    def stop_serving(self) -> None:
        self.serving = False
        self._set_reading(True)  # closing a socket with unread input would reset it

    def has_delivered_all(self) -> bool:
        return has_delivered(self._transport)

    def describe_peer(self) -> str:
        return describe_peer(self._transport)

    def _serve_next(self, now: float) -> bool:
        """Serve one request, if a whole one has come. Returns whether there may be another."""
        raise NotImplementedError

    def _serve(self) -> None:
        driver = self._driver
        now, batch = driver.begin_serving(), driver.core.batch
        reply_bytes_max = batch.reply_bytes + REPLY_BYTES_A_TURN
        served, ends_at, has_just_waited = 0, 0.0, not self._reading
        while has_more := self._serve_next(now):
            served += 1
            if served == _REQUESTS_A_TURN or batch.reply_bytes > reply_bytes_max:
                break
            if served == 2:  # most turns end sooner, and so never read the clock
                ends_at = time.monotonic() + _SECONDS_A_TURN
            elif served > 2 and time.monotonic() > ends_at:
                break
        if not self.serving:
            return
        if has_more or batch.reply_bytes > reply_bytes_max or (driver.is_congested and not has_just_waited):
            self.wait_for_turn()
        elif not self._reading:
            self._set_reading(True)

    def wait_for_turn(self) -> None:
        self._set_reading(False)
        self._waiting_for_turn = True
        self._driver.flush_soon(self._take_turn)

    def _take_turn(self) -> None:
        self._waiting_for_turn = False
        self._resume()

    def _resume(self) -> None:
        if self.serving and self._writable and not (self._reading or self._waiting_for_turn):
            self._serve()

    def _set_reading(self, reading: bool) -> None:
        if reading != self._reading and not self._transport.is_closing():
            self._reading = reading
            if reading:
                self._transport.resume_reading()
            else:
                self._transport.pause_reading()


class InactiveConnection(asyncio.Protocol):
    """Says why, which sends a client on to its next endpoint. A TCPStore client can be told nothing."""

    def __init__(self, why_not: str | None, greeting_seconds: float) -> None:
        self._why_not = why_not
        self._greeting_seconds = greeting_seconds

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._deadline = asyncio.get_running_loop().call_later(self._greeting_seconds, self._transport.abort)

    def data_received(self, data: bytes) -> None:
        """It answers only after a read, since closing with unread input would reset the socket and lose the answer."""
        if self._why_not is not None:
            self._transport.write(reply_frame(0, "inactive", self._why_not))
        self._transport.close()

    def connection_lost(self, exc: Exception | None) -> None:
        self._deadline.cancel()
