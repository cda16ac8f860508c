"""The socket of a quiet session, lent to a caller whose last few calls were all brief.

Through the link's thread, a call takes two hand-overs, which cost more than a round trip to a server nearby. A caller
may be interrupted at any line, so it is allowed only steps that leave the stream whole: it writes one small frame, and
takes bytes only when they are exactly its own reply. In any other case the link's thread finishes the call, from
the record of how far it got.
"""

from __future__ import annotations

import select
import socket
import threading
import time

from rdzv.protocol.framing import request_frame, result_in
from rdzv.session.calls import Call, Detour

BRIEF_BYTES = 2048
BRIEF_SECONDS = 0.002
_RECALL_SECONDS = 0.025
_LOOK_AWAY_SECONDS = 0.01  # news from the server lies unread meanwhile


class Loan:
    def __init__(self, connection: socket.socket, detour: Detour) -> None:
        self._detour = detour
        # A second object for the same descriptor, so that it alone can be put out of use.
        self._socket = socket.socket(connection.family, connection.type, connection.proto, connection.fileno())
        self._socket.setblocking(False)
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        self._in_use = threading.Lock()

    def carry(self, call: Call) -> bool:
        """In a caller's thread. Returns whether the call has its payload. If not, it must be submitted as any other."""
        if not self._in_use.acquire(blocking=False):
            return False
        try:
            return self._detour.unanswered is None and self._exchange(call)
        except OSError:
            return False
        finally:
            self._in_use.release()

    def wait_out(self, wake_reader: int, due_at: float) -> None:
        """In the link's thread, until it is woken, the server has news, or the borrower is held up or idle at `due_at`.

        In a run of calls it looks away from the socket, or each reply would wake it.
        """
        detour, work, work_or_news = self._detour, select.poll(), select.poll()
        work.register(wake_reader, select.POLLIN)
        work_or_news.register(wake_reader, select.POLLIN)
        work_or_news.register(self._socket, select.POLLIN)
        answered_at = detour.answered_at
        while not work.poll(1000 * _LOOK_AWAY_SECONDS):
            if detour.answered_at == answered_at:
                if detour.unanswered is not None:
                    return
                work_or_news.poll(1000 * max(due_at - time.monotonic(), 0))
                if detour.unanswered is None and detour.answered_at == answered_at:
                    return
            answered_at = detour.answered_at

    def recall(self) -> None:
        """In the link's thread. A caller that does not let go is in a signal handler, and will find the socket gone."""
        is_free = self._in_use.acquire(timeout=_RECALL_SECONDS)
        self.detach()
        if not is_free:
            self._in_use.acquire(timeout=_RECALL_SECONDS)  # in case it came back just then

    def detach(self) -> None:
        self._socket.detach()

    def _exchange(self, call: Call) -> bool:
        detour, connection = self._detour, self._socket
        request_id = next(detour.ids)
        frame = request_frame(request_id, detour.lane, call.operation.encoded)
        detour.begin(request_id, call)
        detour.written.extend(map(connection.send, [frame]))  # in one instruction, so that no write goes unrecorded
        if detour.written[0] < len(frame):
            connection.shutdown(socket.SHUT_RDWR)
        reply = connection.recv(BRIEF_BYTES, socket.MSG_PEEK) if self._poller.poll(1000 * BRIEF_SECONDS) else b""
        result = detour.result = result_in(reply, request_id)
        if result is None:
            return False
        connection.recv(len(reply))
        (call.payload,) = result
        detour.note_answer(len(frame), len(reply), time.monotonic())
        return True
