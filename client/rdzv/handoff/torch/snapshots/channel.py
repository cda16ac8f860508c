"""A worker's socket to its agent. Each packet is a msgpack array, and may carry a slot's descriptor.

restore VERSION GENERATION RANK LAYOUT CHECKPOINT_STEP    found STEP SIZE IS_OWN with a slot, or none REASON
resumed STEP REFUSAL
slot SIZE                                                 slot SERIAL CAPACITY with a slot
saved ...                                                 copied SECONDS, and then verdict SAFE_CALL DUE INTERVAL
step STEP                                                 at each call of `save`
outdated CALL                                             No snapshot from before that call may be restored.
off REASON                                                from either end
"""

from __future__ import annotations

import math
import os
import select
import socket
import time
from contextlib import suppress
from io import FileIO
from typing import Any

import msgpack

from rdzv.protocol.snapshots import MESSAGE_BYTES_MAX
from rdzv.threads import WAIT_SLICE_SECONDS


class Channel:
    """Any thread may send."""

    def __init__(self, name: str) -> None:
        """`name` is a path, or an abstract name after an @. Raises `OSError`."""
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.settimeout(None)
        if name.startswith("@"):
            self._socket.connect(f"\0{name[1:]}")
        else:
            folder = os.open(os.path.dirname(name), os.O_PATH)  # A socket's path may have only 107 bytes.
            try:
                self._socket.connect(f"/proc/self/fd/{folder}/{os.path.basename(name)}")
            finally:
                os.close(folder)
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)

    def send(self, *message: object, may_drop: bool = False) -> None:
        """A closed socket is noticed by `receive`."""
        with suppress(OSError):
            self._socket.send(msgpack.packb(message), socket.MSG_NOSIGNAL | socket.MSG_DONTWAIT * may_drop)

    def receive(self, seconds: float = math.inf) -> list[Any] | None:
        """None if nothing comes in time. A slot comes last in its message, as a file."""
        give_up_at = time.monotonic() + seconds
        while not self._poll.poll(1000 * min(max(give_up_at - time.monotonic(), 0), WAIT_SLICE_SECONDS)):
            if time.monotonic() >= give_up_at:
                return None
        try:
            packet, descriptors, *_ = socket.recv_fds(self._socket, MESSAGE_BYTES_MAX, 1)
        except OSError:
            return ["off", ""]
        for each in descriptors:
            os.set_inheritable(each, False)
        return [*msgpack.unpackb(packet), *(FileIO(each, "r+") for each in descriptors)] if packet else ["off", ""]
