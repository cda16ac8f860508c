"""The server's own TCPStore port. Each connection is a session of one job, for as long as it lasts.

The protocol has no error reply, so any error closes the connection.
"""

from __future__ import annotations

import asyncio
import os
from functools import partial

from rdzv.local_users import describe_stranger, is_own, user_of
from rdzv.protocol.errors import Error, InvalidRequest, error_from_wire
from rdzv.protocol.framing import reply_frame
from rdzv.protocol.tcpstore import CommandReader
from rendezvous.core.base.context import Replies
from rendezvous.core.compat.tcpstore import TcpStoreClient
from rendezvous.server.connections.base import PeerConnection
from rendezvous.server.driver import Driver

JOB = "tcpstore"
_NATIVE_GREETING_START = b"\x00\x00"
_WRONG_PORT = InvalidRequest("that is the server's TCPStore port: an rdzv client needs its --port")


class TcpStorePortConnection(PeerConnection):
    __slots__ = ("_client", "_is_lost", "_reader")

    def __init__(self, driver: Driver, reader_type: type[CommandReader] = CommandReader) -> None:
        self._driver = driver
        self._reader = reader_type(driver.tcpstore_bounds)
        self._client: TcpStoreClient | None = None
        self._is_lost = False

    def connection_lost(self, exc: Exception | None) -> None:
        """A client gets no reply to a write and may close straight after it, so unread commands are still served."""
        self._is_lost = True
        self._serve_rest()

    def data_received(self, data: bytes) -> None:
        if self.serving:
            self._reader.feed(data)
            if self._reading:
                self._serve()

    def send(self, replies: Replies) -> None:
        data = []
        for _, reply in replies:
            if reply.kind == "ok":
                data.append(reply.payload)
            elif reply.kind == "error":
                self._refuse(error_from_wire(reply.payload))
                break
        if not self._is_lost:
            self._transport.write(b"".join(data))

    def _serve_next(self, now: float) -> bool:
        try:
            if (command := self._reader.next_command()) is None:
                return False
            if self._client is None:
                opened = self._driver.core.open_tcpstore(self.number, JOB, os.urandom(16), now)
                if isinstance(opened, Error):
                    raise opened
                self._client = opened
            else:
                self._driver.core.receive_command(self._client, command, now)
        except Error as error:
            self._refuse(error)
            return False
        return self._reader.has_more

    def _serve_rest(self) -> None:
        driver = self._driver
        self._waiting_for_turn = False
        if self.serving:
            self._serve()
        if self._waiting_for_turn:
            return
        self.serving = False
        if self._client is not None:
            driver.core.receive(self.number, [0, 0, "bye", [None, ""]], driver.clock.now())
        driver.unregister(self.number)

    def _resume(self) -> None:
        if not self._is_lost:
            super()._resume()
        elif self.number in self._driver.connections:
            self._serve_rest()

    def _refuse(self, error: Error) -> None:
        self.serving = False
        if self._client is None and self._reader.starts_with(_NATIVE_GREETING_START):
            error = _WRONG_PORT
            self._transport.write(reply_frame(0, "refused", error.to_wire()))
        self._driver.drop_log.add(f"dropped the TCPStore connection from {self.describe_peer()}: {error}")
        self._driver.flush_soon(partial(self._driver.hang_up_after_replies, self))


class OwnUsersConnection(TcpStorePortConnection):
    """For a port on loopback that only the server's user may use."""

    __slots__ = ()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        if not is_own(user := user_of(transport)):
            if user is not None:  # Else it may only have looked whether the port is open.
                self._driver.drop_log.add(f"the TCPStore port refused {describe_stranger(user)}")
            self.hang_up()
