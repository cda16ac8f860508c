"""One connection in the native protocol."""

from __future__ import annotations

from functools import partial

from rdzv.protocol import tcpstore
from rdzv.protocol.endpoints import Endpoint
from rdzv.protocol.errors import Error, InvalidRequest, LimitError
from rdzv.protocol.framing import FrameReader, decode_request
from rendezvous.core.base.context import Replies
from rendezvous.core.base.requests import Reply
from rendezvous.server.connections.base import PeerConnection
from rendezvous.server.driver import Driver
from rendezvous.server.egress.outbox import Outbox, small_frames


class NativeConnection(PeerConnection):
    __slots__ = ("_outbox", "_reader", "_tcpstore_address")

    def __init__(self, driver: Driver, tcpstore_address: Endpoint | None) -> None:
        self._driver = driver
        self._tcpstore_address = tcpstore_address
        self._reader: FrameReader | None = None  # only while it holds something
        self._outbox: Outbox | None = None

    def connection_lost(self, exc: Exception | None) -> None:
        self._driver.unregister(self.number)
        self.serving = self._writable = False
        self._outbox = self._reader = None

    def data_received(self, data: bytes) -> None:
        if not self.serving:
            return
        if self._reader is None and self._reading and self._driver.take_short_read(self, data):
            return
        self._reader = self._reader or FrameReader()
        self._reader.feed(data)
        if self._reading:
            self._serve()

    def resume_writing(self) -> None:
        self._driver.core.progressed(self.number, self._driver.clock.now())
        super().resume_writing()

    def send(self, replies: Replies) -> None:
        if self._outbox is None:
            if self._writable and (frames := small_frames(replies)):
                self._transport.write(frames)
                return
            self._outbox = Outbox(self._claim_room, partial(self._driver.send_budgets.release, self))
        self._outbox.add(replies)
        self._write_from_outbox()

    def has_delivered_all(self) -> bool:
        return self._outbox is None and super().has_delivered_all()

    def _write_from_outbox(self) -> None:
        outbox, transport = self._outbox, self._transport
        while outbox and self._writable and not transport.is_closing() and (piece := outbox.take()):
            transport.write(piece)
        if not outbox:
            self._outbox = None
        elif self.serving:
            self._set_reading(False)

    def _claim_room(self, reply: Reply) -> bool:
        driver = self._driver
        return driver.send_budgets.claim(self, driver.core.job_of(self.number), reply, self._resume)

    def _resume(self) -> None:
        self._write_from_outbox()
        if self._outbox is None:
            super()._resume()

    def _serve_next(self, now: float) -> bool:
        driver, reader = self._driver, self._reader
        if reader is None:
            return False
        if driver.core.greeted(self.number):
            reader.max_bytes = driver.max_frame_bytes
        try:
            frame = reader.next_frame()
            if frame is None:
                driver.core.progressed(self.number, now)
                return False
            message = decode_request(frame, driver.max_items)
        except Error as error:
            self._refuse(error, reader, now)
            return False
        if not reader.has_more:
            self._reader = None
        self.serving = driver.core.receive(self.number, message, now)
        return self.serving and reader.has_more

    def _refuse(self, error: Error, reader: FrameReader, now: float) -> None:
        self.serving = False
        core = self._driver.core
        if core.greeted(self.number):
            named = LimitError(f"{error} (--max-frame-bytes)") if isinstance(error, LimitError) else error
            core.refuse(self.number, named, now)
        elif reader.starts_with(tcpstore.GREETING[:4]):
            self._driver.drop_log.add(f"{self.describe_peer()} is a PyTorch TCPStore client: {self._advice()}")
            self.hang_up()  # it would misread any refusal as a reply
        else:
            no_greeting = InvalidRequest("this port speaks the rdzv protocol, and that was no greeting in it")
            core.refuse(self.number, no_greeting, now)

    def _advice(self) -> str:
        if self._tcpstore_address is None:
            return "start the server with --tcpstore-port, and point the client at that port"
        return f"point it at port {self._tcpstore_address.port}"
