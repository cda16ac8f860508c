"""A TCPStore port on loopback for one host's workers in one generation, carried over their agent's session."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Callable
from contextlib import suppress

import psutil

from rdzv.handoff.relay.listener import RelayListener
from rdzv.handoff.relay.tunnel import Tunnel
from rdzv.protocol.errors import Error, GroupFailed, JobClosed
from rdzv.protocol.tcpstore import Command
from rendezvous.agent.bridges.relay_rounds import History, RoundKeys
from rendezvous.core.base.limits import Limits
from rendezvous.server.system import largest_backlog

HOST = "127.0.0.1"

_DRAIN_SECONDS = 5.0


class Relay(RelayListener):
    def __init__(self, tunnel: Tunnel, on_error: Callable[[str], object], in_pod: bool = False) -> None:
        super().__init__(tunnel, Limits().tcpstore_bounds, on_error)
        self._histories: dict[psutil.Process | int, History] = {}
        self._in_pod = in_pod

    async def start(self) -> None:
        await self.listen(socket.create_server((HOST, 0)), largest_backlog())

    async def stop(self, *, drain: bool = False) -> None:
        """With `drain`, the last writes of workers that have exited still reach the server."""
        self._server.close()
        if drain:  # Each connection closes by itself after its last write.
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self.idle.wait(), _DRAIN_SECONDS)
        else:
            for connection in list(self.connections):
                connection.close()
        self._stop_watching()

    def new_rewriter(self, transport: asyncio.BaseTransport) -> Callable[[Command], Command]:
        return RoundKeys(self._histories, transport, self._in_pod).rewrite

    def report(self, error: Error) -> None:
        if not isinstance(error, (GroupFailed, JobClosed)):  # The agent prints those itself.
            super().report(error)
