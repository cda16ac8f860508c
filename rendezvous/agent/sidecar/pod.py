"""The agent of a pod. It is in the job only while the pod's main container is running the wrapper."""

from __future__ import annotations

import asyncio
import signal

import rdzv.aio
from rendezvous.agent.bridges.workers_store import WorkersStore
from rendezvous.agent.environment import client_variables
from rendezvous.agent.lifecycle import Agent, OnExit
from rendezvous.agent.plan.sidecar import SidecarPlan
from rendezvous.agent.process.console import Console
from rendezvous.agent.sidecar.outcome import join_unless_closed
from rendezvous.agent.sidecar.volume import Volume, until
from rendezvous.agent.sidecar.workers import ContainerWorkers, stop_command

# The token is left out because the volume is no secret, and the host because pods of one node share no loopback.
_PASSED_TO_COMMAND = ("endpoint", "address", "ttl", "reconnect_grace")


class PodAgent(Agent):
    def __init__(self, plan: SidecarPlan) -> None:
        super().__init__(plan.agent, Console())
        self.plan = plan
        for notice in plan.notices:
            self.console.say(notice)
        self.workers_store = WorkersStore(plan.agent.store, self.console.say, in_pod=True)
        self.volume = Volume(plan.folder, plan.agent.has_probe, self.join_options.session.tls)
        self.variables = client_variables(self.join_options, _PASSED_TO_COMMAND)  # for the command
        self.running_group: rdzv.aio.Group | None = None
        self._is_joining = False
        self._wrapper_watch: asyncio.Task[None] | None = None

    async def check(self) -> None:
        """A pod with no main container must not join: its image may never arrive, or it may be terminating."""
        volume, self.running_group = self.volume, None
        await stop_command(
            volume, self.plan.agent.stop_seconds, self.console
        )  # An earlier sidecar may have started one.
        volume.unpublish()
        if volume.report() is None and not self.plan.join_at_once:
            self.console.say(f"this pod joins once its main container has started {volume.wrapper}")
            await until(volume.wrapper_is_ready)
        elif volume.wrapper_is_gone() or volume.wrapper_is_leaving():
            self.console.say("the main container has ended: this pod stays out of the job until it is back")
            await until(volume.wrapper_is_ready)
        self._wrapper_watch = self._wrapper_watch or asyncio.create_task(self._leave_with_wrapper())

    async def join(self) -> rdzv.aio.Group:
        self._is_joining = True
        try:
            if self.plan.once and self._group is None:
                return await join_unless_closed(super().join, self.join_options.session)
            return await super().join()
        finally:
            self._is_joining = False

    def make_workers(self, group: rdzv.aio.Group, on_exit: OnExit) -> ContainerWorkers:
        self.running_group = group
        return ContainerWorkers(
            self.plan.agent, self.variables | self.workers_store.variables, self.volume, self.console, group, on_exit
        )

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

    async def _leave_with_wrapper(self) -> None:
        """The kubelet stops a sidecar only after the main container, so the wrapper learns of a stop first.

        A wrapper that is killed during a generation is left to `ContainerWorkers`, which reports it as a death.
        """
        volume = self.volume
        await until(lambda: volume.wrapper_is_leaving() or (self._is_joining and volume.wrapper_is_gone()))
        self.interrupt(signal.SIGTERM)
