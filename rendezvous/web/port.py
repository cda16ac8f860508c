"""The HTTP port's listener, and the middleware for every request."""

from __future__ import annotations

import asyncio
import ipaddress
import logging
import socket
import ssl
from collections.abc import Callable
from functools import partial
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler

from rdzv.protocol.errors import AuthError
from rendezvous.core.sessions.access import Access
from rendezvous.web.api import Api, Refusal, token_of
from rendezvous.web.metrics import Metrics
from rendezvous.web.state import ServerState

log = logging.getLogger("rendezvous")


_PROBES = ("/healthz", "/readyz")
_PAGE_FOLDER = files(__package__) / "page"
_CONTENT_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}

# aiohttp would log each malformed request with a traceback, and quote a header that may hold a token.
_silent_log = logging.Logger("rendezvous.web")
_silent_log.addHandler(logging.NullHandler())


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
        application = web.Application(middlewares=[self._middleware], client_max_size=1024)
        application.router.add_get("/healthz", self._healthz)
        application.router.add_get("/readyz", self._readyz)
        application.router.add_get("/metrics", Metrics(state, access).serve)
        for file in _PAGE_FOLDER.iterdir():
            if content_type := _CONTENT_TYPES.get(file.name.rpartition(".")[2]):
                path = "/" if file.name == "index.html" else f"/{file.name}"
                application.router.add_get(path, partial(_page, file.name, content_type))
        Api(state, access).add_routes(application.router)
        self._runner = web.AppRunner(application, access_log=None, logger=_silent_log, shutdown_timeout=1)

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

    @web.middleware
    async def _middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path not in _PROBES:
                self._check_origin(request)
            response = await handler(request)
        except Refusal as refusal:
            response = web.json_response({"error": str(refusal)}, status=refusal.status)
        except AuthError as error:
            text = str(error) if token_of(request) else "the server needs a token: send Authorization: Bearer TOKEN"
            response = web.json_response({"error": text}, status=401, headers={"WWW-Authenticate": "Bearer"})
        except web.HTTPException as error:
            response = web.json_response({"error": error.reason.lower()}, status=error.status)
        except Exception:
            log.exception("an HTTP request failed")
            response = web.json_response({"error": "the server failed: its log says why"}, status=500)
        response.headers.update(_HEADERS)
        response.force_close()
        return response

    def _check_origin(self, request: web.Request) -> None:
        if self._needs_certificate and not request.get_extra_info("peercert"):
            raise Refusal(403, "the server needs a client certificate")
        # This stops DNS rebinding, by which any web page could read a server on loopback.
        if self._is_local_only and not _is_ip_or_localhost(request.host):
            raise Refusal(403, "a server with no token answers only under its address, or as localhost")

    async def _healthz(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def _readyz(self, request: web.Request) -> web.Response:
        state = self._state()
        if state.core is not None:
            return web.Response(text="active\n")
        accepted = state.is_standby and request.query.get("standby") == "ok"
        return web.Response(text="standby\n" if state.is_standby else "not active\n", status=200 if accepted else 503)


async def _page(name: str, content_type: str, request: web.Request) -> web.Response:
    """Needs no token: the page holds no data, and asks the user for the token."""
    return web.Response(text=(_PAGE_FOLDER / name).read_text("utf-8"), content_type=content_type)


def _is_ip_or_localhost(host_and_port: str) -> bool:
    host = host_and_port[1:].partition("]")[0] if host_and_port.startswith("[") else host_and_port.partition(":")[0]
    try:
        return host.lower() == "localhost" or bool(ipaddress.ip_address(host))
    except ValueError:
        return False
