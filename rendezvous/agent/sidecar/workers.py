"""The workers of a pod in one generation: one launch of the main container's command, by order to the wrapper."""

from __future__ import annotations

import asyncio
import os
import signal
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count

from rdzv.handoff import open_mpi
from rdzv.protocol.messages import Fault
from rendezvous.agent.bridges.pmi import PmiConnections
from rendezvous.agent.console import Console
from rendezvous.agent.plan.agent import AgentPlan
from rendezvous.agent.plan.environment import command_variables, default_variables
from rendezvous.agent.session import AgentSession
from rendezvous.agent.sidecar.volume import Report, Volume, describe_ranks, until
from rendezvous.agent.watch.failures import Failure, OnExit
from rendezvous.agent.watch.memory import MemoryWatch
from rendezvous.agent.watch.monitor import Watched
from rendezvous.agent.watch.probe.reader import ProbeReader

_STDERR_SECONDS = 1.0  # The wrapper saves the end of stderr only when the command's children have gone too.


@dataclass
class ContainerWorkers:
    """The command stands for all of the pod's slots."""

    plan: AgentPlan
    variables: dict[str, str]
    volume: Volume
    console: Console
    session: AgentSession
    on_exit: OnExit
    defaults: dict[str, str]

    def __post_init__(self) -> None:
        self.group = self.session.group
        self._launch = f"{self.group.generation}-{os.urandom(4).hex()}"  # Generation numbers may repeat.
        self._had_wrapper = self.volume.report() is not None
        self._probe = ProbeReader(self.volume.probe_file, self._pid)
        self._is_stalled = False  # whether the command has failed, and is taking too long to exit
        self._pmi = PmiConnections(self.session, lambda reason: self.on_exit(Failure.of_agent(reason)))
        self._watching: asyncio.Task[None] | None = None
        self._leases, self._lifeline = count(), ExitStack()
        self.watched = Watched(self.volume.probe_folder, self.group.worker_ranks)

    async def start(self) -> None:
        group, volume = self.group, self.volume
        variables = command_variables(group) | self.variables
        if self.plan.mpi:
            variables |= self._pmi.listen()
        defaults = default_variables(len(group.worker_ranks)) | {"PYTHONUNBUFFERED": "1"}  # as torchrun's -u
        volume.publish(describe_ranks(group), variables, defaults | self.defaults)
        self._lifeline.callback(os.close, volume.hold_lifeline())
        volume.order(self._launch, "start")
        if not volume.wrapper_is_alive():
            self.console.say(f"waiting for the main container to start its command with {volume.wrapper}")
        self._watching = self.console.in_background(self._watch(), "watching the command")

    async def stop(self, number: signal.Signals) -> None:
        """The wrapper always sends TERM."""
        if self._watching is not None:
            self._watching.cancel()
        await stop_command(self.volume, self.plan.stop_seconds, self.console, is_exiting=self._is_stalled)
        self._lifeline.close()
        self._pmi.close()

    async def release(self) -> None:
        """Nothing outlives a container's command."""
        await self.stop(signal.SIGTERM)

    def run_until(self, lease_ends_at: float) -> None:
        with suppress(OSError):  # The last lease then runs out, which is safe.
            self.volume.grant_lease(self._launch, next(self._leases), lease_ends_at - time.monotonic())

    def kill(self) -> None:
        self.volume.order(self._launch, "kill")

    def _report(self) -> Report | None:
        report = self.volume.report()
        return report if report is not None and report.launch == self._launch else None

    def _pid(self) -> int | None:
        report = self._report()
        return report.pid if report is not None else None

    def _has_exited(self) -> bool:
        report = self._report()
        if report is None:
            return self._had_wrapper and self.volume.wrapper_is_gone()
        return report.code is not None or _is_over(self.volume, self._launch)

    async def _report_stalled_exit(self) -> None:
        error = await self._probe.wait_for_stalled_exit(seconds := self.plan.linger_seconds)
        self._is_stalled = True
        self.on_exit(Failure.of_stalled_exit("its command", error, seconds, b""))

    async def _watch(self) -> None:
        probing = self.console.in_background(self._report_stalled_exit(), "watching the command's exit")
        following = self.console.in_background((memory := MemoryWatch()).follow(), "watching the memory")
        try:
            await until(self._has_exited)
        finally:
            following.cancel()
            probing.cancel()
        report = self._report()
        if self.volume.wrapper_is_leaving() and self.volume.last_order() != (self._launch, "hold"):
            return  # The pod is being stopped, so the command's exit is no failure.
        if report is None or report.code is None:
            self.on_exit(Failure(Fault("died", f"its main container was killed; {memory.shortage().text}")))
        elif report.code:
            await until(lambda: _is_over(self.volume, self._launch), _STDERR_SECONDS)
            stderr, error_file = self.volume.stderr_tail(), self.volume.error_file
            if self.plan.mpi and open_mpi.has_refused(stderr.decode(errors="replace")):
                self.on_exit(Failure.of_agent(open_mpi.NEEDS_MPIRUN, final=True))
            else:
                self.on_exit(
                    Failure.of_exit("its command", report.code, stderr, self._probe, error_file, memory.shortage())
                )
        else:
            if self.plan.mpi:
                self._pmi.worker_succeeded(self.group.worker_ranks[0])
            for _ in self.group.worker_ranks:
                self.on_exit(None)


async def stop_command(volume: Volume, stop_timeout: float, console: Console, is_exiting: bool = False) -> None:
    """Returns when nothing is left of the last launch, even if an earlier sidecar ordered it.

    A command that `is_exiting` gets no TERM, only KILL after the timeout.
    """
    launch, verb = volume.last_order()
    if verb in ("start", "hold") and not is_exiting:
        volume.order(launch, "stop")
    if not await until(lambda: _is_over(volume, launch), stop_timeout):
        console.say("killing what is left of the command, and waiting for it")
        volume.order(launch, "kill")
        await until(lambda: _is_over(volume, launch))


def _is_over(volume: Volume, launch: str) -> bool:
    """A dead wrapper ends the launch too: it is the container's first process, and all others die with it."""
    report = volume.report()
    return (report is not None and report.launch == launch and not report.busy) or not volume.wrapper_is_alive()
