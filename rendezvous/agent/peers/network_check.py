"""Before the workers start, an agent tries the ways that they will take: to its neighbours, and to rank 0.

A finding is only said. The workers may need none of those ways, and torchrun would start them too.
"""

from __future__ import annotations

import asyncio
import os
import socket
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from rdzv.aio.timeouts import within
from rdzv.protocol.endpoints import Endpoint, is_loopback
from rdzv.protocol.messages import Peer, Peers
from rendezvous.agent.peers import interfaces
from rendezvous.agent.peers.connection import ANSWER_SECONDS, Keys, Rejected, Unanswered, connect, dial
from rendezvous.agent.peers.interfaces import GLOO, NCCL

T = TypeVar("T")

_PAUSE_SECONDS_MIN, _PAUSE_SECONDS_MAX = 0.005, 0.25
_LOOK_UP_SECONDS = 1.0
_CALLERS_OF_RANK_0 = 32  # The others only connect, or thousands would wait for its one thread.
HOST_NAME, DEFAULT = "name", "default"
_SOURCES = {
    DEFAULT: "where gloo will listen, as the first address of its interface: make that host's name resolve to",
    HOST_NAME: f"where gloo will listen, since that host's name resolves to it: "
    f"set {GLOO} there to the interface that has",
    GLOO: f"where gloo will listen, by that host's {GLOO}: change that to the interface that has",
    NCCL: f"where NCCL will listen, by that host's {NCCL}: change that to the interface that has",
}


class Finding(NamedTuple):
    subject: tuple[str, str]  # the kind of trouble, and the host: each is said once
    text: str


class _Stuck(ConnectionError):
    """Small packets pass, and full ones do not."""


class OwnAddresses:
    """`environment` is the workers', or None if this agent does not know it. `peers` gives the server's latest word."""

    def __init__(self, environment: Mapping[str, str] | None, peers: Callable[[], Peers | None]) -> None:
        self._environment, self._peers = environment, peers
        self._looking_up: asyncio.Task[str | None] | None = None

    def look_up(self) -> asyncio.Task[str | None]:
        """Call it early, since a resolver may be slow."""
        self._looking_up = self._looking_up or asyncio.create_task(interfaces.address_of_host_name())
        return self._looking_up

    async def for_peers(self) -> dict[str, str]:
        """By what decides each."""
        if self._environment is None or not self._remote_addresses():
            return {}
        chosen = interfaces.chosen_addresses(self._environment)
        if name := await self.interface_for_gloo():
            chosen[DEFAULT] = interfaces.chosen_addresses({GLOO: name})[GLOO]
        elif GLOO not in chosen and self.look_up().done() and (address := self.look_up().result()):
            chosen[HOST_NAME] = address
        return chosen

    async def interface_for_gloo(self) -> str | None:
        """The one that leads to the other agents, if gloo would otherwise listen on loopback."""
        if (self._environment or {}).get(GLOO) or not (addresses := self._remote_addresses()):
            return None
        with suppress(TimeoutError):
            for address in addresses if await self._has_answer() and not self.look_up().result() else ():
                if name := await within(_LOOK_UP_SECONDS, interfaces.interface_towards(address)):
                    return name
        return None

    def _remote_addresses(self) -> list[str]:
        peers = self._peers()
        others = [*peers.neighbours, peers.first] if peers is not None and peers.neighbours else []
        return [each.address for each in others if not is_loopback(each.address)]

    async def _has_answer(self) -> bool:
        return bool((await asyncio.wait([self.look_up()], timeout=_LOOK_UP_SECONDS))[0])


