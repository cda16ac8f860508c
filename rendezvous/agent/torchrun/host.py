"""A torchrun agent's part in its job. It is `rdzv run` without the workers, which are torchrun's."""

from __future__ import annotations

import asyncio
import os
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import torch

import rdzv
from rdzv.aio.timeouts import within
from rdzv.launchers import torchrun_job_name
from rdzv.protocol.messages import Fault
from rdzv.protocol.tokens import is_job_token
from rdzv.session.arguments import given_or_environment
from rendezvous.agent.bridges.workers_store import WorkersStore
from rendezvous.agent.job_server import JobServer
from rendezvous.agent.listing import Listing, describe_launch
from rendezvous.agent.peers.neighbourhood import Neighbourhood
from rendezvous.agent.plan.environment import ACCESS_VARIABLES, NCCL_ERROR_HANDLING, access_variables
from rendezvous.agent.private_files import guarded_folder
from rendezvous.agent.record_files import Ending
from rendezvous.agent.session import AgentSession, grow_when_due
from rendezvous.agent.torchrun.config import TOKENS_BEHIND, Config, say
from rendezvous.agent.torchrun.guard import Guard
from rendezvous.agent.watch import probe
from rendezvous.agent.watch.failures import PEER_LOSS_DELAY_SECONDS, REMARKS, signature_of
from rendezvous.agent.watch.monitor import Monitor, Watched

_STOP_SECONDS = 32.0  # torchrun gives its workers 30.


