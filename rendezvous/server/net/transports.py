"""What the system can tell of a connection."""

from __future__ import annotations

import asyncio
import fcntl
import termios

from rdzv.protocol.endpoints import Endpoint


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
