"""A quick path for the reads of one turn that hold just one request, or two, such as a greeting with its join.

They are served in two passes: each connection's first request, then each one's second. Running one piece of code many
times over is a quarter faster than running a long path once for each connection.
"""

from __future__ import annotations

from typing import Any

from rdzv.protocol.framing import decode_short_read
from rendezvous.core.core import Core
from rendezvous.server.peer import REPLY_BYTES_A_TURN, Peer


class ShortReads:
    def __init__(self) -> None:
        self.firsts: dict[Peer, Any] = {}
        self._seconds: dict[Peer, Any] = {}
        self._last_read, self._last_message = b"", None

    def take(self, connection: Peer, data: bytes) -> bool:
        """Returns False for a read that needs a `FrameReader`."""
        if connection in self.firsts:
            return False
        if data == self._last_read:  # the members in a barrier all send the same bytes
            self.firsts[connection] = self._last_message
            return True
        match decode_short_read(data):
            case first, second:
                self.firsts[connection], self._seconds[connection] = first, second
            case (only,):
                self.firsts[connection] = self._last_message = only
                self._last_read = data
            case _:
                return False
        return True

    def serve(self, core: Core, now: float) -> None:
        passes, self.firsts, self._seconds = (self.firsts, self._seconds), {}, {}
        batch, receive = core.batch, core.receive
        reply_bytes = batch.reply_bytes
        for messages in passes:
            for connection, message in messages.items():
                if not connection.serving:
                    continue
                connection.serving = receive(connection.number, message, now)
                if batch.reply_bytes != reply_bytes:
                    if batch.reply_bytes > reply_bytes + REPLY_BYTES_A_TURN and connection.serving:
                        connection.wait_for_turn()
                    reply_bytes = batch.reply_bytes
