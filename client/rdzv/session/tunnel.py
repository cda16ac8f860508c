"""A way for an agent to carry its workers' TCPStore commands over its own session."""

from __future__ import annotations

import math
from collections.abc import Callable

from rdzv.protocol.tcpstore import Command
from rdzv.session.calls import Call
from rdzv.session.operation import Operation
from rdzv.session.place import Place


class Tunnel:
    """Into the store of one generation, for a group of either front end. Commands take effect in order."""

    def __init__(self, group: Place) -> None:
        self._link = group._link
        self._generation = group.generation

    def start(self, command: Command, done: Callable[[Call], object]) -> Call:
        """`done` may be called at once, or from the link's thread. The client keeps the timeout, so there is none."""
        operation = Operation("tcpstore", (self._generation, *command), bytes, generation=self._generation, quiet=True)
        call: Call = Call(operation, math.inf, 0, lambda: done(call))
        self._link.start(call)
        return call

    def abandon(self, call: Call) -> None:
        self._link.abandon(call)
