"""One run of the main container's command, by order to the wrapper."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Callable

import rdzv.aio
from rendezvous.agent.diagnosis.failures import Failure
from rendezvous.agent.environment import default_variables
from rendezvous.agent.process.console import Console
from rendezvous.agent.process.probe.reader import ProbeReader
from rendezvous.agent.sidecar.ranks import command_variables, describe_ranks
from rendezvous.agent.sidecar.volume import Report, Volume, until

_STDERR_SECONDS = 1.0  # the end of stderr comes when the command's children have gone too


class Launch:
    """The command stands for all of the pod's slots."""

    def __init__(
        self,
        volume: Volume,
        variables: dict[str, str],
        stop_timeout: float,
        linger_timeout: float,
        console: Console,
        group: rdzv.aio.Group,
        on_exit: Callable[[Failure | None], None],
    ) -> None:
        self._volume = volume
        self._variables = variables
        self._stop_timeout = stop_timeout
        self._linger_timeout = linger_timeout
        self._console = console
        self._group = group
        self._on_exit = on_exit
        self._id = f"{group.generation}-{os.urandom(4).hex()}"  # a server without state may repeat a generation
        self._had_wrapper = volume.report() is not None
        self._probe = ProbeReader(volume.probe_file, self._pid)
        self._is_stalled = False  # whether the command has failed, and is taking too long to exit
        self._watching: asyncio.Task[None] | None = None

    async def start(self) -> None:
        group, volume = self._group, self._volume
        variables = command_variables(group) | self._variables
        volume.publish(describe_ranks(group), variables, default_variables(len(group.worker_ranks)))
        volume.order(self._id, "start")
        if not volume.wrapper_is_alive():
            self._console.say(f"waiting for the main container to start its command with {volume.wrapper}")
        self._watching = asyncio.create_task(self._watch())

    async def stop(self, number: signal.Signals = signal.SIGTERM) -> None:
        if self._watching is not None:
            self._watching.cancel()
        await end_command(self._volume, self._stop_timeout, self._console, is_exiting=self._is_stalled)

    def kill(self) -> None:
        self._volume.order(self._id, "kill")

    def forward(self, number: signal.Signals) -> None:
        """The kubelet sends a sidecar nothing that is meant for the command."""

    def _report(self) -> Report | None:
        report = self._volume.report()
        return report if report is not None and report.launch == self._id else None

    def _pid(self) -> int | None:
        report = self._report()
        return report.pid if report is not None else None

    def _has_exited(self) -> bool:
        report = self._report()
        if report is None:
            return self._had_wrapper and self._volume.wrapper_is_gone()
        return report.code is not None or _is_over(self._volume, self._id)

    async def _report_stalled_exit(self) -> None:
        ending = await self._probe.watch(seconds := self._linger_timeout)
        self._is_stalled = True
        self._on_exit(Failure.of_stalled_exit("its command", ending, seconds, b""))

    async def _watch(self) -> None:
        probing = asyncio.create_task(self._report_stalled_exit())
        try:
            await until(self._has_exited)
        finally:
            probing.cancel()
        report = self._report()
        if self._volume.wrapper_is_leaving():  # whatever befalls the command is then part of leaving
            return
        if report is None or report.code is None:
            self._on_exit(Failure("died", "its main container was killed, perhaps for lack of memory"))
        elif report.code:
            await until(lambda: _is_over(self._volume, self._id), _STDERR_SECONDS)
            stderr, error_file = self._volume.stderr_tail(), self._volume.error_file
            self._on_exit(Failure.of_exit("its command", report.code, stderr, self._probe, error_file))
        else:
            for _ in self._group.worker_ranks:
                self._on_exit(None)


async def end_command(volume: Volume, stop_timeout: float, console: Console, is_exiting: bool = False) -> None:
    """Returns when nothing is left of the last launch, even if an earlier sidecar ordered it.

    A command that `is_exiting` already gets no signal but KILL.
    """
    launch, verb = volume.last_order()
    if verb == "start" and not is_exiting:
        volume.order(launch, "stop")
    if not await until(lambda: _is_over(volume, launch), stop_timeout):
        console.say("killing what is left of the command, and waiting for it")
        volume.order(launch, "kill")
        await until(lambda: _is_over(volume, launch))


def _is_over(volume: Volume, launch: str) -> bool:
    """A container's processes end with its first one, which is the wrapper."""
    report = volume.report()
    return (report is not None and report.launch == launch and not report.busy) or not volume.wrapper_is_alive()
