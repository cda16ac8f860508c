"""A server on the running event loop."""

from __future__ import annotations

import asyncio
import os
import socket
import ssl
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import rdzv
from rdzv.local_users import can_tell_users
from rdzv.protocol.endpoints import Endpoint, is_loopback
from rdzv.protocol.errors import AuthError
from rdzv.protocol.framing import reply_frame
from rdzv.protocol.messages import NO_JOB
from rdzv.session.arguments import given_or_environment
from rdzv.session.credentials import Token, choose_token, default_token
from rdzv.tls import Tls, new_context
from rendezvous.core.base.limits import Limits
from rendezvous.core.core import Core
from rendezvous.core.sessions.access import Access
from rendezvous.journal import Storage
from rendezvous.server.connections.base import InactiveConnection
from rendezvous.server.connections.native import NativeConnection
from rendezvous.server.connections.shared_port import Factory, SharedPortConnection
from rendezvous.server.connections.tcpstore import OwnUsersConnection, TcpStorePortConnection
from rendezvous.server.driver import log
from rendezvous.server.drop_log import DropLog
from rendezvous.server.net.epoll import EpollSockets
from rendezvous.server.net.listeners import CannotListen, LoopSockets, bind, new_sockets
from rendezvous.server.net.tls import TlsConnection
from rendezvous.server.role import Role
from rendezvous.server.storages import storage_for
from rendezvous.server.system import largest_backlog, raise_descriptor_limit
from rendezvous.web.state import ServerState

if TYPE_CHECKING:
    from rendezvous.server.settings import Settings
    from rendezvous.web.port import HttpPort

_NO_TOKENS = "TCPStore clients cannot give a token, so drop --tcpstore-port or pass --insecure"
_NEEDS_TLS = "the server needs TLS: set RDZV_TLS_CA, or RDZV_TLS=1 for the system's CAs, or pass tls= or --tls-ca"
_TLS_REFUSAL = reply_frame(0, "refused", AuthError(_NEEDS_TLS).to_wire())
_LOOPBACK_OF_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class HostingAgent(NamedTuple):
    """What an agent gives to the server that it runs."""

    token: Token | None
    warn: Callable[[str], object]
    workers_store: Factory | None  # makes the protocol for a TCPStore client that comes to the main port


class ServerPlan(NamedTuple):
    """What a server makes of its `Settings`. An agent gives this itself, as pydantic would add 0.1 s to each launch."""

    host: str
    port: int
    http_port: int | None = None
    tcpstore_port: int | None = None
    insecure: bool = False
    backlog: int | None = None
    tls: Tls = Tls()
    limits: Callable[[int], Limits] = lambda descriptors: Limits(descriptors=descriptors)
    new_storage: Callable[[str], Storage | None] = lambda _: None


