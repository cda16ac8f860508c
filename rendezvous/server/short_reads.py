"""The reads of one turn that held just one request, or two, as a greeting with its join does.

They are served in rounds: each connection's first request, then each one's second. The interpreter runs the same code
many times over a quarter faster than it does a long path once for each.
"""

from __future__ import annotations

import asyncio
from typing import Any

from rendezvous.core import Core
from rendezvous.server.peer import REPLY_BYTES_A_TURN, PeerConnection


def serve_short_reads(core: Core, reads: dict[PeerConnection, tuple[Any, ...]], now: float) -> None:
    batch, receive = core.batch, core.receive
    for position in (0, 1):
        for connection, messages in reads.items():
            if position < len(messages) and connection.serving:
                reply_bytes_max = batch.reply_bytes + REPLY_BYTES_A_TURN
                try:
                    connection.serving = receive(connection.number, messages[position], now)
                except Exception as error:  # a fault of ours, which must not cost the others their requests
                    context = {"message": "a connection has failed", "exception": error}
                    asyncio.get_running_loop().call_exception_handler(context)
                    connection.hang_up()
                if batch.reply_bytes > reply_bytes_max and connection.serving:
                    connection.wait_for_turn()
