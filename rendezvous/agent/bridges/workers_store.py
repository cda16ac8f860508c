"""Who hosts PyTorch's store for one agent's workers, as `--store` says."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

import rdzv.aio
from rdzv.local_users import can_tell_users
from rdzv.protocol.endpoints import Endpoint, is_loopback
from rendezvous.agent.bridges import relay
from rendezvous.agent.bridges.knock import Knocker
from rendezvous.agent.session import AgentSession

if TYPE_CHECKING:
    from rendezvous.agent.bridges.hosted_store import HostedStore

_WHY_GONE = "rdzv/why-the-workers-store-has-gone"  # a key of the agents' own store
_POLL_SECONDS, _ANNOUNCE_SECONDS = 0.5, 2.0
_RELAY_WORKERS_MIN = 4096  # With fewer, a relay saves under a second.


class WorkersStore:
    def __init__(
        self,
        mode: str,
        say: Callable[[str], None],
        in_pod: bool = False,
        relay_option: str = "--store relay",
        drops_prefix: bool = False,
    ) -> None:
        self._mode = mode
        self._say = say
        self._in_pod, self._relay_option, self._drops_prefix = in_pod, relay_option, drops_prefix
        self._has_advised = False
        self._relay: relay.Relay | None = None
        self._hosted: HostedStore | None = None
        self._announcing: asyncio.Task[object] | None = None  # It outlasts the workers, since other hosts may need it.
        self._knocking: asyncio.Task[None] | None = None
        self.shared_port: int | None = None  # the job's server listens there, and passes the workers' connections on
        self.variables: dict[str, str] = {}
        self.at_rank_0: Endpoint | None = None  # if that host's agent hosts it

    async def start(self, session: AgentSession, on_failure: Callable[[str], None]) -> None:
        """Raises `OSError`."""
        group, is_open = session.group, session.options.session.token is None
        master = Endpoint(group.master_addr, group.master_port)
        if not (is_open or self._in_pod or self._mode == "rank0" or can_tell_users() or group.restarts):
            self._say("this system cannot tell local users apart, so the workers' store is open to all of them")
        self.variables = {"TORCHELASTIC_USE_AGENT_STORE": str(self._mode != "rank0")}
        if self._mode == "agent" and group.rank == 0:
            from rendezvous.agent.bridges.hosted_store import HostedStore  # Only one agent needs the core.

            self._hosted = HostedStore(self._say, on_failure, self._drops_prefix)
        session.release_port()  # after that slow import, so that the port is free only for an instant
        if self._mode == "relay":
            started = relay.Relay(session.tunnel(), self._say, is_open, self._in_pod)
            await started.start()
            self._relay = started
            self.variables |= {"MASTER_ADDR": relay.HOST, "MASTER_PORT": str(started.port)}
        elif group.rank == 0 and group.world_size >= max(_RELAY_WORKERS_MIN, 2 * group.size) and not self._has_advised:
            self._has_advised = True
            self._say(f"{group.world_size} workers would make their process groups sooner with {self._relay_option}")
        if self._mode != "agent":
            return
        self.at_rank_0 = master
        if group.size == 1 and not is_loopback(master.host):
            master = master._replace(host=relay.HOST)
            self.variables |= dict.fromkeys(["MASTER_ADDR", *["PET_MASTER_ADDR"] * self._in_pod], master.host)
        if self._hosted is not None:
            if not is_open:
                self._hosted.close_to_others(session.secret, group.size, self._in_pod)
            if master.port != self.shared_port:
                await self._hosted.listen(master)
        if group.size > 1 and not is_open:
            knocker = Knocker(master, session.secret, group.rank, can_tell_users() and not self._in_pod)
            self._knocking = asyncio.create_task(knocker.run())

    def new_connection(self) -> asyncio.Protocol | None:
        return None if self._hosted is None else self._hosted.new_connection()

    def rank_0_succeeded(self, group: rdzv.aio.Group) -> None:
        """With `--store rank0`, the store has ended with that worker, and any host may have to explain that."""
        if self._mode == "rank0" and group.world_size > 1:
            advice = "--store agent keeps the store until all workers are done"
            why = f"rank 0, which hosts PyTorch's store, has already exited with 0 ({advice})"
            self._announcing = asyncio.create_task(_announce(group, why, math.inf))

    async def leaves_early(self, group: rdzv.aio.Group, reason: str) -> None:
        """The workers here have succeeded, but those of other hosts may still need the store."""
        if self._hosted is not None and group.size > 1:
            self._say("PyTorch's store ends with this agent, so a worker that still needs it will fail")
            await _announce(group, f"PyTorch's store has ended with node rank 0, since {reason}", _ANNOUNCE_SECONDS)

    async def why_lost(self, group: rdzv.aio.Group, seconds: float) -> str | None:
        """The store closes a moment before rank 0 exits, so the word of that may come after a failure."""
        for _ in range(math.ceil(seconds / _POLL_SECONDS)):
            with suppress(rdzv.Error):
                if await group.store.check(_WHY_GONE, timeout=math.inf):
                    return (await group.store.get(_WHY_GONE, timeout=math.inf)).decode()
            await asyncio.sleep(_POLL_SECONDS)
        return None

    async def workers_stopped(self, have_succeeded: bool) -> None:
        stopping, self._relay = self._relay, None
        if stopping is not None:
            await stopping.stop(drain=have_succeeded)

    def generation_ended(self) -> None:
        """Until now, other hosts' workers may have needed the store that is hosted here."""
        if self._knocking is not None:
            self._knocking.cancel()
        if self._hosted is not None:
            self._hosted.stop()
            self._hosted = None


async def _announce(group: rdzv.aio.Group, why: str, timeout: float) -> None:
    with suppress(rdzv.Error):
        await group.store.set(_WHY_GONE, why, timeout=timeout)
