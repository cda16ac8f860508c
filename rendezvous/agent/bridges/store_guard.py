"""Who may use the workers' store that an agent hosts. PyTorch's client has no token, so its user and host count.

knock.py has the other agents' part. A worker that is quicker than its agent is held, and nobody is refused until every
agent has knocked.
"""

from __future__ import annotations

import asyncio
import hmac
from collections import defaultdict
from collections.abc import Callable
from itertools import count
from typing import cast

from rdzv.local_users import can_tell_users, describe_stranger, is_own, plain_host, user_of
from rendezvous.agent import process_tree
from rendezvous.agent.bridges.knock import ANSWER, HEARD, KNOCK, MARK, PAUSE_SECONDS_MAX, QUESTION, STAY

_REVIEW_SECONDS = 0.25
_HOLD_SECONDS = 2 * PAUSE_SECONDS_MAX  # after the last agent's knock, for its other addresses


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
        self._trusted_hosts: set[object] = set()  # whose agents cannot tell users apart
        self.vouchers: dict[object, set[Voucher]] = defaultdict(set)  # by host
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
        for newcomer in list(self.newcomers):
            newcomer.transport.abort()
        for voucher in set[Voucher]().union(*self.vouchers.values()):
            voucher.transport.abort()

    def knocked(self, agent: Newcomer, data: bytes) -> None:
        _, secret, node_rank, own_address, can_vouch = KNOCK.unpack_from(data)
        if not hmac.compare_digest(secret, self._secret):
            agent.transport.close()
            return
        self._absent.discard(node_rank)
        self._refuses_from = self._loop.time() + _HOLD_SECONDS
        if agent.user is not None:
            self._users.add(agent.user)
        elif own_address != agent.host.packed:
            self._admit_any_host(f"node rank {node_rank} comes through NAT, which may give it other addresses")
        elif can_vouch:
            self._keep(agent)
            return
        else:
            self._trusted_hosts.add(agent.host)
        agent.transport.write(HEARD)
        agent.transport.close()
        self._admit_those_known()

    def _keep(self, agent: Newcomer) -> None:
        del self.newcomers[agent]
        voucher = Voucher(agent.transport, self.vouchers[agent.host])
        for each in self._held():
            if each.host == agent.host:
                voucher.ask_about(each)

    def arrived(self, worker: Newcomer) -> None:
        if self._admits(worker):
            worker.admit()
            return
        worker.transport.pause_reading()
        for voucher in self.vouchers.get(worker.host, ()):
            voucher.ask_about(worker)
        self._review = self._review or self._loop.call_later(_REVIEW_SECONDS, self._review_held)

    def _admits(self, peer: Newcomer) -> bool:
        if peer.is_local:
            return not self.checks_users or is_own(peer.user) or peer.user in self._users
        return self._admits_any_host or peer.host in self._trusted_hosts

    def _is_stranger(self, peer: Newcomer) -> bool:
        """Not while its host's agent has yet to answer, or to connect again."""
        vouchers = self.vouchers.get(peer.host)
        return peer.is_local or vouchers is None or (bool(vouchers) and vouchers <= peer.disowned_by)

    def _describe(self, peer: Newcomer) -> str:
        if peer.is_local:
            return describe_stranger(peer.user)
        if peer.host in self.vouchers:
            return f"a connection of another user on {peer.host}: only --insecure lets other users in"
        return f"a connection from {peer.host}, where this job has no agent: only --insecure lets it in"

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
            has_unknown_host = any(not each.is_local and each.host not in self.vouchers for each in self._held())
            if has_unknown_host and process_tree.runs_containers():
                self._admit_any_host("the workers run in containers, whose addresses are not known")
            self._admit_those_known()
            for each in filter(self._is_stranger, self._held()):
                self._say(f"refused {self._describe(each)}")
                each.is_held = False
                each.transport.abort()
        self._review = self._loop.call_later(_REVIEW_SECONDS, self._review_held) if self._held() else None


class Newcomer(asyncio.Protocol):
    """A connection until its first bytes have shown a knock, or it has been admitted."""

    def __init__(self, guard: StoreGuard) -> None:
        self._guard, self._data = guard, b""
        self.is_held = False
        self.disowned_by: set[Voucher] = set()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        if (peer := transport.get_extra_info("peername")) is None:  # It has been reset already.
            self.transport.abort()
            return
        self._guard.newcomers[self] = None
        self.host, self.user = plain_host(peer), user_of(transport) if self._guard.checks_users else None
        self.port, self.reached = peer[1], transport.get_extra_info("sockname")
        is_own_address = self.host == plain_host(self.reached) and not self.host.is_link_local
        self.is_local = self.user is not None or self.host.is_loopback or is_own_address

    def data_received(self, data: bytes) -> None:
        self._data += data
        if not MARK.startswith(self._data[: len(MARK)]):
            self.is_held = True
            self._guard.arrived(self)
        elif len(self._data) >= KNOCK.size:
            self._guard.knocked(self, self._data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.is_held = False
        self._guard.newcomers.pop(self, None)

    def admit(self) -> None:
        self.is_held = False
        del self._guard.newcomers[self]
        self.transport.resume_reading()
        self.transport.set_protocol(protocol := self._guard.serve())
        protocol.connection_made(self.transport)
        protocol.data_received(self._data)


class Voucher(asyncio.Protocol):
    """The connection of an agent on another host, which says whether a newcomer from there is its worker."""

    def __init__(self, transport: asyncio.Transport, of_host: set[Voucher]) -> None:
        self.transport, self._of_host, self._data = transport, of_host, b""
        self._numbers, self._asked = count(1), dict[int, Newcomer]()
        of_host.add(self)
        transport.set_protocol(self)
        transport.write(STAY)

    def ask_about(self, peer: Newcomer) -> None:
        self._asked[number := next(self._numbers)] = peer
        self.transport.write(QUESTION.pack(number, peer.port, plain_host(peer.reached).packed, peer.reached[1]))

    def data_received(self, data: bytes) -> None:
        data = self._data + data
        whole = len(data) - len(data) % ANSWER.size
        self._data = data[whole:]
        for number, is_worker in ANSWER.iter_unpack(data[:whole]):
            if (peer := self._asked.pop(number, None)) is not None and peer.is_held:
                peer.admit() if is_worker else peer.disowned_by.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._of_host.discard(self)