class NetworkCheck:
    """`passed` has the places that an earlier generation's check has reached, and gets those of this one."""

    def __init__(
        self, keys: Keys, peers: Peers, own_host: str, is_linked_to: Callable[[int], bool], passed: set[object]
    ) -> None:
        self._keys, self._peers, self._own_host, self._is_linked_to = keys, peers, own_host, is_linked_to
        self._passed = passed

    async def run(self, rank: int, size: int, store: Endpoint | None) -> list[Finding]:
        """`store` is the workers', if rank 0's agent hosts it."""
        first, others = self._peers.first, list(self._peers.neighbours)
        checks: dict[object, Callable[[], Awaitable[Finding | None]]] = {}
        if rank and store is not None:
            checks[store.host] = partial(self._check_store, store)
        if rank and first not in others:
            if rank % -(-size // _CALLERS_OF_RANK_0) == 0:
                others.append(first)
            elif store is None and first.port:
                checks[first.address] = partial(self._check_port, first)
        checks |= {(each.address, each.port): partial(self._check_peer, each) for each in others if each.port}
        new = [place for place in checks if place not in self._passed]
        findings = await asyncio.gather(*(checks[place]() for place in new))
        self._passed.update(place for place, finding in zip(new, findings, strict=True) if finding is None)
        return list(filter(None, findings))

    async def _check_store(self, store: Endpoint) -> Finding | None:
        first = self._peers.first
        try:
            (await _patiently(partial(connect, store))).close()
        except OSError as error:
            place = f"the workers' store on {_named(first)} at {store}, their MASTER_ADDR and MASTER_PORT"
            fix = f"{_address_fix(first)}, and if a firewall is in the way, open the port or pass --store relay"
            return Finding(("store", first.host), f"{self._cannot_reach(place, error)}: {fix}")
        return None

    async def _check_port(self, peer: Peer) -> Finding | None:
        try:
            (await _patiently(partial(connect, Endpoint(peer.address, peer.port)))).close()
        except OSError as error:
            return self._describe(peer, error)
        return None

    async def _check_peer(self, peer: Peer) -> Finding | None:
        try:
            addresses = await self._echo(peer.address, peer)
        except OSError as error:
            return self._describe(peer, error)
        if is_loopback(peer.address):
            return None
        for source, address in addresses.items():
            if not address:
                text = f"{source} on {_named(peer)} names an interface that has no address there"
                return Finding((source, peer.host), f"{text}: set it to the one that has {peer.address}")
            try:
                if address != peer.address:
                    await self._echo(address, peer)
            except OSError as error:
                fix = f"{_SOURCES[source]} {peer.address}"
                return Finding(
                    (source, peer.host), f"{self._cannot_reach(f'{_named(peer)} at {address}', error)}. That is {fix}"
                )
        return None

    async def _echo(self, address: str, peer: Peer) -> dict[str, str]:
        """Returns where the peer's workers will listen, if it says so in time."""
        try:
            connection = await _patiently(partial(dial, peer._replace(address=address), self._keys, self._peers, None))
        except Unanswered:  # That is for the server to judge.
            return {}
        try:
            connection.send("echo", payload := os.urandom(2 * connection.segment_bytes))
            match await within(ANSWER_SECONDS + 2 * _LOOK_UP_SECONDS, connection.receive()):
                case ["echo", echoed, dict(addresses)] if echoed == payload:
                    return {name: each for name, each in addresses.items() if name in _SOURCES and type(each) is str}
            raise Rejected("sent other bytes back")
        except TimeoutError:
            raise _Stuck(f"packets of {connection.segment_bytes} bytes get lost, though small ones pass") from None
        except ConnectionResetError:  # It has gone on to another generation.
            return {}
        finally:
            connection.abort()

    def _describe(self, peer: Peer, error: OSError) -> Finding:
        text = self._cannot_reach(f"{_named(peer)} at {Endpoint(peer.address, peer.port)}", error)
        if isinstance(error, _Stuck):
            return Finding(("mtu", peer.host), f"{text}: give both hosts an MTU that the network between them carries")
        text += f": {_address_fix(peer)}, and if a firewall is in the way, open that port, which --peer-port chooses"
        if peer in self._peers.neighbours and not self._is_linked_to(peer.rank):
            text += ". The job runs without the link between its agents, so its workers pause while the server is away"
        return Finding(("link", ""), text)

    def _cannot_reach(self, place: str, error: OSError) -> str:
        if isinstance(error, _Stuck):
            why = str(error)
        elif isinstance(error, Rejected):
            why = f"what answers there {error}"
        elif isinstance(error, socket.gaierror):
            why = "that name does not resolve"
        elif isinstance(error, TimeoutError):
            why = "no answer"
        else:
            why = os.strerror(error.errno) if error.errno else str(error)
        return f"{self._own_host} cannot reach {place} ({why})"


async def _patiently(attempt: Callable[[], Awaitable[T]]) -> T:
    """The other agent may not be ready yet. Or it has just died, and then the generation ends meanwhile."""
    give_up_at, pause = time.monotonic() + ANSWER_SECONDS, _PAUSE_SECONDS_MIN
    while True:
        try:
            return await attempt()
        except OSError:
            if time.monotonic() + pause >= give_up_at:
                raise
        await asyncio.sleep(pause)
        pause = min(2 * pause, _PAUSE_SECONDS_MAX)


def _named(peer: Peer) -> str:
    return f"{peer.host} (node rank {peer.rank})"


def _address_fix(peer: Peer) -> str:
    return f"if that address is wrong, give {peer.host} the right one with --address"
