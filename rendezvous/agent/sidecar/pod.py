"""The agent of a pod. It is in the job only while the pod's main container is running the wrapper."""

from __future__ import annotations

import asyncio
import signal
from contextlib import suppress

import rdzv.aio
from rdzv.session.arguments import given_or_environment
from rendezvous.agent.bridges.workers_store import WorkersStore
from rendezvous.agent.console import Console
from rendezvous.agent.lifecycle import Agent, Interrupted
from rendezvous.agent.plan.environment import access_variables, client_variables
from rendezvous.agent.plan.sidecar import SidecarPlan
from rendezvous.agent.session import ask_for_outcome
from rendezvous.agent.sidecar.http import serve_http
from rendezvous.agent.sidecar.volume import Volume, until
from rendezvous.agent.sidecar.workers import ContainerWorkers, stop_command
from rendezvous.agent.watch.failures import OnExit
from rendezvous.agent.workers.stop_signals import handle_stop_signals

# The host is left out because pods of one node share no loopback.
_PASSED_TO_COMMAND = ("endpoint", "address", "ttl", "reconnect_grace")
_RECHECK_SECONDS = 2.0


class PodAgent(Agent):
    def __init__(self, plan: SidecarPlan) -> None:
        super().__init__(plan.agent, Console())
        self.plan = plan
        for notice in plan.notices:
            self.console.say(notice)
        self.workers_store = WorkersStore(plan.agent.store, self.console.say, in_pod=True)
        session = self.join_options.session
        token = access_variables(session.token, session.job).get("RDZV_TOKEN")
        self.volume = Volume(plan.folder, plan.agent.has_probe, session.tls, token)
        self.snapshots_socket = self.volume.snapshots_socket
        self.variables = client_variables(self.join_options, _PASSED_TO_COMMAND)  # for the command
        self.running_group: rdzv.aio.Group | None = None
        self._is_joining = False
        self._wrapper_watch: asyncio.Task[None] | None = None

    async def check(self) -> None:
        """A pod with no main container must not join: its image may never arrive, or it may be terminating."""
        volume, self.running_group = self.volume, None
        # An earlier sidecar may have started a command.
        await stop_command(volume, self.plan.agent.stop_seconds, self.console)
        volume.unpublish()
        if volume.report() is None and not self.plan.join_at_once:
            self.console.say(f"this pod joins once its main container has started {volume.wrapper}")
            await until(volume.wrapper_is_ready)
        elif volume.wrapper_is_gone() or volume.wrapper_is_leaving():
            self.console.say("the main container has ended: this pod stays out of the job until it is back")
            await until(volume.wrapper_is_ready)
        self._wrapper_watch = self._wrapper_watch or self.console.in_background(
            self._leave_with_wrapper(), "watching the wrapper"
        )

    async def join(self) -> rdzv.aio.Group:
        self._is_joining = True
        try:
            if self.plan.once and not self.session.has_joined:
                return await self._join_unless_closed()
            return await super().join()
        finally:
            self._is_joining = False

    def make_workers(self, on_exit: OnExit, defaults: dict[str, str]) -> ContainerWorkers:
        self.running_group, variables = self.session.group, self.variables | self.workers_store.variables
        return ContainerWorkers(self.plan.agent, variables, self.volume, self.console, self.session, on_exit, defaults)

    def planned_stop_began(self) -> None:
        launch, verb = self.volume.last_order()
        if verb == "start":
            self.volume.order(launch, "hold")

    async def serve(self) -> int:
        try:
            return await super().serve()
        finally:
            if self._wrapper_watch is not None:
                self._wrapper_watch.cancel()
            self.running_group = self._wrapper_watch = None

    async def _join_unless_closed(self) -> rdzv.aio.Group:
        """For `--once`: a pod that comes after its job has closed takes the outcome, and does not start it again."""
        await self._raise_outcome(0)
        joining = asyncio.create_task(self.session.join())
        rechecking = asyncio.create_task(self._raise_outcome(_RECHECK_SECONDS))  # It may have closed in between.
        try:
            await asyncio.wait([joining, rechecking], return_when=asyncio.FIRST_COMPLETED)
            if not joining.done() and isinstance(closed := rechecking.exception(), rdzv.JobClosed):
                raise closed
            return await joining
        finally:
            joining.cancel()
            rechecking.cancel()
            await asyncio.gather(joining, rechecking, return_exceptions=True)

    async def _raise_outcome(self, delay: float) -> None:
        await asyncio.sleep(delay)
        outcome, launch_id = await ask_for_outcome(self.join_options), given_or_environment(None, "RDZV_LAUNCH_ID")
        if outcome is not None and launch_id in (None, *outcome["launch_ids"]):
            failed, reason = outcome["failed"], outcome["reason"]
            ending = f"failed: {reason}" if failed else "finished"
            raise rdzv.JobClosed(f"job {self.join_options.job!r} has already {ending}", failed, reason)

    async def _leave_with_wrapper(self) -> None:
        """The kubelet stops a sidecar only after the main container, so the wrapper learns of a stop first.

        A wrapper that is killed during a generation is left to `ContainerWorkers`, which reports it as a death.
        """
        volume = self.volume
        await until(lambda: volume.wrapper_is_leaving() or (self._is_joining and volume.wrapper_is_gone()))
        self.interrupt(signal.SIGTERM)


def run_sidecar(agent: PodAgent) -> None:
    """Raises `CannotListen`, or another `OSError` if the volume cannot be used."""
    try:
        asyncio.run(_main(agent))
    finally:
        agent.console.close(wait_for_reader=False)


async def _main(agent: PodAgent) -> None:
    plan, stopped = agent.plan, asyncio.Event()

    def stop(number: signal.Signals) -> None:
        stopped.set()
        agent.interrupt(number)

    handle_stop_signals((signal.SIGTERM, signal.SIGINT), stop, agent.kill_workers, agent.console)
    agent.volume.prepare()  # The main container starts once a probe has passed, and needs the wrapper then.
    async with serve_http(plan.http_port, plan.probe_address, lambda: agent.running_group) as url:
        agent.console.say(f"listening on {url}")
        agent.variables["RDZV_SIDECAR_URL"] = url
        await _serve_job(agent, stopped)
        await stopped.wait()  # The kubelet would restart a sidecar that exits.


async def _serve_job(agent: PodAgent, stopped: asyncio.Event) -> None:
    """Passes the job's outcome to the wrapper, unless the sidecar is stopped first."""
    if agent.volume.last_order()[1] == "exit":
        agent.console.say("this pod's part in the job is already over")
        return
    while not stopped.is_set():
        with suppress(Interrupted):  # The agent leaves when the main container ends, and joins when that is back.
            code = await agent.serve()
            agent.volume.order(code, "exit")
            agent.console.say(f"the main container is to exit with code {code}")
            return
