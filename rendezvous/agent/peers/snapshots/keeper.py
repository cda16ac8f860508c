"""An agent's snapshots over all generations: with a seat it serves its workers, and as a spare it offers them."""

from __future__ import annotations

import asyncio
import math
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import rdzv
from rdzv.protocol.messages import VERSION
from rdzv.protocol.snapshots import Held, Offer
from rendezvous.agent.console import Console
from rendezvous.agent.peers.connection import Connection
from rendezvous.agent.peers.link import PeerLink
from rendezvous.agent.peers.snapshots.generation import GenerationSnapshots
from rendezvous.agent.peers.snapshots.memory import Snapshot, SnapshotMemory
from rendezvous.agent.peers.snapshots.port import WorkerChannel, WorkersPort
from rendezvous.agent.peers.snapshots.transfer import Transfers
from rendezvous.agent.session import AgentSession

_POLL_SECONDS = 0.1
_GENERATIONS_KEPT = 8


class SnapshotKeeper:
    def __init__(self, session: AgentSession, link: PeerLink, console: Console) -> None:
        self._session, self._console = session, console
        self._memory = SnapshotMemory()
        self._transfers = Transfers(self._memory, link.keys, lambda: session.briefing.peers)
        link.serve_snapshots = self._serve_peer
        self._reached: deque[tuple[float, int, int]] = deque(maxlen=_GENERATIONS_KEPT)  # launch, generation and step
        self._port: WorkersPort | None = None
        self._current: GenerationSnapshots | None = None
        self._offering: asyncio.Task[None] | None = None
        self._said: set[str] = set()

    @property
    def variables(self) -> dict[str, str]:
        return {} if self._port is None else {"RDZV_SNAPSHOTS": self._port.name}

    @property
    def moved_at(self) -> float:
        return self._memory.moved_at if self._current is not None else -math.inf

    def open(self, path: Path | None) -> None:
        with suppress(OSError):  # Only Linux has such sockets. A worker that wants snapshots says that it has none.
            self._port = WorkersPort(path, self._greet)

    def close(self) -> None:
        if self._offering is not None:
            self._offering.cancel()
        if self._port is not None:
            self._port.close()
        self._memory.close()

    def begin(self) -> None:
        """Before a generation's workers start."""
        self._current = GenerationSnapshots(
            self._session, self._memory, self._transfers, self._offer, self._console, self._said
        )

    async def end(self) -> None:
        """Once they have all gone."""
        current, self._current = self._current, None
        if current is not None:
            await current.close()
            if current.step is not None:
                self._reached.append((self._memory.run, current.number, current.step))
                self._offer_while_spare()

    def _greet(self, channel: WorkerChannel, message: list[Any]) -> None:
        match message:
            case ["restore", version, generation, rank, *request] if version == VERSION:
                if self._current is not None and self._current.number == generation:
                    return self._current.add(channel, rank, *request)
                channel.send("off", f"generation {generation} is over")
            case _:
                channel.send("off", "the agent has another release of rdzv")
        return channel.close()

    async def _serve_peer(self, connection: Connection) -> None:
        self._offer_while_spare()
        await self._transfers.serve(connection)

    async def _offer(self, world_size: int | None) -> Offer:
        """At another size, the server must know whether the state is replicated. None stands for an unknown size."""
        memory, spec = self._memory, self._session.options.config.job_spec

        async def describe(snapshot: Snapshot) -> Held:
            may_differ = spec.smallest < spec.largest if world_size is None else world_size != snapshot.held.world_size
            return await memory.with_digest(snapshot) if may_differ else snapshot.held

        reached = [(generation, step) for run, generation, step in self._reached if run == memory.run]
        return Offer(memory.run, memory.floor, await asyncio.gather(*map(describe, memory)), reached)

    def _offer_while_spare(self) -> None:
        self._offering = self._offering or self._console.in_background(self._keep_offering(), "offering snapshots")

    async def _keep_offering(self) -> None:
        """A host that has lost its seat, as to a cordon, may have the only copy."""
        session, memory, offered_to = self._session, self._memory, 0
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            peers, seated_in = session.briefing.peers, session.group.generation if session.has_joined else 0
            if peers is not None and peers.generation > max(offered_to, seated_in):
                offered_to = peers.generation
                with suppress(rdzv.Error):
                    if answer := await session.offer_as_spare(offered_to, await self._offer(None)):
                        memory.belong_to(answer[0])
                        memory.outdate(answer[1])
