"""The server's own TCPStore port. Each connection is a session of one job, for as long as it lasts."""

from __future__ import annotations

import asyncio
import os
from collections import deque
from collections.abc import Hashable
from itertools import count

from rdzv.protocol.errors import Error, InvalidRequest, error_from_wire
from rdzv.protocol.framing import Reply
from rdzv.protocol.messages import JOB_STORE
from rdzv.protocol.tcpstore import Command
from rendezvous.server.driver import Driver
from rendezvous.server.system import describe_peer, has_delivered
from rendezvous.server.tcpstore import TcpStoreConnection

JOB = "tcpstore"
_NATIVE_GREETING_START = b"\x00\x00"


class TcpStorePortConnection(TcpStoreConnection):
    def __init__(self, driver: Driver) -> None:
        super().__init__(driver.core.limits.tcpstore_bounds)
        self._driver = driver
        self._request_ids = count(1)
        self._lanes: dict[Hashable, int] = {}  # by request id
        self._free_lanes: list[int] = []
        self._replies: deque[tuple[int, Reply]] = deque()
        self._first_bytes = b""
        self._serving = True

    # From the transport

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.number = self._driver.register(self)

    def data_received(self, data: bytes) -> None:
        if self._serving:
            self._first_bytes = self._first_bytes or data[: len(_NATIVE_GREETING_START)]
            super().data_received(data)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._driver.unsent.blocked(self)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._driver.unsent.unblocked(self)

    # From the TCPStore connection

    def validated(self) -> None:
        self._driver.core.admit(self.number, JOB, os.urandom(16), self._driver.clock.now())

    def carry(self, command: Command) -> Hashable:
        request_id = next(self._request_ids)
        lane = self._lanes[request_id] = self._free_lanes.pop() if self._free_lanes else len(self._lanes)
        self._send([request_id, lane, "tcpstore", [JOB_STORE, *command]])
        return request_id

    def abandon(self, ticket: Hashable) -> None:
        self._free_lanes.append(lane := self._lanes.pop(ticket))
        self._send([ticket, lane, "cancel", []])

    def refused(self, error: Error) -> None:
        if self._first_bytes == _NATIVE_GREETING_START:
            error = InvalidRequest("that is the server's TCPStore port: an rdzv client needs its --port")
            self.transport.write(b"".join(Reply("refused", error.to_wire()).frame(0)))
        self._driver.complaints.add(f"dropped the TCPStore connection from {self.describe_peer()}: {error}")

    def finished(self) -> None:
        if self._driver.core.greeted(self.number):
            self._send([0, 0, "bye", [None, ""]])
        self._driver.unregister(self.number)

    # From the driver

    def queue(self, request_id: int, reply: Reply) -> None:
        self._replies.append((request_id, reply))

    def write_queued(self) -> None:
        while self._replies:
            request_id, reply = self._replies.popleft()
            if request_id in self._lanes:
                self._free_lanes.append(self._lanes.pop(request_id))
                self.answered(request_id, reply.payload if reply.kind == "ok" else error_from_wire(reply.payload))

    def hang_up(self) -> None:
        self.close()

    def stop_serving(self) -> None:
        self._serving = False

    def has_delivered_all(self) -> bool:
        return has_delivered(self.transport)

    def describe_peer(self) -> str:
        return describe_peer(self.transport)

    def _send(self, message: list[object]) -> None:
        if self._serving:
            self._driver.core.receive(self.number, message, self._driver.clock.now())
            self._driver.flush_soon()
