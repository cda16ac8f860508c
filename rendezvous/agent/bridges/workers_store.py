"""Who hosts PyTorch's store for one agent's workers, as `--store` says."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import rdzv.aio
from rdzv.protocol.endpoints import Endpoint
from rendezvous.agent.bridges import relay
from rendezvous.agent.session import AgentSession

if TYPE_CHECKING:
    from rendezvous.agent.bridges.hosted_store import HostedStore

_HOST_HAS_SUCCEEDED = "rdzv/worker-0-has-succeeded"  # a key of the agents' own store
_POLL_SECONDS = 0.5


class WorkersStore:
    def __init__(self, mode: str, say: Callable[[str], None], in_pod: bool = False) -> None:
        self._mode = mode
        self._say = say
        self._in_pod = in_pod
        self._relay: relay.Relay | None = None
        self._hosted: HostedStore | None = None
        self._announcing: asyncio.Task[object] | None = None  # It outlasts the workers, since other hosts may need it.
        self.shared_port: int | None = None  # the job's server listens there, and passes the workers' connections on
        self.variables: dict[str, str] = {}

    async def start(self, session: AgentSession, on_failure: Callable[[str], None]) -> None:
        """Raises `OSError`."""
        group = session.group
        self.variables = {"TORCHELASTIC_USE_AGENT_STORE": str(self._mode != "rank0")}
        if self._mode == "relay":
            started = relay.Relay(session.tunnel(), self._say, self._in_pod)
            await started.start()
            self._relay = started
            self.variables |= {"MASTER_ADDR": relay.HOST, "MASTER_PORT": str(started.port)}
        elif self._mode == "agent" and group.rank == 0:
            from rendezvous.agent.bridges.hosted_store import HostedStore  # Only one agent needs the core.

            self._hosted = HostedStore(self._say, on_failure)
            if group.master_port != self.shared_port:
                await self._hosted.listen(Endpoint(group.master_addr, group.master_port))

    def new_connection(self) -> asyncio.Protocol | None:
        return None if self._hosted is None else self._hosted.new_connection()

    def rank_0_succeeded(self, group: rdzv.aio.Group) -> None:
        """With `--store rank0`, the store has ended with that worker, and any host may have to explain that."""
        if self._mode == "rank0" and group.world_size > 1:
            self._announcing = asyncio.create_task(_announce(group))

    async def why_lost(self, group: rdzv.aio.Group, seconds: float) -> str | None:
        """The store closes a moment before rank 0 exits, so the word of that may come after a failure."""
        for _ in range(math.ceil(seconds / _POLL_SECONDS)):
            with suppress(rdzv.Error):
                if await group.store.check(_HOST_HAS_SUCCEEDED, timeout=math.inf):
                    advice = "--store agent keeps the store until all workers are done"
                    return f"rank 0, which hosts PyTorch's store, has already exited with 0 ({advice})"
            await asyncio.sleep(_POLL_SECONDS)
        return None

    async def workers_stopped(self, have_succeeded: bool) -> None:
        stopping, self._relay = self._relay, None
        if stopping is not None:
            await stopping.stop(drain=have_succeeded)

    def generation_ended(self) -> None:
        """Until now, other hosts' workers may have needed the store that is hosted here."""
        if self._hosted is not None:
            self._hosted.stop()
            self._hosted = None


async def _announce(group: rdzv.aio.Group) -> None:
    with suppress(rdzv.Error):
        await group.store.set(_HOST_HAS_SUCCEEDED, b"", timeout=math.inf)
