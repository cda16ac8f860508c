"""Who hosts PyTorch's store for one agent's workers, as `--store` says."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

import rdzv.aio
from rdzv.protocol.endpoints import Endpoint
from rendezvous.agent.bridges import relay

if TYPE_CHECKING:
    from rendezvous.agent.bridges.hosted_store import HostedStore


class WorkersStore:
    def __init__(self, mode: str, say: Callable[[str], None], in_pod: bool = False) -> None:
        self._mode = mode
        self._say = say
        self._in_pod = in_pod
        self._relay: relay.Relay | None = None
        self._hosted: HostedStore | None = None
        self.shared_port: int | None = None  # the job's server listens there, and passes the workers' connections on
        self.variables: dict[str, str] = {}

    async def start(self, group: rdzv.aio.Group, on_failure: Callable[[str], None]) -> None:
        """Raises `OSError`."""
        self.variables = {"TORCHELASTIC_USE_AGENT_STORE": str(self._mode != "rank0")}
        if self._mode == "relay":
            started = relay.Relay(group, self._say, self._in_pod)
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

    async def workers_stopped(self, have_succeeded: bool) -> None:
        stopping, self._relay = self._relay, None
        if stopping is not None:
            await stopping.stop(drain=have_succeeded)

    def generation_ended(self) -> None:
        """Until now, other hosts' workers may have needed the store that is hosted here."""
        if self._hosted is not None:
            self._hosted.stop()
            self._hosted = None
