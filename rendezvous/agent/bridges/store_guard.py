"""Who may use the workers' store that an agent hosts. PyTorch's client has no token, so its user and host count.

A host's own idea of its address may be wrong, as with several interfaces. So each agent *knocks*: it connects to the
store as its workers will, and gives the generation's secret. The store admits the address that it has seen. A worker
that is quicker than its agent is held, and nobody is refused until every agent has knocked.
"""

from __future__ import annotations

import asyncio
import hmac
import struct
from collections.abc import Callable
from contextlib import suppress
from typing import cast

from rdzv.aio.timeouts import within
from rdzv.host import Address, literal_address, look_up
from rdzv.local_users import can_tell_users, describe_stranger, is_own, plain_host, user_of
from rdzv.protocol.endpoints import Endpoint
from rdzv.protocol.tcpstore import GREETING
from rendezvous.agent import process_tree

_MARK = GREETING[:2] + b"rdzv"  # It starts as a worker's greeting does, so a shared port passes it on.
_KNOCK = struct.Struct(f"!{len(_MARK)}s16sI16s")  # with the secret, the node rank, and its address as it sees it
_HEARD = b"+"
_PAUSE_SECONDS_MIN, _PAUSE_SECONDS_MAX = 0.01, 1.0
_CONNECT_SECONDS = 10.0
_REVIEW_SECONDS = 0.25
_HOLD_SECONDS = 2 * _PAUSE_SECONDS_MAX  # after the last agent's knock, for its other addresses


async def knock(store: Endpoint, secret: bytes, node_rank: int) -> None:
    """At each address of the store's name, since a worker may take any. It goes on until one has answered."""
    pause, heard = _PAUSE_SECONDS_MIN, set[Address]()
    while True:
        is_last_try = bool(heard)
        with suppress(OSError):
            left = set(literal_address(store) or await asyncio.wrap_future(look_up(store))) - heard
            await asyncio.gather(*(_knock_at(each, secret, node_rank, heard) for each in left))
            is_last_try |= left <= heard
        if is_last_try:
            return
        await asyncio.sleep(pause)
        pause = min(2 * pause, _PAUSE_SECONDS_MAX)


async def _knock_at(address: Address, secret: bytes, node_rank: int, heard: set[Address]) -> None:
    family, (host, port, *more) = address
    scope = f"%{more[1]}" if more and more[1] else ""
    with suppress(OSError):
        connecting = asyncio.open_connection(host + scope, port, family=family)
        reader, writer = await within(_CONNECT_SECONDS, connecting)
        try:
            writer.write(_KNOCK.pack(_MARK, secret, node_rank, plain_host(writer.get_extra_info("sockname")).packed))
            if await within(_CONNECT_SECONDS, reader.read(1)) == _HEARD:
                heard.add(address)
        finally:
            writer.close()


class StoreGuard:
    """It stands before `serve`, which makes the store's own protocol."""

    def __init__(
        self,
        serve: Callable[[], asyncio.Protocol],
        secret: bytes,
        hosts: int,
        in_pod: bool,
        say: Callable[[str], object],
    ) -> None:
        self.serve, self._secret, self._say = serve, secret, say
        self.checks_users = not in_pod and can_tell_users()  # A pod's containers may be different users.
        self._absent = set(range(hosts) if hosts > 1 else ())
        self._hosts: set[object] = set()
        self._users: set[int | None] = set()
        self._admits_any_host = False
        self._loop = asyncio.get_running_loop()
        self._refuses_from = 0.0
        self._review: asyncio.TimerHandle | None = None
        self.newcomers: dict[Newcomer, None] = {}  # until each is admitted or gone

    def new_connection(self) -> asyncio.Protocol:
        return Newcomer(self)

    def stop(self) -> None:
        if self._review is not None:
            self._review.cancel()
        for each in list(self.newcomers):
            each.transport.abort()

    def knocked(self, agent: Newcomer, data: bytes) -> None:
        _, secret, node_rank, own_address = _KNOCK.unpack_from(data)
        if hmac.compare_digest(secret, self._secret):
            if agent.user is not None:
                self._users.add(agent.user)
            elif own_address != agent.host.packed.ljust(len(own_address), b"\0"):
                self._admit_any_host(f"node rank {node_rank} comes through NAT, which may give it other addresses")
            else:
                self._hosts.add(agent.host)
            self._absent.discard(node_rank)
            self._refuses_from = self._loop.time() + _HOLD_SECONDS
            agent.transport.write(_HEARD)
            self._admit_those_known()
        agent.transport.close()

    def arrived(self, worker: Newcomer) -> None:
        if self._admits(worker):
            worker.admit()
        else:
            worker.transport.pause_reading()
            self._review = self._review or self._loop.call_later(_REVIEW_SECONDS, self._review_held)

    def _admits(self, peer: Newcomer) -> bool:
        if peer.is_local:
            return not self.checks_users or is_own(peer.user) or peer.user in self._users
        return self._admits_any_host or peer.host in self._hosts

    def _held(self) -> list[Newcomer]:
        return [each for each in self.newcomers if each.is_held]

    def _admit_those_known(self) -> None:
        for each in filter(self._admits, self._held()):
            each.admit()

    def _admit_any_host(self, why: str) -> None:
        if not self._admits_any_host:
            self._admits_any_host = True
            self._say(f"is open to any host that can reach it: {why}")

    def _review_held(self) -> None:
        if any(each.is_local for each in self._held()):
            self._users.update(process_tree.users_of_descendants())
            self._admit_those_known()
        if not self._absent and self._loop.time() >= self._refuses_from:
            if not all(each.is_local for each in self._held()) and process_tree.runs_containers():
                self._admit_any_host("the workers run in containers, whose addresses are not known")
            self._admit_those_known()
            for each in self._held():
                stranger = f"a connection from {each.host}, where this job has no agent: only --insecure lets it in"
                self._say(f"refused {describe_stranger(each.user) if each.is_local else stranger}")
                each.is_held = False
                each.transport.abort()
        self._review = self._loop.call_later(_REVIEW_SECONDS, self._review_held) if self._held() else None


class Newcomer(asyncio.Protocol):
    """A connection until its first bytes have shown a knock, or it has been admitted."""

    def __init__(self, guard: StoreGuard) -> None:
        self._guard, self._data = guard, b""
        self.is_held = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if (peer := transport.get_extra_info("peername")) is None:  # It has been reset already.
            self.transport.abort()
            return
        self._guard.newcomers[self] = None
        self.host, self.user = plain_host(peer), user_of(transport) if self._guard.checks_users else None
        is_own_address = self.host == plain_host(transport.get_extra_info("sockname")) and not self.host.is_link_local
        self.is_local = self.user is not None or self.host.is_loopback or is_own_address

    def data_received(self, data: bytes) -> None:
        self._data += data
        if not _MARK.startswith(self._data[: len(_MARK)]):
            self.is_held = True
            self._guard.arrived(self)
        elif len(self._data) >= _KNOCK.size:
            self._guard.knocked(self, self._data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._guard.newcomers.pop(self, None)

    def admit(self) -> None:
        del self._guard.newcomers[self]
        self.transport.resume_reading()
        self.transport.set_protocol(protocol := self._guard.serve())
        protocol.connection_made(self.transport)
        protocol.data_received(self._data)
