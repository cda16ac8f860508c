"""The PMI connections of one host's workers in one generation, for `--mpi`."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import rdzv
from rdzv.handoff import open_mpi
from rdzv.handoff.pmi_bridge import Bridge
from rdzv.protocol import pmi
from rendezvous.agent.session import AgentSession


class PmiConnections:
    def __init__(self, session: AgentSession, on_failure: Callable[[str], None]) -> None:
        self._session, self._group = session, session.group
        self._on_failure = on_failure
        self._bridges: dict[int, Bridge] = {}
        self._accepting: asyncio.Task[None] | None = None
        self._has_greeted = False

    def open(self, rank: int, on_shared_memory: Callable[[str], object] = lambda _: None) -> int:
        """Returns the descriptor of the worker's end."""
        ours, theirs = socket.socketpair()
        self._bridges[rank] = self._session.pmi_bridge(rank, ours, partial(self._on_error, rank))
        self._bridges[rank].on_shared_memory = on_shared_memory
        return theirs.detach()

    def listen(self) -> dict[str, str]:
        """For the one worker of a pod, which is in another container and inherits nothing. Returns its variables."""
        listener, rank = socket.create_server(("127.0.0.1", 0)), self._group.worker_ranks[0]
        listener.setblocking(False)
        os.close(self.open(rank))  # This reports the exit of a worker that never starts MPI.
        self._accepting = asyncio.create_task(self._accept(listener, rank))
        self._accepting.add_done_callback(lambda _: listener.close())
        return self.variables(rank) | {"PMI_PORT": f"127.0.0.1:{listener.getsockname()[1]}", "PMI_ID": str(rank)}

    def variables(self, rank: int) -> dict[str, str]:
        ranks = self._group.worker_ranks
        numbers = {
            "PMI_RANK": rank,
            "PMI_SIZE": self._group.world_size,
            "MPI_LOCALRANKID": ranks.index(rank),
            "MPI_LOCALNRANKS": len(ranks),
        }
        return {name: str(number) for name, number in numbers.items()} | open_mpi.REFUSE_TO_START

    def worker_succeeded(self, rank: int) -> None:
        self._bridges[rank].process_succeeded()

    def close(self) -> None:
        if self._accepting is not None:
            self._accepting.cancel()
        for bridge in self._bridges.values():
            bridge.close()

    async def _accept(self, listener: socket.socket, rank: int) -> None:
        """Each connection is greeted on its own, since a port scan or a probe may come before the worker."""
        greetings: list[asyncio.Task[None]] = []
        try:
            while True:
                connection, _ = await asyncio.get_running_loop().sock_accept(listener)
                greetings = [each for each in greetings if not each.done()]
                greetings.append(asyncio.create_task(self._greet(connection, rank)))
        finally:
            for each in greetings:
                each.cancel()

    async def _greet(self, connection: socket.socket, rank: int) -> None:
        """On a port, PMI starts with a greeting, whose answer tells the process its rank."""
        loop, reader, lines = asyncio.get_running_loop(), pmi.LineReader(), list[bytes]()
        with connection, suppress(OSError, rdzv.InvalidRequest):
            while not lines and (data := await loop.sock_recv(connection, pmi.LINE_BYTES_MAX)):
                lines = reader.feed(data)
            if not lines or pmi.decode_line(lines[0]).get("cmd") != "initack":
                return
            if self._has_greeted:
                self._on_failure(f"rank {rank} started a second MPI program, and a generation has room for one")
                return
            self._has_greeted = True
            facts = {"size": self._group.world_size, "rank": rank, "debug": 0}
            answer = [pmi.encode_line("set", **{name: value}) for name, value in facts.items()]
            await loop.sock_sendall(connection, b"".join([pmi.encode_line("initack"), *answer]))
            # Pods of one node share no memory, so each counts as a host of its own, whatever the server would say.
            mapping, on_error = f"(vector,(0,{self._group.world_size},1))", partial(self._on_error, rank)
            self._bridges[rank] = self._session.pmi_bridge(rank, connection.dup(), on_error, mapping)

    def _on_error(self, rank: int, error: rdzv.Error) -> None:
        if not isinstance(error, rdzv.GroupFailed):  # The agent learns of that from its group.
            self._on_failure(f"the PMI connection of rank {rank} failed: {error}")
