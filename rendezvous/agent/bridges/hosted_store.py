"""The workers' TCPStore for one generation, hosted by the agent of rank 0, as under torchrun.

It has a core of its own, so it outlasts any worker, and a loss of the job's server too.
"""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable

from rdzv.protocol.endpoints import Endpoint, is_loopback
from rdzv.protocol.tcpstore import Command, CommandReader
from rendezvous.agent.bridges.relay import RESTART_PREFIX
from rendezvous.agent.bridges.store_guard import StoreGuard
from rendezvous.agent.job_server import every_interface
from rendezvous.core.base.limits import Limits
from rendezvous.core.core import Core
from rendezvous.server.connections.tcpstore import TcpStorePortConnection
from rendezvous.server.driver import Driver
from rendezvous.server.drop_log import DropLog
from rendezvous.server.net.listeners import bind, new_sockets
from rendezvous.server.system import largest_backlog, raise_descriptor_limit


class HostedStore:
    def __init__(self, say: Callable[[str], object], on_failure: Callable[[str], None], drops_prefix: bool) -> None:
        self._reader_type = _PrefixDropper if drops_prefix else CommandReader
        self._drop_log = drop_log = DropLog(lambda text: say(f"the workers' store {text}"))
        core = Core(Limits(idle_job_seconds=math.inf, descriptors=raise_descriptor_limit()), keeps_rows=False)
        self._driver = Driver(core, None, drop_log, lambda fault: on_failure(f"the workers' store failed: {fault!r}"))
        self._sockets = new_sockets(largest_backlog(), lambda _: None, drop_log.add)
        self._guard: StoreGuard | None = None

    def close_to_others(self, secret: bytes, hosts: int, in_pod: bool) -> None:
        self._guard = StoreGuard(self._serve, secret, hosts, in_pod, self._drop_log.add)

    def new_connection(self) -> asyncio.Protocol:
        return self._serve() if self._guard is None else self._guard.new_connection()

    def _serve(self) -> asyncio.Protocol:
        return TcpStorePortConnection(self._driver, self._reader_type)

    async def listen(self, master: Endpoint) -> None:
        """Raises `CannotListen`."""
        host = master.host if is_loopback(master.host) else every_interface()
        for listener in bind(host, master.port, largest_backlog(), loopback_only=None):
            await self._sockets.listen(listener, self.new_connection)

    def stop(self) -> None:
        self._sockets.close()
        if self._guard is not None:
            self._guard.stop()
        self._driver.abandon()


class _PrefixDropper(CommandReader):
    def next_command(self) -> Command | None:
        command = super().next_command()
        return command and command._replace(keys=[RESTART_PREFIX.sub(b"", key) for key in command.keys])
