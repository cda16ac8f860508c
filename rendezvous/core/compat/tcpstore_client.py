"""A TCPStore client on the server's own port.

It never sends a request twice, so no reply is kept for it. Its replies go out in the order in which they arise.
"""

from __future__ import annotations

from rdzv.protocol.errors import InvalidRequest, LimitError
from rdzv.protocol.tcpstore import WAIT_CANCELLED, WAITS_MAX, Command, decode_key
from rendezvous.core.base.requests import Reply
from rendezvous.core.compat.tcpstore import TcpStore
from rendezvous.core.kv.service import KeyValueService
from rendezvous.core.sessions.session import LaneRequest, Session

_WAIT_CANCELLED = Reply("ok", WAIT_CANCELLED)


class _ReusedRequest(LaneRequest):
    """One object serves for each request in turn, since nothing is kept of the last."""

    __slots__ = ()

    def answer(self, reply: Reply) -> None:
        self.wait = None
        if reply.payload:
            self.session.send(reply)

    commit = answer


class TcpStoreClient:
    __slots__ = ("_request", "_session", "_store")

    def __init__(self, session: Session, kv: KeyValueService) -> None:
        self._session = session
        self._store = TcpStore.of(kv)
        self._request = session.lanes[0] = _ReusedRequest(session, 0, 0)

    def serve(self, command: Command) -> None:
        session = self._session
        session.heard_at = session.context.now
        if session.connection is None:
            raise InvalidRequest("an operator has dropped the job")
        name, raw_keys, values, number = command
        keys = [decode_key(raw_keys[0])] if len(raw_keys) == 1 else list(map(decode_key, raw_keys))
        if name == "cancel_wait":
            self._cancel_waits()
        elif self._request.wait is None:
            self._store.serve(self._request, name, keys, values, number)
        else:
            self._serve_beside_waits(name, keys, values, number)

    def _cancel_waits(self) -> None:
        for request in self._session.parked():
            request.abandon()
            request.listening = True
        self._request.answer(_WAIT_CANCELLED)

    def _serve_beside_waits(self, name: str, keys: list[str], values: list[bytes], number: int) -> None:
        lanes = self._session.lanes
        request = next((request for request in lanes.values() if request.wait is None), None)
        if request is None:
            request = lanes[len(lanes)] = _ReusedRequest(self._session, 0, len(lanes))
        self._store.serve(request, name, keys, values, number)
        if len(self._session.parked()) > WAITS_MAX:
            raise LimitError(f"a TCPStore connection may have at most {WAITS_MAX} waits at once")
