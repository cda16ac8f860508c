"""The PMI connections of one host's workers in one generation, for `--mpi`."""

from __future__ import annotations

import asyncio
import os
import socket
from collections.abc import Callable
from functools import partial

import rdzv
import rdzv.aio
from rdzv.handoff import open_mpi
from rdzv.handoff.pmi_bridge import Bridge
from rdzv.protocol import pmi


class PmiConnections:
    def __init__(self, group: rdzv.aio.Group, on_failure: Callable[[str], None]) -> None:
        self._group = group
        self._on_failure = on_failure
        self._bridges: dict[int, Bridge] = {}
        self._accepting: asyncio.Task[None] | None = None

    def open(self, rank: int) -> int:
        """Returns the descriptor of the worker's end."""
        ours, theirs = socket.socketpair()
        self._bridge(rank, ours)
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

    def _bridge(self, rank: int, connection: socket.socket) -> None:
        group, on_error = self._group, partial(self._on_error, rank)
        is_first = rank == group.worker_ranks[0]
        self._bridges[rank] = Bridge(group._link, group.generation, rank, connection, on_error, reports_waits=is_first)

    async def _accept(self, listener: socket.socket, rank: int) -> None:
        """On a port, PMI starts with a greeting, whose answer tells the process its rank."""
        loop = asyncio.get_running_loop()
        connection, _ = await loop.sock_accept(listener)
        await loop.sock_recv(connection, pmi.LINE_BYTES_MAX)
        facts = {"size": self._group.world_size, "rank": rank, "debug": 0}
        lines = [
            pmi.encode_line("initack"),
            *(pmi.encode_line("set", **{name: value}) for name, value in facts.items()),
        ]
        await loop.sock_sendall(connection, b"".join(lines))
        self._bridge(rank, connection)

    def _on_error(self, rank: int, error: rdzv.Error) -> None:
        if not isinstance(error, rdzv.GroupFailed):  # The agent learns of that from its group.
            self._on_failure(f"the PMI connection of worker {rank} failed: {error}")