class Host:
    session: AgentSession
    _monitor: Monitor
    _server: JobServer
    _listing: Listing
    _neighbourhood: Neighbourhood

    def __init__(self, config: Config) -> None:
        self._config = config
        self.trouble: rdzv.Unavailable | None = None  # for which the workers must stop without the server's word
        self._whole_run, self._generation = AsyncExitStack(), AsyncExitStack()
        self._guarding = ExitStack()  # while there are workers
        self._store = WorkersStore(
            config.store, say, relay_option="--rdzv-conf store=relay", drops_prefix=torch.__version__ < "2.6"
        )

    async def open(self) -> None:
        options, server = self._config.join, JobServer(self._config.join, say)
        self._server = server
        if self._config.serves:
            self._whole_run.push_async_callback(server.stop)
            self._whole_run.push_async_callback(server.wait_for_other_agents, self._config.finish_timeout)
            await server.start(even_if_not_local=self._config.is_host)
            options = replace(options, address=options.address or server.own_address)
        self.session = AgentSession(options, say)
        server.belongs_to(self.session.name)
        about, ending = describe_launch(options.command), Ending("stopped", "its torchrun has ended")
        self._listing = Listing(self.session, about, None, lambda: server.server is not None)
        self._whole_run.push_async_callback(self._listing.finish, ending)
        self._whole_run.push_async_callback(self.session.leave)
        self._neighbourhood = Neighbourhood(self.session, dict(os.environ), lambda: server.server is not None, say)
        self._whole_run.push_async_callback(self._neighbourhood.close)
        await self._neighbourhood.open(self._config.peer_port)

    async def close(self) -> None:
        await self._generation.aclose()
        await self._whole_run.aclose()

    async def leave_after_signal(self, have_workers_succeeded: bool) -> None:
        self._server.begin_leaving()
        if have_workers_succeeded:
            await self.session.leave_exit_barrier()
        self._guarding.close()
        await self.session.leave()
        await self._server.wait_for_other_workers(_STOP_SECONDS, lambda: False)
        await self._listing.finish(Ending("stopped", "its torchrun was stopped by a signal"))
        await self._generation.aclose()

    async def join(self) -> tuple[str, int]:
        """Returns where the workers of the next generation find their store."""
        session, stack = self.session, self._generation
        if session.has_joined and session.ending is None and self.trouble is None:
            await self.report("a worker failed, as torchrun's log on that host tells")
        defaults = None
        while defaults is None:  # The generation may end before its workers can start.
            await stack.aclose()
            self.trouble = None
            await self._neighbourhood.keep_promises()
            group = await session.join()
            group.on_failure(lambda error: say(str(error)))
            if await self._start_store():
                defaults = await self._neighbourhood.begin(self._store.at_rank_0, self._note_trouble)
        self._pass_on(defaults | {name: os.environ.get(name, value) for name, value in NCCL_ERROR_HANDLING.items()}, ())
        self._listing.refresh()
        stack.callback(self._guarding.close)
        self._guarding.callback((guard := Guard()).close)
        self._neighbourhood.guard(guard)
        self._guarding.callback(self._neighbourhood.guard, None)
        place = {"MASTER_ADDR": group.master_addr, "MASTER_PORT": str(group.master_port)} | self._store.variables
        self._pass_on_token(group.job, master := (place["MASTER_ADDR"], int(place["MASTER_PORT"])))
        self._monitor = Monitor(session, Watched(self._make_probe_folder(), None), self._config.hang_times, say)
        stack.callback(self._monitor.stop)
        stack.push_async_callback(self._monitor.flush)
        stack.callback(asyncio.create_task(grow_when_due(session)).cancel)
        return master

    def _note_trouble(self, trouble: rdzv.Unavailable) -> None:
        self.trouble = trouble
        self._neighbourhood.give_up()

    async def _start_store(self) -> bool:
        """It stays until the next join or the end, since the workers' last writes may still be on their way."""
        self._generation.callback(self._store.generation_ended)
        self._generation.push_async_callback(self._store.workers_stopped, have_succeeded=False)
        try:
            await self._store.start(self.session, lambda reason: self._note_trouble(rdzv.Unavailable(reason)))
        except OSError as error:
            fault = Fault("raised", f"the workers' store could not be started: {error}")
            await self.session.report(fault, False, self.session.group.timeout)
            return False
        return True

    async def finish(self, seconds: float) -> None:
        self._guarding.close()
        await self._monitor.flush()
        await self.session.pass_exit_barrier(seconds, "--rdzv-conf finish_timeout", say)

    async def report(self, reason: str, final: bool = False) -> None:
        """A worker that only lost a peer must not get its host benched, so the peer's agent gets the time to report."""
        group, fault = self.session.group, Fault("raised", reason)
        if (last := await asyncio.to_thread(self._monitor.last_word)) is not None:
            reason += f"; one{REMARKS[last.symptom]} ended with {last.ending}"
            fault = Fault("raised", reason, "", last.symptom, "" if last.symptom else signature_of(last.ending or ""))
        if fault.symptom == "lost_peer" and group.size > 1:
            has_ended = asyncio.Event()
            group.on_failure(lambda _: has_ended.set())
            with suppress(TimeoutError):
                await within(PEER_LOSS_DELAY_SECONDS, has_ended.wait())
        await self.session.report(fault, final, self._config.close_timeout if final else group.timeout)

    def _pass_on_token(self, job: str, master: tuple[str, int]) -> None:
        """For the job that a bare `rdzv.join()` in the workers enters."""
        token = self.session.options.session.token
        if token is None or token.is_given or "RDZV_TOKEN" in os.environ:  # Else they find the user's secret too.
            if token is not None and is_job_token(token.text) and not given_or_environment(None, "RDZV_JOB"):
                self._pass_on({"RDZV_JOB": job}, ["RDZV_GENERATION"])  # It would open no job of another name.
            workers_job = given_or_environment(None, "RDZV_JOB") or torchrun_job_name(job, *master)
            variables = access_variables(token, workers_job)
            self._pass_on(variables, ACCESS_VARIABLES)
            if token is not None:
                TOKENS_BEHIND[variables["RDZV_TOKEN"]] = token.text

    def _pass_on(self, variables: Mapping[str, str], replaced: Iterable[str]) -> None:
        """torchrun has no other way for a backend to reach the workers than the variables that they inherit."""
        for name in {*variables, *replaced}:
            self._generation.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, variables.get(name))

    def _make_probe_folder(self) -> Path:
        folder = Path(tempfile.mkdtemp(prefix="rdzv-", dir=guarded_folder(Path(tempfile.gettempdir()))))
        self._generation.callback(shutil.rmtree, folder, ignore_errors=True)
        variables = probe.variables(folder) if self._config.with_probe else {}
        self._pass_on(variables, ["RDZV_PROBE_RANK"])  # An outer agent's rank would stand for all of the workers here.
        return folder


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value
