"""The HTTP port's listener, and its probes."""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import Callable

from aiohttp import web

from rendezvous.core.sessions.access import Access
from rendezvous.web.api import Api, Refusal
from rendezvous.web.metrics import Metrics
from rendezvous.web.site import is_ip_or_localhost, new_site
from rendezvous.web.state import ServerState

_PROBES = ("/healthz", "/readyz")


class HttpPort:
    """Each connection carries one request, and has `timeout` seconds for it and for the answer."""

    def __init__(
        self,
        state: Callable[[], ServerState],
        access: Access,
        tls: ssl.SSLContext | None,
        timeout: float,
        is_local_only: bool,
    ) -> None:
        self._state = state
        self._timeout = timeout
        self._tls = tls
        self._needs_certificate = tls is not None and tls.verify_mode == ssl.CERT_REQUIRED
        if tls is not None and self._needs_certificate:
            tls.verify_mode = ssl.CERT_OPTIONAL  # a kubelet's probes have no certificate, so each route checks for one
        self._is_local_only = is_local_only
        self._listeners: list[asyncio.Server] = []
        self._runner = new_site(self._check_origin)
        router = self._runner.app.router
        router.add_get("/healthz", self._healthz)
        router.add_get("/readyz", self._readyz)
        router.add_get("/metrics", Metrics(state, access).serve)
        Api(state, access).add_routes(router)

    async def start(self, sockets: list[socket.socket]) -> None:
        await self._runner.setup()
        loop, handshake_timeout = asyncio.get_running_loop(), None if self._tls is None else self._timeout
        for each in sockets:
            self._listeners.append(
                await loop.create_server(
                    self._connection, sock=each, ssl=self._tls, ssl_handshake_timeout=handshake_timeout
                )
            )

    async def stop(self) -> None:
        for listener in self._listeners:
            listener.close()
        await self._runner.cleanup()

    def _connection(self) -> asyncio.Protocol:
        assert self._runner.server is not None
        handler = self._runner.server()

        def abort_connection() -> None:
            if handler.transport is not None:
                handler.transport.abort()

        asyncio.get_running_loop().call_later(self._timeout, abort_connection)
        return handler

    def _check_origin(self, request: web.Request) -> None:
        if request.path in _PROBES:
            return
        if self._needs_certificate and not request.get_extra_info("peercert"):
            raise Refusal(403, "the server needs a client certificate")
        # This stops DNS rebinding, by which any web page could read a server on loopback.
        if self._is_local_only and not is_ip_or_localhost(request.host):
            raise Refusal(403, "a server with no token answers only under its address, or as localhost")

    async def _healthz(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _readyz(self, request: web.Request) -> web.Response:
        state = self._state()
        if state.core is not None:
            return web.Response(text="active\n")
        accepted = state.is_standby and request.query.get("standby") == "ok"
        return web.Response(text="standby\n" if state.is_standby else "not active\n", status=200 if accepted else 503)
