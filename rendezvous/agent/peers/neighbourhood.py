"""All that an agent does with the other agents of its job, from before its first join until it has left."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Callable, Mapping

import rdzv
from rdzv.protocol.endpoints import Endpoint, is_loopback
from rdzv.protocol.messages import Peers
from rdzv.session.arguments import given_or_environment
from rendezvous.agent.console import describe_own_fault
from rendezvous.agent.job_server import every_interface
from rendezvous.agent.peers.connection import Keys
from rendezvous.agent.peers.fence import Fence, Fenced, contact_ends_at
from rendezvous.agent.peers.interfaces import GLOO
from rendezvous.agent.peers.link import PeerLink
from rendezvous.agent.peers.network_check import Finding, NetworkCheck, OwnAddresses
from rendezvous.agent.session import AgentSession

_PROMISE_SECONDS_MAX = 4.0  # A restart just after an outage waits for this long.
_TICK_SECONDS_MAX = 0.1
_TICKS_A_PROMISE = 40  # A promise loses up to one tick at each agent on its way, which is 12 at 4000 hosts.


class FirstHostLost(rdzv.Unavailable):
    """The server has gone with the agent that ran it, which may yet return."""


class FailedWithoutServer(rdzv.JobClosed):
    """An agent has found that the job cannot go on, and the server does not know."""


class Neighbourhood:
    """`environment` is the workers', if it is known. `runs_server` says whether this agent does."""

    def __init__(
        self,
        session: AgentSession,
        environment: Mapping[str, str] | None,
        runs_server: Callable[[], bool],
        say: Callable[[str], object],
    ) -> None:
        self._session, self._runs_server, self._say = session, runs_server, say
        options = session.options.session
        promise_seconds = min(options.ttl / 2, _PROMISE_SECONDS_MAX)
        self._tick_seconds = max(min(promise_seconds / _TICKS_A_PROMISE, _TICK_SECONDS_MAX), 0.02)
        self._addresses = OwnAddresses(environment, self._peers)
        keys = Keys(options.job, options.token and options.token.text)
        self.link = PeerLink(keys, session.name, promise_seconds, self._addresses.for_peers, self._update)
        self._fence: Fence | None = None
        self._on_trouble: Callable[[rdzv.Unavailable], object] | None = None
        self._ticking: asyncio.Task[None] | None = None
        self._checking: asyncio.Task[None] | None = None
        self._said: set[object] = set()
        self._passed: set[object] = set()
        self._is_outage_said = False
        self.finding = ""  # of the network check, in this generation

    @property
    def depends_on_other_agent(self) -> bool:
        """Whether another agent of this job runs its server."""
        return self._session.briefing.server_host is not None and not self._runs_server()

    async def open(self, port: int) -> None:
        """Before the first join. Raises `Unavailable` if a port that the user has chosen cannot be used."""
        options = self._session.options
        if options.size == (1, 1) and self._runs_server() and not port:
            return
        server_hosts = [each.host for each in options.session.endpoints]
        address = given_or_environment(options.address, "RDZV_ADDRESS")
        is_local = all(map(is_loopback, [address] if address else server_hosts))
        own = address or ("127.0.0.1" if server_hosts[0].startswith("127.") else server_hosts[0])
        try:
            self._session.offer_peer_port(await self.link.listen(own if is_local else every_interface(), port))
        except OSError as error:
            raise rdzv.Unavailable(f"the port for other agents (--peer-port): {error}", "refused") from None
        if not is_local:
            self._addresses.look_up()
        self._ticking = asyncio.create_task(self._tick())

    async def close(self) -> None:
        for task in filter(None, (self._ticking, self._checking)):
            task.cancel()
        self._fence = self._on_trouble = None
        await self.link.close()

    async def keep_promises(self) -> None:
        """Before a join. Other hosts' workers may be running on this agent's word."""
        if (seconds := self.link.promised_until - time.monotonic()) > 0:
            await asyncio.sleep(seconds)

    async def begin(
        self, store: Endpoint | None, on_trouble: Callable[[rdzv.Unavailable], object]
    ) -> dict[str, str] | None:
        """For a new generation. Returns defaults for the workers' variables once they may start, or else None.

        `on_trouble` is called once if the workers must be stopped without the server's word.
        """
        session, is_first = self._session, self._checking is None
        fence = self._fence = Fence(session, self.link, self._say)
        self._on_trouble, self.finding, promised_until = on_trouble, "", self.link.promised_until
        if self._ticking is None:
            fence.lift()
            return {}
        while (peers := self._peers()) is None or peers.generation != session.group.generation:  # It comes next.
            if self._on_trouble is None or session.ending is not None:
                return None
            await asyncio.sleep(self._tick_seconds)
        self._update()
        if self._checking is not None:
            self._checking.cancel()
        self._checking = asyncio.create_task(self._check(peers, store))
        if session.group.rank == 0:
            await self.link.tell_old_rank_0()
        variables = await self._variables()
        while self._on_trouble is not None and session.ending is None:
            if is_first and not self._checking.done():
                await asyncio.wait([self._checking], timeout=self._tick_seconds)
            elif fence.lease_ends_at() > time.monotonic() >= promised_until:
                return variables
            else:
                await asyncio.sleep(self._tick_seconds)
        return None

    def guard(self, workers: Fenced | None) -> None:
        """From just before they start until they have all gone."""
        if self._fence is not None:
            self._fence.guard(workers)
            self._update()

    def give_up(self) -> None:
        """Before a stop of the workers that the server has not asked for."""
        if self._fence is not None:
            self._fence.give_up()
            self._update()

    def announce_failure(self, outcome: rdzv.JobClosed) -> None:
        self.link.announce_failure(str(outcome), outcome.reason)

    def _peers(self) -> Peers | None:
        return self._session.briefing.peers

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(self._tick_seconds)
            try:
                self._update()
            except Exception as error:  # The lease then runs out, which is safe.
                self._say(describe_own_fault("the fence around the workers", error))
                raise

    def _update(self) -> None:
        session, link, fence, peers = self._session, self.link, self._fence, self._peers()
        is_member = peers is not None and session.has_joined and peers.generation == session.group.generation
        if peers is not None and is_member:
            link.follow(peers, session.group.rank, peers.neighbours)
        elif peers is not None and not peers.neighbours and session.is_server_away:
            link.follow(peers, session.name, [peers.first])
        else:
            link.follow(peers, None, [])
        limit = fence.limit_of_promises() if fence is not None and is_member else math.inf
        link.exchange(session.is_server_away, limit, self._tick_seconds)
        if fence is not None:
            if self._runs_server() or link.failure is not None:
                fence.lift()
            fence.update()
        self._notice_trouble()
        self._pass_on_warning()

    def _notice_trouble(self) -> None:
        session, now = self._session, time.monotonic()
        # An agent that was frozen must first give the server the time to answer.
        lost_at = max(contact_ends_at(session), session.away_since + session.options.session.ttl / 6)
        has_lost_host = self.depends_on_other_agent and now >= lost_at and session.briefing.outcome is None
        if has_lost_host and not self._is_outage_said:
            self._say(f"{session.describe_lost_server()}: {session.describe_outage()}")
        self._is_outage_said = has_lost_host
        trouble: rdzv.Unavailable | None = None
        if self.link.failure is not None:
            session.end(FailedWithoutServer(self.link.failure[0], True, self.link.failure[1]))
        elif has_lost_host:
            trouble = FirstHostLost(session.describe_lost_server())
        elif self._fence is not None and now - self._fence.paused_since > (limit := session.options.session.timeout):
            text = f"the workers have been paused for {limit:g} s (--join-timeout): {session.describe_outage()}"
            trouble = rdzv.Unavailable(text)
        if trouble is not None and (on_trouble := self._on_trouble) is not None:
            self._on_trouble = None
            on_trouble(trouble)

    # The network

    async def _variables(self) -> dict[str, str]:
        name = await self._addresses.interface_for_gloo()
        if name and (GLOO, name) not in self._said:
            self._said.add((GLOO, name))
            self._say(f"this host's name leads to no address that other hosts can reach, so {GLOO} defaults to {name}")
        return {GLOO: name} if name else {}

    async def _check(self, peers: Peers, store: Endpoint | None) -> None:
        session, link, host = self._session, self.link, self._session.options.config.member_spec.host
        check = NetworkCheck(link.keys, peers, host, link.is_linked_to, self._passed)
        findings = await check.run(session.group.rank, session.group.size, store)
        if findings and session.ending is None and not session.is_server_away:
            self.finding = findings[0].text
            session.warn_others(self.finding)
            for finding in findings:
                self._say_once(finding)

    def _say_once(self, finding: Finding) -> None:
        if finding.subject not in self._said:
            self._said.update([finding.subject, "warning"])
            self._say(f"network check: {finding.text}")

    def _pass_on_warning(self) -> None:
        """Any one log should be enough, but an agent with a finding of its own needs no other's."""
        briefing = self._session.briefing
        if briefing.warning is not None and self._checking is not None and self._checking.done():
            if "warning" not in self._said:
                self._said.add("warning")
                self._say(f"network check: {briefing.warning}")
            self.finding, briefing.warning = self.finding or briefing.warning, None
