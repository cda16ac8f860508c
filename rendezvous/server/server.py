"""A server on the running event loop."""

from __future__ import annotations

import asyncio
import socket
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

from rdzv.protocol.endpoints import Endpoint
from rendezvous.core import Core
from rendezvous.journal import NoJournal
from rendezvous.server.driver import Driver, log
from rendezvous.server.listeners import bind
from rendezvous.server.native import NativeConnection
from rendezvous.server.settings import Settings
from rendezvous.server.system import largest_backlog, raise_descriptor_limit
from rendezvous.server.tcpstore_port import TcpStorePortConnection

_GIVE_TOKEN = "give a token (--token-file or RDZV_TOKEN), or pass --insecure"
_NO_TOKENS = "TCPStore clients cannot give a token, so drop --tcpstore-port or pass --insecure"
# Plain asyncio makes as many accepts a turn as the backlog that it is given, even while each fails for want of a
# descriptor. So it is given a small one, and the socket the real one afterwards.
_ACCEPTS_A_TURN = 32
_DRAIN_SECONDS = 5.0
_DRAIN_CHECK_SECONDS = 0.005
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Server:
    """`async with Server(Settings(port=0)) as server:` serves at `server.endpoint`."""

    address: Endpoint  # as bound
    tcpstore_address: Endpoint | None = None
    core: Core

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._listeners: list[asyncio.Server] = []

    @property
    def endpoint(self) -> str:
        """Where a client on this machine reaches the server."""
        host, port = self.address
        return str(Endpoint(_LOOPBACK_OF_WILDCARD.get(host, host), port))

    async def __aenter__(self) -> Server:
        await self.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.stop()

    async def start(self) -> None:
        settings, loop = self.settings, asyncio.get_running_loop()
        token = settings.token.get_secret_value() if settings.token else None
        with ExitStack() as on_failure:
            stock: list[socket.socket] = []
            if settings.tcpstore_port is not None:
                stock = bind(
                    settings.host, settings.tcpstore_port, loopback_only=None if settings.insecure else _NO_TOKENS
                )
                self.tcpstore_address = Endpoint(*stock[0].getsockname()[:2])
            for listener in stock:
                on_failure.enter_context(listener)
            native = bind(
                settings.host, settings.port, loopback_only=None if token or settings.insecure else _GIVE_TOKEN
            )
            on_failure.pop_all()
        self.address = Endpoint(*native[0].getsockname()[:2])

        descriptors, backlog = raise_descriptor_limit(), settings.backlog or largest_backlog()
        self.core = Core(settings.limits(descriptors), token)
        self._driver = Driver(self.core, NoJournal())
        advice = "start the server with --tcpstore-port, and point the client at that port"
        if self.tcpstore_address is not None:
            advice = f"point it at port {self.tcpstore_address.port}, not {self.address.port}"
        factories: list[tuple[list[socket.socket], Callable[[], asyncio.Protocol]]] = [
            (native, partial(NativeConnection, self._driver, advice)),
            (stock, partial(TcpStorePortConnection, self._driver)),
        ]
        for listeners, factory in factories:
            for listener in listeners:
                self._listeners.append(await loop.create_server(factory, sock=listener, backlog=_ACCEPTS_A_TURN))
                listener.listen(backlog)
        log.info("serving on %s, with a backlog of %d and %d descriptors", self.address, backlog, descriptors)

    async def stop(self) -> None:
        """Stop listening, deliver the replies that are pending, and close every connection."""
        for listener in self._listeners:
            listener.close()
        await self._driver.stop()
        connections = self._driver.connections
        give_up_at = time.monotonic() + _DRAIN_SECONDS
        while connections:
            out_of_time = time.monotonic() > give_up_at
            for connection in list(connections.values()):
                if out_of_time or connection.has_delivered_all():
                    connection.hang_up()
            await asyncio.sleep(_DRAIN_CHECK_SECONDS)  # the kernel has no event for "all acknowledged"

    def handle_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """For a loop that the server has to itself. Out of descriptors, asyncio would log every accept."""
        if isinstance(context.get("exception"), OSError):
            self._driver.complaints.add(f"{context['message']}: {context['exception']}")
        else:
            loop.default_exception_handler(context)
