"""What the driver needs of a connection, and what the system can tell of one."""

from __future__ import annotations

import asyncio
import fcntl
import termios
from typing import Protocol

from rdzv.protocol.endpoints import Endpoint
from rendezvous.core.base.context import Replies

REPLY_BYTES_A_TURN = 256 * 1024  # a peer that causes more is not read again until the others have had their turn


class Peer(Protocol):
    number: int  # by which the core knows it
    serving: bool  # whether its requests still go to the core

    def send(self, replies: Replies) -> None: ...
    def wait_for_turn(self) -> None: ...
    def stop_serving(self) -> None: ...
    def hang_up(self) -> None: ...
    def has_delivered_all(self) -> bool: ...
    def describe_peer(self) -> str: ...


def has_delivered(transport: asyncio.Transport) -> bool:
    """Whether the peer has acknowledged all that was written, as far as the system says."""
    if transport.is_closing():
        return True
    try:
        unacknowledged = fcntl.ioctl(transport.get_extra_info("socket").fileno(), termios.TIOCOUTQ, bytes(4))
    except OSError:
        unacknowledged = b""
    return not transport.get_write_buffer_size() and not any(unacknowledged)


def describe_peer(transport: asyncio.Transport) -> str:
    peer = transport.get_extra_info("peername")
    return str(Endpoint(*peer[:2])) if peer else "an unknown address"
