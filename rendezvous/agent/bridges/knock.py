"""An agent's side of the guard before the workers' store: it knocks, and then vouches for its own workers.

A host's own idea of its address may be wrong, as with several interfaces. So each agent *knocks*: it connects to the
store as its workers will, and gives the generation's secret. Only its own host can tell whose a connection is, so it
stays connected, and the store asks it about each one that comes from its address.
"""

from __future__ import annotations

import asyncio
import struct
from contextlib import closing, suppress
from ipaddress import ip_address

from rdzv.aio.timeouts import within
from rdzv.host import Address, as_endpoint, literal_address, look_up
from rdzv.local_users import SocketAddress, is_own, owner_of, plain_host
from rdzv.protocol.endpoints import Endpoint
from rdzv.protocol.tcpstore import GREETING
from rendezvous.agent import process_tree

MARK = GREETING[:2] + b"rdzv"  # It starts as a worker's greeting does, so a shared port passes it on.
KNOCK = struct.Struct(f"!{len(MARK)}s16sI17p?")  # the secret, the node rank, its own address, and whether it can vouch
HEARD, STAY = b"+", b"?"
QUESTION = struct.Struct("!IH17pH")  # a number, the connection's own port, and the address and port that it has reached
ANSWER = struct.Struct("!I?")  # that number, and whether it is a worker's
PAUSE_SECONDS_MAX = 1.0

_PAUSE_SECONDS_MIN, _CONNECT_SECONDS = 0.01, 10.0
_IDLE_SECONDS = 30.0  # A firewall may forget a connection that is quiet for longer.


class Knocker:
    def __init__(self, store: Endpoint, secret: bytes, node_rank: int, can_vouch: bool) -> None:
        self._store, self._secret, self._node_rank, self._can_vouch = store, secret, node_rank, can_vouch
        self._heard: set[Address] = set()
        self._vouching: dict[asyncio.Task[None], Address] = {}

    async def run(self) -> None:
        try:
            await self._knock()
            while self._vouching:
                ended, _ = await asyncio.wait(self._vouching, return_when=asyncio.FIRST_COMPLETED)
                self._heard -= set(map(self._vouching.pop, ended))
                await self._knock()
        finally:
            for each in self._vouching:
                each.cancel()

    async def _knock(self) -> None:
        """At each address of the store's name, since a worker may take any. It goes on until one has answered."""
        pause = _PAUSE_SECONDS_MIN
        while True:
            is_last_try = bool(self._heard)
            with suppress(OSError):
                addresses = literal_address(self._store) or await asyncio.wrap_future(look_up(self._store))
                await asyncio.gather(*map(self._knock_at, left := set(addresses) - self._heard))
                is_last_try |= left <= self._heard
            if is_last_try:
                return
            await asyncio.sleep(pause)
            pause = min(2 * pause, PAUSE_SECONDS_MAX)

    async def _knock_at(self, address: Address) -> None:
        with suppress(OSError):
            reader, writer = await within(_CONNECT_SECONDS, asyncio.open_connection(*as_endpoint(address)))
            reply = b""
            try:
                own = plain_host(writer.get_extra_info("sockname")).packed
                writer.write(KNOCK.pack(MARK, self._secret, self._node_rank, own, self._can_vouch))
                if (reply := await within(_CONNECT_SECONDS, reader.read(1))) in (HEARD, STAY):
                    self._heard.add(address)
            finally:
                if reply == STAY:
                    self._vouching[asyncio.create_task(_vouch(reader, writer))] = address
                else:
                    writer.close()


async def _vouch(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    own, store = writer.get_extra_info("sockname"), writer.get_extra_info("peername")
    with closing(writer), suppress(OSError, asyncio.IncompleteReadError):
        while not reader.at_eof():
            try:
                data = await within(_IDLE_SECONDS, reader.read(1024 * QUESTION.size))
            except TimeoutError:
                writer.write(ANSWER.pack(0, False))
                await writer.drain()
                continue
            data += await reader.readexactly(-len(data) % QUESTION.size)
            users = {
                number: _owner((own[0], port, *own[2:]), store, (str(ip_address(host)), its_port))
                for number, port, host, its_port in QUESTION.iter_unpack(data)
            }
            others = () if all(map(is_own, users.values())) else await asyncio.to_thread(_users_of_workers)
            writer.write(b"".join(ANSWER.pack(each, is_own(user) or user in others) for each, user in users.items()))


def _owner(source: SocketAddress, *targets: SocketAddress) -> int | None:
    """A worker may have dialled another of the store's addresses, and a port may be forwarded."""
    return next((user for target in targets if (user := owner_of(source, target)) is not None), None)


def _users_of_workers() -> set[int | None]:
    """A container's connections may have this host's address, and no owner here."""
    return {*process_tree.users_of_descendants(), *[None] * process_tree.runs_containers()}
