"""The socket of a quiet session, lent to a caller that makes one `get` after another.

Through the link's thread, a call takes two hand-overs, which cost more than a round trip to a server nearby. A caller
may be interrupted at any line, so it is allowed only steps that leave the stream whole: it writes one small frame, and
takes bytes only when they are exactly its own reply. In any other case it calls again the usual way, which is harmless
for a request that changes nothing.
"""

from __future__ import annotations

import select
import socket
import threading
import time

from rdzv.protocol.framing import bytes_in_reply, request_frame
from rdzv.session.calls import Detour

BYTES_MAX = 4096
PATIENCE_SECONDS = 0.002
_RECALL_SECONDS = 0.025


class Loan:
    def __init__(self, connection: socket.socket, detour: Detour) -> None:
        self.detour = detour
        # A second object for the same descriptor, so that it alone can be put out of use.
        self._socket = socket.socket(connection.family, connection.type, connection.proto, connection.fileno())
        self._socket.setblocking(False)
        self._poller = select.poll()
        self._poller.register(connection, select.POLLIN)
        self._in_use = threading.Lock()

    def get(self, encoded: bytes) -> bytes | None:
        """In a caller's thread. Returns the value, or None if the call must go the usual way."""
        if not self._in_use.acquire(blocking=False):
            return None
        try:
            return self._ask(encoded) if not self.detour.unanswered and len(encoded) < BYTES_MAX // 2 else None
        except OSError:
            return None
        finally:
            self._in_use.release()

    def recall(self) -> None:
        """In the link's thread. A caller that does not let go is in a signal handler, and will find the socket gone."""
        is_free = self._in_use.acquire(timeout=_RECALL_SECONDS)
        self.disown()
        if is_free or self._in_use.acquire(timeout=_RECALL_SECONDS):  # in case it came back just then
            self._in_use.release()

    def disown(self) -> None:
        self._socket.detach()

    def _ask(self, encoded: bytes) -> bytes | None:
        detour, connection = self.detour, self._socket
        request_id = detour.unanswered = next(detour.ids)
        frame = request_frame(request_id, detour.lane, encoded)
        if connection.send(frame) < len(frame):
            connection.shutdown(socket.SHUT_RDWR)
        self._poller.poll(1000 * PATIENCE_SECONDS)
        reply = connection.recv(BYTES_MAX, socket.MSG_PEEK)
        if (value := bytes_in_reply(reply, request_id)) is not None:
            connection.recv(len(reply))
            detour.note_answer(len(frame), len(reply), time.monotonic())
        return value
