"""A TCPStore port on loopback for one host's workers in one generation, carried over their agent's session.

It keeps apart the addresses of each round, for workers that destroy their default process group and make it again.
With `env://`, gloo and NCCL publish their addresses under the same keys in every round, so a rank that is ahead would
read those of the last. Nothing that the stock client sends names a round, but there is enough to count them:

- Every connection starts with a ping that holds the process's id. PyTorch 2.4 sends none, so its socket is looked up.
- Each `init_process_group` opens a new connection, and adds 1 to `init/` on it. A clone of its store does not.
- gloo's keys end in `//cpu//0/RANK`. NCCL's end in `//cuda//` and a communicator's number or a pair of ranks, or
  from PyTorch 2.15 on in its name and `/nccl_storekey_0`.

A process begins its next round when a new `init_process_group` comes back to keys that it has used in this round.
The peers that it met there do the same, so they agree with no message. From the second round on, those keys get
a prefix. All other keys, and all keys of a process that never comes back to any, are left as they are.

Up to PyTorch 2.5, `env://` puts `TORCHELASTIC_RESTART_COUNT` before each key. That count differs between torchrun's
agents, whose workers would never meet. It is dropped, since each generation has a fresh store anyway.
"""

from __future__ import annotations

import asyncio
import os
import re
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

import psutil

from rdzv.aio.timeouts import within
from rdzv.handoff.relay.listener import RelayListener
from rdzv.handoff.relay.tunnel import Tunnel
from rdzv.protocol.errors import Error, GroupFailed, JobClosed
from rdzv.protocol.tcpstore import Command
from rendezvous.agent import process_tree
from rendezvous.core.base.limits import Limits
from rendezvous.server.system import largest_backlog

# Before 2.6, PyTorch's keys hold torchrun's count of restarts, which can differ between hosts.
RESTART_PREFIX = re.compile(rb"\A//worker/attempt_\d+(?=/)")
# An exchange is what one communicator needs: a key for each rank with gloo, and a single key with NCCL.
_ADDRESS_KEY = re.compile(
    rb"""
    (?P<exchange>
        /default_pg/ (?:[^/]+//)+  # the names of the default group and of any subgroup
        (?: cpu | cuda | xpu | [0-9a-f]{40} | [^/]+:split:[^/]+ ) //  # a device, or the name of a group made by a split
        (?: pg_wrapper:[^/]+/ )?  # the extra gloo group of TORCH_DISTRIBUTED_DEBUG=DETAIL
        (?: \d+ | \d+:\d+ | UniqueNCCLID:\d+ | (?:[^/]+/)+ nccl_storekey_[\d_]+ )
    )
    (?P<rank> /\d+ )?
    """,
    re.VERBOSE,
)
HOST = "127.0.0.1"

_DRAIN_SECONDS = 5.0


class Relay(RelayListener):
    def __init__(self, tunnel: Tunnel, on_error: Callable[[str], object], is_open: bool, in_pod: bool = False) -> None:
        """A pod's containers may be different users, and have its loopback to themselves."""
        super().__init__(tunnel, Limits().tcpstore_bounds, on_error, is_open or in_pod)
        self._histories: dict[psutil.Process | int, History] = {}
        self._in_pod = in_pod

    async def start(self) -> None:
        await self.listen(socket.create_server((HOST, 0)), largest_backlog())

    async def stop(self, *, drain: bool = False) -> None:
        """With `drain`, the last writes of workers that have exited still reach the server."""
        self._server.close()
        if drain:  # Each connection closes by itself after its last write.
            with suppress(TimeoutError):
                await within(_DRAIN_SECONDS, self.idle.wait())
        else:
            for connection in list(self.connections):
                connection.close()
        self._stop_watching()

    def is_workers_user(self, user: int | None) -> bool:
        return super().is_workers_user(user) or (user is not None and user in process_tree.users_of_descendants())

    def new_rewriter(self, transport: asyncio.BaseTransport) -> Callable[[Command], Command]:
        return RoundKeys(self._histories, transport, self._in_pod).rewrite

    def report(self, error: Error) -> None:
        if not isinstance(error, (GroupFailed, JobClosed)):  # The agent prints those itself.
            super().report(error)


@dataclass
class _Init:
    """One call of `init_process_group`, by exchange."""

    rounds: dict[bytes, int] = field(default_factory=dict)
    first_keys: dict[bytes, bytes] = field(default_factory=dict)


@dataclass
class History:
    """The rounds of one process."""

    round: int = 1
    used: set[bytes] = field(default_factory=set)  # the exchanges of this round
    latest: _Init = field(default_factory=_Init)


class RoundKeys:
    """Rewrites the commands of one connection. `histories` is shared by all connections to a relay.

    `in_pod` says that all workers are in one other container, where their pids tell them apart.
    """

    def __init__(
        self, histories: dict[psutil.Process | int, History], transport: asyncio.BaseTransport, in_pod: bool = False
    ) -> None:
        self._histories = histories
        self._in_pod = in_pod
        self._ends = transport.get_extra_info("peername"), transport.get_extra_info("sockname")
        self._pid: int | None = None
        self._is_clone = True
        self._found: tuple[History, _Init] | None = None

    def rewrite(self, command: Command) -> Command:
        if command.name == "ping":
            self._pid = int.from_bytes(command.values[0], sys.byteorder)
        elif command.name == "add" and command.keys == [b"init/"]:
            self._is_clone = False
        return command._replace(keys=list(map(self._rewrite_key, command.keys)))

    def _rewrite_key(self, key: bytes) -> bytes:
        key = RESTART_PREFIX.sub(b"", key)
        match = _ADDRESS_KEY.fullmatch(key)
        if match is None:
            return key
        history, init = self._found = self._found or self._find_init()
        exchange = match["exchange"]
        if exchange not in init.rounds:
            if exchange in history.used:
                history.round += 1
                history.used.clear()
            init.rounds[exchange] = history.round
        number = init.rounds[exchange]
        # A gloo group of one does not count, since the other processes may have made none.
        has_peers = match["rank"] is None or init.first_keys.setdefault(exchange, key) != key
        if has_peers and number == history.round:
            history.used.add(exchange)
        return key if number == 1 else b"/round%d%b" % (number, key)

    def _find_init(self) -> tuple[History, _Init]:
        """It is called at the first address key, not at `init/`, since a program's own `TCPStore` adds to that too."""
        process = self._pid if self._in_pod else self._socket_owner() if self._pid is None else _descendant(self._pid)
        history = self._histories.setdefault(process, History()) if process else History()
        if not self._is_clone:
            history.latest = _Init()
        return history, history.latest

    def _socket_owner(self) -> psutil.Process | None:
        """A forked child holds its parent's sockets too, but comes later in the list."""
        ports = [end[1] for end in self._ends if end]  # the client may see these IPv4 addresses as IPv6 ones
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if any(each.raddr and [each.laddr[1], each.raddr[1]] == ports for each in process.net_connections()):
                    return process
        return None


def _descendant(pid: int) -> psutil.Process | None:
    """Workers in containers of their own may all have the same pid, which names another process out here."""
    with suppress(psutil.Error, OverflowError):
        process = psutil.Process(pid)
        if any(parent.pid == os.getpid() for parent in process.parents()):
            return process
    return None
