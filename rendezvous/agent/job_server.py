"""The server that an agent runs for its own job, so that nobody has to deploy one."""

from __future__ import annotations

import asyncio
import socket
import time
from collections.abc import Callable
from contextlib import suppress

import rdzv
import rendezvous
from rdzv.aio.timeouts import within
from rdzv.host import look_up
from rdzv.protocol.endpoints import Endpoint, is_loopback
from rdzv.session.arguments import given_or_environment
from rendezvous.agent.plan.agent import JoinOptions
from rendezvous.agent.session import ask_about_server
from rendezvous.core.base.context import ServingAgent

_LOOPBACK = "127.0.0.1"
_RETRY_SECONDS = 0.5
_ANSWER_SECONDS = 5.0
_POLL_SECONDS = 0.02
_NOTICE_SECONDS = 2.0


class JobServer:
    """Listening decides between two agents on one machine. The other takes over if that one goes.

    `workers_store` makes the protocol for a TCPStore client that comes to the server's port.
    """

    def __init__(
        self,
        options: JoinOptions,
        say: Callable[[str], object],
        workers_store: Callable[[], asyncio.Protocol | None] | None = None,
    ) -> None:
        self._options, self._session = options, options.session
        self._say = say
        self._workers_store = workers_store
        self._waiting: asyncio.Task[None] | None = None
        self.server: rendezvous.Server | None = None
        self._agent = ServingAgent(options.job, options.config.member_spec.host)
        self._is_local = False  # whether the endpoint names this machine
        self._has_moved = False
        self.is_anothers = False  # whether the server that answers has another token
        self.is_another_agents = False  # whether the server that answers runs in another agent here

    async def start(self, even_if_not_local: bool) -> None:
        """Raises `Unavailable` if it is this agent's turn, and it cannot serve."""
        try:
            self._is_local = await names_this_machine(self._endpoint)
        except OSError:  # A pod's name may come a moment after the pod.
            if not even_if_not_local:
                self._waiting = asyncio.create_task(self._start_once_resolved())
        if self._is_local or even_if_not_local:
            await self._serve_unless_served()

    async def start_private(self) -> None:
        """For a job of one host."""
        await self.stop()
        self._workers_store, self._has_moved = None, True
        await self._listen(Endpoint(_LOOPBACK, 0))

    @property
    def endpoint(self) -> str | None:
        """Where this agent finds its job's server. It is not the given place if that is on loopback alone."""
        return self.server.endpoint if self.server is not None and self._has_moved else self._options.endpoint

    @property
    def shares_port(self) -> bool:
        return self.server is not None and self._workers_store is not None

    @property
    def own_address(self) -> str | None:
        """Others reach this machine by the endpoint's name. Its own way to the server may be loopback."""
        own = self._endpoint.host if (self._is_local or self.server) and not self._has_moved else None
        return given_or_environment(None, "RDZV_ADDRESS") or own

    def belongs_to(self, name: str) -> None:
        """The member whose loss is the server's."""
        self._describe_agent(self._agent._replace(name=name))

    def begin_leaving(self) -> None:
        """No generation starts from now on, since it would lose its server at once."""
        self._describe_agent(self._agent._replace(is_leaving=True))

    async def wait_for_other_workers(self, timeout: float, is_hurried: Callable[[], bool]) -> None:
        """Without the server, those that are still saving would be paused."""
        await self._wait_while(lambda: 0 if is_hurried() else self._agents_stopping(), timeout)

    async def wait_for_other_agents(self, timeout: float) -> None:
        """They learn the job's outcome only when their workers have stopped."""
        self._describe_agent(self._agent._replace(job=""))  # The next launch under this name is a guest too.
        await self._wait_while(self._agents_to_tell, timeout)

    async def _wait_while(self, agents: Callable[[], int], timeout: float) -> None:
        began_at, has_said = time.monotonic(), False
        while (count := agents()) and time.monotonic() - began_at < timeout:
            if not has_said and time.monotonic() - began_at > _NOTICE_SECONDS:
                has_said = True
                self._say(f"this agent runs the job's server, so it stays for the {count} that still need it")
            await asyncio.sleep(_POLL_SECONDS)

    async def stop(self) -> None:
        if self._waiting is not None:
            self._waiting.cancel()
            await asyncio.wait([self._waiting])
        if self.server is not None:
            await self.server.stop()

    @property
    def _endpoint(self) -> Endpoint:
        return self._session.endpoints[0]

    async def _start_once_resolved(self) -> None:
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            try:
                if await names_this_machine(self._endpoint):
                    await self._serve_unless_served()
                return
            except rdzv.Unavailable as problem:
                self._say(str(problem))
                return
            except OSError:
                continue

    async def _serve_unless_served(self) -> None:
        if not await _accepts_connections(self._endpoint):
            with suppress(rendezvous.CannotListen):  # Another agent here may have been quicker.
                return await self._serve()
        try:
            # An rdzv-server that restarts must find its port free, so only another agent's server is replaced.
            if (await ask_about_server(self._options))["runs_in_agent"]:
                self.is_another_agents = True
                self._waiting = asyncio.create_task(self._take_over())
        except rdzv.Unavailable:
            try:
                await self._serve()
            except rendezvous.CannotListen as problem:
                raise rdzv.Unavailable(f"{problem}: no rdzv server answers there", "refused") from None
        except rdzv.Error as refusal:  # The join gets the same.
            self.is_anothers = isinstance(refusal, rdzv.AuthError)

    async def _take_over(self) -> None:
        while self.server is None:
            await asyncio.sleep(_RETRY_SECONDS)
            with suppress(rendezvous.CannotListen):
                await self._serve()

    async def _serve(self) -> None:
        host, port = self._endpoint
        if self._session.tls is not None:
            raise rdzv.Unavailable(
                f"no server answers at {self._endpoint}, and an agent's own has no TLS: start rdzv-server there",
                "refused",
            )
        is_alone = self._workers_store is not None and self._options.size == (1, 1)
        if is_alone and not is_loopback(host):  # The workers' store shares the port.
            host = _LOOPBACK
        # A machine's own name may resolve to loopback on that machine alone, so any name means every interface.
        await self._listen(Endpoint(host if is_loopback(host) else every_interface(), port))
        self._has_moved = host != self._endpoint.host
        whom = "every user of this machine" if is_loopback(host) else "whoever can reach it"
        access = f"for those with {token.source}" if (token := self._session.token) else f"open to {whom} (--insecure)"
        self._say(f"this agent runs the job's server at {Endpoint(host, port)}, {access}")
        if not (spec := self._options.config.job_spec).is_rigid and spec.max_size > 1:
            self._say(
                "this host cannot be replaced: to survive its loss, run rdzv-server elsewhere and pass --endpoint"
            )

    async def _listen(self, address: Endpoint) -> None:
        from rendezvous.server.server import HostingAgent, Server, ServerPlan  # Most agents need no server.

        agent = HostingAgent(self._session.token, lambda text: self._say(f"the server {text}"), self._workers_store)
        await (server := Server(ServerPlan(*address), agent)).start()
        self.server = server
        self._describe_agent(self._agent)

    def _describe_agent(self, agent: ServingAgent) -> None:
        self._agent = agent
        if self.server is not None and self.server.core is not None:
            self.server.core.jobs.context.agent = agent

    def _agents_stopping(self) -> int:
        core = None if self.server is None else self.server.core
        if core is None or (job := core.jobs.by_name.get(self._session.job)) is None or job.state == "running":
            return 0
        return sum(member.session.connection is not None for member in job.membership.seats.awaited.values())

    def _agents_to_tell(self) -> int:
        """Once the job has closed, a newcomer is of the next launch, which must not hold this one up."""
        core = None if self.server is None else self.server.core
        if core is None or (job := core.jobs.by_name.get(self._session.job)) is None:
            return 0
        sessions = job.participants.kept_outcomes or (() if job.outcome else job.participants.generations)
        return sum(
            each.connection is not None or core.now - each.disconnected_at < each.reconnect_grace for each in sessions
        )


async def names_this_machine(endpoint: Endpoint) -> bool:
    """It goes by addresses, so that any alias and any interface counts."""
    import psutil  # slow to import

    if is_loopback(endpoint.host) or endpoint.host.lower() == socket.gethostname().lower():
        return True
    found = await within(_ANSWER_SECONDS, asyncio.wrap_future(look_up(endpoint)))
    own = {each.address.partition("%")[0] for interface in psutil.net_if_addrs().values() for each in interface}
    return any(is_loopback(address[0]) or address[0].partition("%")[0] in own for _, address in found)


def every_interface() -> str:
    return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"


async def _accepts_connections(endpoint: Endpoint) -> bool:
    with suppress(OSError):
        for _, address in await within(_RETRY_SECONDS, asyncio.wrap_future(look_up(endpoint))):
            with suppress(OSError):
                _, writer = await within(_RETRY_SECONDS, asyncio.open_connection(*address[:2]))
                writer.close()
                return True
    return False
