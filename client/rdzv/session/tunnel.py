"""A way to carry TCPStore commands over a session."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from rdzv.protocol.tcpstore import WAITS, Command
from rdzv.session.calls import Call
from rdzv.session.operation import Operation
from rdzv.session.place import AnyLink


class Tunnel:
    """Into the store of one generation, over a link of either front end. Commands take effect in order.

    `timeout` does not bound a wait, since the TCPStore client cancels that itself.
    """

    def __init__(self, link: AnyLink, generation: int, timeout: float = math.inf) -> None:
        self._link = link
        self._generation = generation
        self._timeout = timeout

    def start(self, command: Command, done: Callable[[Call], object]) -> Call:
        """`done` may be called at once, or from the link's thread."""
        operation = Operation("tcpstore", (self._generation, *command), bytes, generation=self._generation, quiet=True)
        timeout = math.inf if command.name in WAITS else self._timeout
        call: Call = Call(operation, timeout, time.monotonic(), lambda: done(call))
        self._link.start(call)
        return call

    def abandon(self, call: Call) -> None:
        self._link.abandon(call)
