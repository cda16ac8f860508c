"""A TCPStore client on the server's own port.

It never sends a request twice, so no reply is kept for it. Its replies go out in the order in which they arise.
"""

from __future__ import annotations

from rdzv.protocol.errors import Error, InvalidRequest, LimitError
from rdzv.protocol.framing import Reply
from rdzv.protocol.tcpstore import WAIT_CANCELLED, WAITS_MAX, Command
from rendezvous.core.sessions import Request, Session

_WAIT_CANCELLED = Reply("ok", WAIT_CANCELLED)


class _Slot(Request):
    """Serves as one request after another."""

    __slots__ = ()

    def answer(self, reply: Reply) -> None:
        self.wait = None
        if reply.payload:
            self.session.send(reply)

    commit = answer


class StockClient:
    __slots__ = ("_session", "_slot", "_store")

    def __init__(self, session: Session) -> None:
        self._session = session
        self._store = session.job.store.tcpstore
        self._slot = session.lanes[0] = _Slot(session, 0, 0)

    def obey(self, command: Command, now: float) -> None:
        """After an `Error`, the connection must be closed: the protocol has no other way to report one."""
        context, slot = self._session.context, self._slot
        self._session.heard_at = context.now = now
        if self._session.connection is None:
            raise InvalidRequest("an operator has dropped the job")
        try:
            if command[0] == "cancel_wait":
                self._cancel_waits()
            elif slot.wait is None:
                self._store.serve(slot, command)
            else:
                self._obey_beside_waits(command)
        except Exception as error:
            if not isinstance(error, Error):
                context.fault = context.fault or error
            raise

    def _cancel_waits(self) -> None:
        for request in self._session.parked():
            request.abandon()
            request.listening = True
        self._slot.answer(_WAIT_CANCELLED)

    def _obey_beside_waits(self, command: Command) -> None:
        lanes = self._session.lanes
        slot = next((slot for slot in lanes.values() if slot.wait is None), None)
        if slot is None:
            slot = lanes[len(lanes)] = _Slot(self._session, 0, len(lanes))
        self._store.serve(slot, command)
        if len(self._session.parked()) > WAITS_MAX:
            raise LimitError(f"a TCPStore connection may have at most {WAITS_MAX} waits at once")
