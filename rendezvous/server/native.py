"""One connection that speaks the native protocol.

Back-pressure runs through here. A peer is read only while its replies are being taken, and only so many of its
requests are served in one turn of the loop, so it can cost the others neither memory nor much time.
"""

from __future__ import annotations

import asyncio
import time
from collections import deque
from typing import cast

from rdzv.protocol import tcpstore
from rdzv.protocol.endpoints import Endpoint
from rdzv.protocol.errors import Error, InvalidRequest, LimitError
from rdzv.protocol.framing import FrameReader, Reply, decode_request
from rendezvous.server.driver import Driver
from rendezvous.server.system import describe_peer, has_delivered
from rendezvous.server.unsent import LARGE_BYTES

_REQUESTS_A_TURN = 256
_SECONDS_A_TURN = 0.005
_REPLY_BYTES_A_TURN = 256 * 1024
_WRITE_BYTES = 64 * 1024  # a transport may copy what it cannot send at once, so large replies go in slices
_NOTHING = memoryview(b"")


class NativeConnection(asyncio.Protocol):
    __slots__ = (
        "_driver",
        "_outbox",
        "_reader",
        "_reading",
        "_serving",
        "_tcpstore_address",
        "_transport",
        "_unwritten",
        "_waiting_for_turn",
        "_writable",
        "number",
    )

    def __init__(self, driver: Driver, tcpstore_address: Endpoint | None) -> None:
        self._tcpstore_address = tcpstore_address
        self._driver = driver
        self._reader = FrameReader()
        self._outbox: deque[tuple[int, Reply]] = deque()
        self._unwritten = _NOTHING
        self._serving = self._reading = self._writable = True
        self._waiting_for_turn = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._transport.set_write_buffer_limits(high=0)
        self.number = self._driver.register(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._serving = self._writable = False
        self._outbox.clear()
        self._driver.unregister(self.number)

    def data_received(self, data: bytes) -> None:
        if self._serving:
            self._reader.feed(data)
            if self._reading:
                self._serve()

    def pause_writing(self) -> None:
        self._writable = False
        self._driver.unsent.blocked(self)

    def resume_writing(self) -> None:
        self._writable = True
        self._driver.unsent.unblocked(self)
        self._driver.core.progressed(self.number, self._driver.clock.now())
        self._driver.flush_soon(self._carry_on)

    def queue(self, request_id: int, reply: Reply) -> None:
        self._outbox.append((request_id, reply))

    def write_queued(self) -> None:
        outbox, transport = self._outbox, self._transport
        while self._writable and (outbox or self._unwritten) and not transport.is_closing():
            if self._unwritten:
                piece, self._unwritten = (
                    self._unwritten[:_WRITE_BYTES],
                    self._unwritten[_WRITE_BYTES:] or _NOTHING,
                )
                transport.write(piece)
                if not self._unwritten:
                    self._driver.unsent.release(self)
                continue
            pieces, size = [], 0
            while outbox and size < _WRITE_BYTES and not self._unwritten:
                request_id, reply = outbox[0]
                if reply.size > LARGE_BYTES and not self._claim_room(reply):
                    break
                outbox.popleft()
                start, rest = reply.frame(request_id)
                pieces.append(start)
                size += len(start)
                if rest:
                    self._unwritten = memoryview(rest)
                elif reply.size > LARGE_BYTES:
                    self._driver.unsent.release(self)
            if not pieces:
                break
            transport.write(b"".join(pieces))
        if (outbox or not self._writable) and self._serving:
            self._set_reading(False)

    def hang_up(self) -> None:
        self._serving = False
        if self._writable:
            self._transport.close()
        else:  # a close would wait for a reader that has stalled
            self._transport.abort()

    def stop_serving(self) -> None:
        self._serving = False
        self._set_reading(True)  # closing a socket with unread input would reset it

    def has_delivered_all(self) -> bool:
        return not self._outbox and not self._unwritten and has_delivered(self._transport)

    def describe_peer(self) -> str:
        return describe_peer(self._transport)

    def _claim_room(self, reply: Reply) -> bool:
        driver = self._driver
        return driver.unsent.claim(self, driver.core.job_of(self.number), reply, self._carry_on)

    def _serve(self) -> None:
        driver, reader, number = self._driver, self._reader, self.number
        core, now = driver.core, driver.clock.now()
        limits = core.limits
        max_items = max(limits.max_request_keys, limits.max_job_members + 1)
        reply_bytes_max = core.pending_reply_bytes + _REPLY_BYTES_A_TURN
        turn_ends_at = time.monotonic() + _SECONDS_A_TURN
        driver.flush_soon()
        try:
            for served in range(_REQUESTS_A_TURN):
                frame = reader.next_frame()
                if frame is None:
                    if not served:
                        core.progressed(number, now)
                    elif driver.is_congested:
                        break
                    self._set_reading(True)
                    return
                core.receive(number, decode_request(frame, max_items), now)
                if not core.greeted(number):  # it was refused, or said goodbye
                    self._serving = False
                    return
                reader.max_bytes = limits.max_frame_bytes
                if core.pending_reply_bytes > reply_bytes_max or time.monotonic() > turn_ends_at:
                    break
        except Error as error:
            self._serving = False
            if not core.greeted(number) and reader.starts_with(tcpstore.GREETING[:4]):
                advice = f"{self.describe_peer()} is a PyTorch TCPStore client: {self._tcpstore_advice()}"
                driver.complaints.add(advice)
                self.hang_up()  # it would take any word of ours for a reply
            else:
                core.refuse(number, self._explain(error), now)
            return
        self._set_reading(False)
        self._waiting_for_turn = True
        driver.flush_soon(self._take_turn)

    def _tcpstore_advice(self) -> str:
        if self._tcpstore_address is None:
            return "start the server with --tcpstore-port, and point the client at that port"
        return f"point it at port {self._tcpstore_address.port}, not {self._transport.get_extra_info('sockname')[1]}"

    def _explain(self, error: Error) -> Error:
        if not self._driver.core.greeted(self.number):
            return InvalidRequest("this port speaks the rdzv protocol, and that was no greeting in it")
        return LimitError(f"{error} (--max-frame-bytes)") if isinstance(error, LimitError) else error

    def _take_turn(self) -> None:
        self._waiting_for_turn = False
        self._carry_on()

    def _carry_on(self) -> None:
        self.write_queued()
        if self._serving and self._writable and not (self._reading or self._waiting_for_turn or self._outbox):
            self._serve()

    def _set_reading(self, reading: bool) -> None:
        if reading != self._reading and not self._transport.is_closing():
            self._reading = reading
            if reading:
                self._transport.resume_reading()
            else:
                self._transport.pause_reading()
