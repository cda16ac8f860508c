"""The agent of `rdzv run`, whose workers are processes on its own host."""

from __future__ import annotations

import asyncio
import os
import signal
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

import rdzv.aio
import rendezvous
from rdzv import tls
from rdzv.session.arguments import given_or_environment
from rendezvous.agent import checks
from rendezvous.agent.environment import shared_variables
from rendezvous.agent.job_name import choose_names
from rendezvous.agent.lifecycle import Agent, Interrupted, OnExit
from rendezvous.agent.options import RunOptions
from rendezvous.agent.process.console import Console
from rendezvous.agent.process.log_files import LogFolders
from rendezvous.agent.process.stop_signals import handle_stop_signals
from rendezvous.agent.process.supervisor_client import SupervisorClient
from rendezvous.agent.workers import LocalWorkers

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)


class Launcher(Agent):
    def __init__(self, options: RunOptions) -> None:
        self._options = replace(options, command=checks.resolve_command(options.command))
        given, console = options.join_arguments, Console()
        endpoint = given_or_environment(given["endpoint"] or None, "RDZV_ENDPOINT") or None
        self._has_private_server = endpoint is None and given["size"] == (1, 1)
        if self._has_private_server:
            for variable in tls.VARIABLES:  # They are meant for another server.
                os.environ.pop(variable, None)
        names = choose_names(given, options.command, self._has_private_server, console.say)
        super().__init__(options, given | names | {"endpoint": endpoint, "command": options.command}, console)
        self._supervisor = SupervisorClient()
        self._logs: LogFolders | None = None
        if options.log_dir is not None:
            checks.make_log_dir(options.log_dir)
            self._logs = LogFolders(options.log_dir, names["job"], console)

    async def check(self) -> None:
        """The supervisor starts up during the join, and one that has died is replaced."""
        with suppress(OSError):  # The start of the workers tries again, and reports the error as their failure.
            await self._supervisor.ensure_running()

    def make_workers(self, group: rdzv.aio.Group, on_exit: OnExit) -> LocalWorkers:
        environment = shared_variables(self.join_options.arguments, self._options.mpi)
        return LocalWorkers(self._options, environment, self._supervisor, self._logs, self.console, group, on_exit)

    def main(self) -> int:
        """Runs the job, and returns the exit code."""
        try:
            code = asyncio.run(self._main())
        except Interrupted as interruption:
            self.console.say(str(interruption))
            self.console.close(wait_for_reader=False)
            return 128 + interruption.number
        self.console.close(wait_for_reader=True)
        return code

    async def _main(self) -> int:
        async with AsyncExitStack() as stack:
            if self._has_private_server:
                token = os.urandom(16).hex()
                settings = rendezvous.Settings.model_validate({"port": 0, "token": token})
                server = await stack.enter_async_context(rendezvous.Server(settings))
                self.join_options.arguments |= {"endpoint": server.endpoint, "token": token}
            stack.push_async_callback(self._supervisor.close)
            self._handle_signals()
            return await self.serve()

    def _handle_signals(self) -> None:
        is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
        numbers = [number for number in _STOP_SIGNALS if not (number == signal.SIGHUP and is_under_nohup)]
        handle_stop_signals(numbers, self.interrupt, self.kill_workers, self.console)
        for number in _FORWARDED_SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._supervisor.forward, number)
