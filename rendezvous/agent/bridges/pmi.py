"""The PMI connections of one host's workers in one generation, for `rdzv run --mpi`."""

from __future__ import annotations

import socket
from collections.abc import Callable
from functools import partial

import rdzv
import rdzv.aio
from rdzv.handoff import open_mpi
from rdzv.handoff.pmi_bridge import Bridge


class PmiConnections:
    def __init__(self, group: rdzv.aio.Group, on_failure: Callable[[str], None]) -> None:
        self._group = group
        self._on_failure = on_failure
        self._bridges: dict[int, Bridge] = {}

    def open(self, rank: int) -> int:
        """Returns the descriptor of the worker's end."""
        ours, theirs = socket.socketpair()
        link, on_error, is_first = self._group._link, partial(self._on_error, rank), not self._bridges
        self._bridges[rank] = Bridge(link, self._group.generation, rank, ours, on_error, reports_waits=is_first)
        return theirs.detach()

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
        for bridge in self._bridges.values():
            bridge.close()

    def _on_error(self, rank: int, error: rdzv.Error) -> None:
        if not isinstance(error, rdzv.GroupFailed):  # The agent learns of that from its group.
            self._on_failure(f"the PMI connection of worker {rank} failed: {error}")