class Server:
    """`async with Server(Settings(port=0)) as server:` serves at `server.endpoint`."""

    address: Endpoint  # as bound
    tcpstore_address: Endpoint | None = None
    http_address: Endpoint | None = None
    role: Role
    _sockets: EpollSockets | LoopSockets

    def __init__(self, settings: Settings | ServerPlan, agent: HostingAgent | None = None) -> None:
        """Raises `ValueError` if it needs the user's own secret, and cannot use that."""
        self._workers_store = None if agent is None else agent.workers_store
        self._runs_in_agent = agent is not None
        self.plan = settings if isinstance(settings, ServerPlan) else _plan_for(settings)
        self.drop_log = DropLog() if agent is None else DropLog(agent.warn)
        if agent is None:
            assert not isinstance(settings, ServerPlan)
            self.token = _token_for(settings)
        else:
            self.token = agent.token
        self.access = Access(None if self.token is None else self.token.text, time.time, os.urandom)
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
        plan = self.plan
        descriptors, backlog = raise_descriptor_limit(), plan.backlog or largest_backlog()
        limits = plan.limits(descriptors)
        self._greeting_seconds = limits.greeting_seconds
        with ExitStack() as on_failure:
            # While the state is loaded, clients wait in the backlog, which costs them less than trying again.
            def listen(port: int | None, loopback_only: str | None) -> list[socket.socket]:
                restriction = None if plan.insecure else loopback_only
                sockets = [] if port is None else bind(plan.host, port, backlog, loopback_only=restriction)
                return [on_failure.enter_context(each) for each in sockets]

            tcpstore = listen(plan.tcpstore_port, _NO_TOKENS)
            self._is_store_open = plan.insecure or not (tcpstore and can_tell_users())
            if tcpstore and self._is_store_open and not plan.insecure:
                log.warning("this system cannot tell local users apart, so the TCPStore port is open to all of them")
            native = listen(plan.port, None)
            http = listen(plan.http_port, None)
            self.address = _address_of(native)
            self.tcpstore_address, self.http_address = (
                _address_of(each) if each else None for each in (tcpstore, http)
            )
            try:
                self._tls = self._tls_context()
                storage = plan.new_storage(f"{socket.gethostname()}, port {self.address.port}")
            except ValueError as problem:
                raise CannotListen(str(problem)) from None
            self._http = self._new_http_port() if http else None  # before the clock runs, or it would count as a stall
            facts: dict[str, Any] = {
                "version": rdzv.__version__,
                "backlog": min(backlog, largest_backlog()),
                "needs_token": not self.access.is_open,
                "runs_in_agent": self._runs_in_agent,
                "loopback_only": is_loopback(self.address.host),
            }
            self.role = Role(
                partial(Core, limits, self.access, **facts),
                storage,
                self.drop_log,
            )
            await self.role.start()
            on_failure.pop_all()

        factories: list[tuple[list[socket.socket], Callable[[], asyncio.Protocol]]] = [
            (native, self._main_port_connection if self._workers_store else self._native_connection),
            (tcpstore, self._tcpstore_connection),
        ]
        self._sockets = new_sockets(backlog, self._note_queue, self.drop_log.add)
        for listeners, factory in factories:
            for listener in listeners:
                await self._sockets.listen(listener, factory)
        if self._http is not None:
            await self._http.start(http)
        text = f"serving on {self.address}, with a backlog of {backlog} and {descriptors} descriptors"
        if self.token is not None and not self._runs_in_agent:
            if plan.insecure and not tcpstore:
                log.warning("--insecure has no effect, since a token is given: drop that to open the server")
            elif not plan.insecure and given_or_environment(None, "RDZV_INSECURE") not in (None, "0"):
                log.warning("RDZV_INSECURE is for clients, whom this server will refuse: it needs --insecure")
        whom = "open to anyone who can reach it" if self.token is None else f"for those with {self.token.source}"
        log.info("%s, %s", text, whom, extra={"event": "serving"})

    async def stop(self) -> None:
        """Stop listening, deliver the replies that are pending, and close every connection."""
        self._sockets.stop_listening()
        if self._http is not None:
            await self._http.stop()
        await self.role.stop()
        self._sockets.close()
        self.drop_log.summarize()

    def handle_loop_error(self, loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        """For a loop that the server has to itself. Out of descriptors, asyncio would log every accept."""
        if isinstance(context.get("exception"), OSError):
            self.drop_log.add(f"{context['message']}: {context['exception']}")
        else:
            loop.default_exception_handler(context)

    def _tls_context(self) -> ssl.SSLContext | None:
        return None if self.plan.tls.cert is None else new_context(self.plan.tls, for_server=True)

    def _new_http_port(self) -> HttpPort:
        from rendezvous.web.port import HttpPort  # aiohttp is slow to import

        is_local_only = self.access.is_open and is_loopback(self.address.host)
        return HttpPort(self._state, self.access, self._tls_context(), self._greeting_seconds, is_local_only)

    def _state(self) -> ServerState:
        role = self.role
        connections = 0 if role.driver is None else len(role.driver.connections)
        begin_serving = float if role.driver is None else role.driver.begin_serving
        return ServerState(self.core, role.why_not, role.is_standby, connections, self.drop_log.total, begin_serving)

    def _note_queue(self, seconds: float) -> None:
        if (driver := self.role.driver) is not None:
            driver.core.newcomers_queued(seconds, driver.clock.now())

    def _main_port_connection(self) -> asyncio.Protocol:
        assert self._workers_store is not None
        return SharedPortConnection(self._native_connection, self._workers_store, self._greeting_seconds)

    def _native_connection(self) -> asyncio.Protocol:
        connection: asyncio.Protocol
        if self.role.driver is None:
            connection = InactiveConnection(self.role.why_not, self._greeting_seconds)
        else:
            connection = NativeConnection(self.role.driver, self.tcpstore_address)
        return (
            connection if self._tls is None else TlsConnection(self._tls, connection, _TLS_REFUSAL, self.drop_log.add)
        )

    def _tcpstore_connection(self) -> asyncio.Protocol:
        if self.role.driver is None:
            return InactiveConnection(None, self._greeting_seconds)
        return (TcpStorePortConnection if self._is_store_open else OwnUsersConnection)(self.role.driver)


def _plan_for(settings: Settings) -> ServerPlan:
    ports = settings.host, settings.port, settings.http_port, settings.tcpstore_port
    tls = Tls(settings.tls_client_ca, settings.tls_cert, settings.tls_key)
    return ServerPlan(*ports, settings.insecure, settings.backlog, tls, settings.limits, partial(storage_for, settings))


def _token_for(settings: Settings) -> Token | None:
    """A token that is given stays in force with `insecure`, which then only opens the TCPStore port."""
    if settings.token is not None:
        return choose_token(NO_JOB, settings.token.get_secret_value(), insecure=False)
    return None if settings.insecure else default_token(NO_JOB)


def _address_of(sockets: list[socket.socket]) -> Endpoint:
    return Endpoint(*sockets[0].getsockname()[:2])
