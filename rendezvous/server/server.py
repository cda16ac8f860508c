"""A server on the running event loop."""

from __future__ import annotations

import asyncio
import select
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

import rdzv
from rdzv.protocol.endpoints import Endpoint, is_loopback
from rdzv.tls import Tls, new_context
from rendezvous.core import Access, Core
from rendezvous.server.complaints import Complaints
from rendezvous.server.driver import log
from rendezvous.server.inactive import InactiveConnection
from rendezvous.server.listeners import CannotListen, LoopSockets, bind
from rendezvous.server.native import NativeConnection
from rendezvous.server.role import Role
from rendezvous.server.settings import Settings
from rendezvous.server.sockets import Sockets
from rendezvous.server.storages import storage_for
from rendezvous.server.system import largest_backlog, raise_descriptor_limit
from rendezvous.server.tcpstore_port import TcpStorePortConnection
from rendezvous.server.tls import TlsConnection

if TYPE_CHECKING:
    from rendezvous.web.port import HttpPort

_GIVE_TOKEN = "give a token (--token-file or RDZV_TOKEN), or pass --insecure"
_NO_TOKENS = "TCPStore clients cannot give a token, so drop --tcpstore-port or pass --insecure"
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Server:
    """`async with Server(Settings(port=0)) as server:` serves at `server.endpoint`."""

    address: Endpoint  # as bound
    tcpstore_address: Endpoint | None = None
    http_address: Endpoint | None = None
    role: Role
    _sockets: Sockets | LoopSockets

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.complaints = Complaints(log)
        self.access = Access(settings.token.get_secret_value() if settings.token else None, time.time)
        self._http: HttpPort | None = None
        self._tls: ssl.SSLContext | None = None

    @property
    def endpoint(self) -> str:
        """Where a client on this machine reaches the server."""
        host, port = self.address
        return str(Endpoint(_LOOPBACK_OF_WILDCARD.get(host, host), port))

    @property
    def core(self) -> Core | None:
        """None while the server is not the active one."""
        return None if self.role.driver is None else self.role.driver.core

    async def __aenter__(self) -> Server:
        await self.start()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.stop()

    async def start(self) -> None:
        """Raises `CannotListen`, or `BadState`."""
        settings = self.settings
        descriptors, backlog = raise_descriptor_limit(), settings.backlog or largest_backlog()
        with ExitStack() as on_failure:
            # While the state is loaded, clients wait in the backlog, which costs them less than trying again.
            def listen(port: int | None, loopback_only: str | None) -> list[socket.socket]:
                restriction = None if settings.insecure else loopback_only
                sockets = [] if port is None else bind(settings.host, port, backlog, loopback_only=restriction)
                return [on_failure.enter_context(each) for each in sockets]

            stock = listen(settings.tcpstore_port, _NO_TOKENS)
            native = listen(settings.port, None if settings.token else _GIVE_TOKEN)
            http = listen(settings.http_port, None)
            self.address = _address_of(native)
            self.tcpstore_address, self.http_address = (_address_of(each) if each else None for each in (stock, http))
            try:
                self._tls = self._tls_context()
                storage = storage_for(settings, f"{socket.gethostname()}, port {self.address.port}")
            except ValueError as problem:
                raise CannotListen(str(problem)) from None
            facts: dict[str, Any] = {
                "version": rdzv.__version__,
                "backlog": min(backlog, largest_backlog()),
                "needs_token": settings.token is not None,
                "loopback_only": is_loopback(self.address.host),
            }
            self.role = Role(
                partial(Core, settings.limits(descriptors), self.access, **facts), storage, self.complaints
            )
            await self.role.start()
            on_failure.pop_all()

        factories: list[tuple[list[socket.socket], Callable[[], asyncio.Protocol]]] = [
            (native, self._native_connection),
            (stock, self._tcpstore_connection),
        ]
        if hasattr(select, "epoll"):
            self._sockets = Sockets(self._in_one_batch, self._note_queue, self.complaints.add)
        else:
            self._sockets = LoopSockets(backlog)
        for listeners, factory in factories:
            for listener in listeners:
                await self._sockets.listen(listener, factory)
        if http:
            await self._serve_http(http)
        text = f"serving on {self.address}, with a backlog of {backlog} and {descriptors} descriptors"
        log.info("%s", text, extra={"event": "serving"})

    async def stop(self) -> None:
        """Stop listening, deliver the replies that are pending, and close every connection."""
        self._sockets.stop_listening()
        if self._http is not None:
            await self._http.stop()
        await self.role.stop()
        self._sockets.close()
        self.complaints.summarize()

    def handle_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """For a loop that the server has to itself. Out of descriptors, asyncio would log every accept."""
        if isinstance(context.get("exception"), OSError):
            self.complaints.add(f"{context['message']}: {context['exception']}")
        else:
            loop.default_exception_handler(context)

    def _tls_context(self) -> ssl.SSLContext | None:
        files = Tls(self.settings.tls_client_ca, self.settings.tls_cert, self.settings.tls_key)
        return None if files.cert is None else new_context(files, for_server=True)

    async def _serve_http(self, sockets: list[socket.socket]) -> None:
        from rendezvous.web.port import HttpPort  # aiohttp is slow to import

        tls = self._tls_context()
        if tls is not None and tls.verify_mode == ssl.CERT_REQUIRED:
            tls.verify_mode = ssl.CERT_OPTIONAL  # a kubelet has none, so it is demanded route by route
        self._http = HttpPort(self)
        await self._http.start(sockets, tls)

    def _in_one_batch(self, work: Callable[[], None]) -> None:
        if self.role.driver is None:
            work()
        else:
            self.role.driver.in_one_batch(work)

    def _note_queue(self, seconds: float) -> None:
        if (driver := self.role.driver) is not None:
            driver.core.newcomers_queued(seconds, driver.clock.now())

    def _native_connection(self) -> asyncio.Protocol:
        connection: asyncio.Protocol
        if self.role.driver is None:
            connection = InactiveConnection(self.role.why_not, self.settings.greeting_seconds)
        else:
            connection = NativeConnection(self.role.driver, self.tcpstore_address)
        return connection if self._tls is None else TlsConnection(self._tls, connection, self.complaints.add)

    def _tcpstore_connection(self) -> asyncio.Protocol:
        if self.role.driver is None:
            return InactiveConnection(None, self.settings.greeting_seconds)
        return TcpStorePortConnection(self.role.driver)


def _address_of(sockets: list[socket.socket]) -> Endpoint:
    return Endpoint(*sockets[0].getsockname()[:2])
