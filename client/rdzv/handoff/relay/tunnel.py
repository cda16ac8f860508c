"""A way to carry TCPStore commands over a session."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from functools import partial

from rdzv.protocol.tcpstore import WAITS, Command, as_relayed, decode_list, encode_blobs, encode_number
from rdzv.session.base_group import AnyLink
from rdzv.session.calls import Call, Operation


class Tunnel:
    """Sends commands to one generation's store, over a link of either front end.

    Commands take effect in order. `timeout` does not bound a wait, since the TCPStore client cancels that itself.
    """

    def __init__(self, link: AnyLink, generation: int, timeout: float = math.inf) -> None:
        self.link = link
        self._generation = generation
        self._timeout = timeout

    def new_call(self, command: Command, done: Callable[[Call], object]) -> Call:
        """`done` may be called within `start`, or from the link's thread."""
        arguments = self._generation, *as_relayed(command)
        operation = Operation("tcpstore", arguments, bytes, generation=self._generation, quiet=True)
        timeout = math.inf if command.name in WAITS else self._timeout
        call: Call = Call(operation, timeout, time.monotonic(), lambda: done(call))
        return call


class PrefixTunnel(Tunnel):
    """Reaches only the keys under `prefix`, which takes the place of the slash that the client puts before each key."""

    def __init__(self, link: AnyLink, generation: int, timeout: float, prefix: bytes) -> None:
        super().__init__(link, generation, timeout)
        self._prefix = prefix

    def new_call(self, command: Command, done: Callable[[Call], object]) -> Call:
        if command.name in ("list_keys", "num_keys"):
            return super().new_call(
                command._replace(name="list_keys"), partial(self._keep_own_keys, command.name, done)
            )
        keys = [self._prefix + key.removeprefix(b"/") for key in command.keys]
        return super().new_call(command._replace(keys=keys), done)

    def _keep_own_keys(self, name: str, done: Callable[[Call], object], call: Call) -> None:
        if call.error is None:
            keys = [
                b"/" + key[len(self._prefix) :] for key in decode_list(call.payload) if key.startswith(self._prefix)
            ]
            call.payload = encode_number(len(keys)) + (encode_blobs(keys) if name == "list_keys" else b"")
        done(call)
