"""A torchrun agent's part in its job. It is `rdzv run` without the workers, which are torchrun's."""

from __future__ import annotations

import asyncio
import os
import shutil
import tempfile
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from pathlib import Path

from rdzv.protocol.messages import Fault
from rendezvous.agent.bridges.relay import HOST, Relay
from rendezvous.agent.job_server import JobServer
from rendezvous.agent.session import AgentSession, grow_when_due
from rendezvous.agent.torchrun.config import Config, say
from rendezvous.agent.watch import probe
from rendezvous.agent.watch.failures import PEER_LOSS_DELAY_SECONDS, REMARKS
from rendezvous.agent.watch.monitor import Monitor, Watched


class Host:
    session: AgentSession
    _monitor: Monitor

    def __init__(self, config: Config) -> None:
        self._config = config
        self._whole_run, self._generation = AsyncExitStack(), AsyncExitStack()

    async def open(self) -> None:
        options = self._config.join
        if self._config.serves:
            server = JobServer(options, say)
            self._whole_run.push_async_callback(server.stop)
            self._whole_run.push_async_callback(server.wait_for_other_agents, self._config.finish_timeout)
            await server.start(even_if_not_local=self._config.is_host)
            options = replace(options, address=options.address or server.own_address)
        self.session = AgentSession(options, say)
        self._whole_run.push_async_callback(self.session.leave)

    async def close(self) -> None:
        await self._generation.aclose()
        await self._whole_run.aclose()

    async def join(self) -> tuple[str, int]:
        """Returns where the workers of the next generation find their store."""
        session, stack = self.session, self._generation
        if session.has_joined and session.ending is None:
            await self.report("a worker failed, as torchrun's log on that host tells")
        await stack.aclose()
        group = await session.join()
        group.on_failure(lambda error: say(str(error)))
        self._monitor = Monitor(session, Watched(self._make_probe_folder(), None), self._config.hang_times, say)
        stack.callback(self._monitor.stop)
        stack.callback(asyncio.create_task(grow_when_due(session)).cancel)
        if not self._config.relay:
            return group.master_addr, group.master_port
        await (relay := Relay(session.tunnel(), say)).start()
        stack.push_async_callback(relay.stop)  # not before, since the workers' last writes may still be on their way
        return HOST, relay.port

    async def report(self, reason: str, final: bool = False) -> None:
        """A worker that only lost a peer must not get its host benched, so the peer's agent gets the time to report."""
        group, fault = self.session.group, Fault("raised", reason)
        if (last := await asyncio.to_thread(self._monitor.complaint)) is not None:
            reason += f"; one{REMARKS[last.symptom]} ended with {last.ending}"
            fault = Fault("raised", reason, symptom=last.symptom)
        if fault.symptom == "lost_peer" and group.size > 1:
            has_ended = asyncio.Event()
            group.on_failure(lambda _: has_ended.set())
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(has_ended.wait(), PEER_LOSS_DELAY_SECONDS)
        await self.session.report(fault, final, self._config.close_timeout if final else group.timeout)

    def _make_probe_folder(self) -> Path:
        """torchrun has no other way for a backend to reach the workers than the variables that they inherit."""
        folder = Path(tempfile.mkdtemp(prefix="rdzv-"))
        self._generation.callback(shutil.rmtree, folder, ignore_errors=True)
        variables = probe.variables(folder) if self._config.with_probe else {}
        for name in (*variables, "RDZV_PROBE_RANK"):  # An outer agent's rank would stand for all of the workers here.
            self._generation.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, variables.get(name))
        return folder


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
