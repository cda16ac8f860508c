"""The agent of `rdzv run`, whose workers are processes on its own host."""

from __future__ import annotations

import asyncio
import hashlib
import shlex
import signal
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

import rdzv
import rdzv.aio
from rdzv.session.arguments import DEFAULT_ENDPOINT
from rendezvous.agent.console import Console
from rendezvous.agent.job_server import JobServer
from rendezvous.agent.lifecycle import Agent, Event, Interrupted
from rendezvous.agent.listing import Listing, describe_launch
from rendezvous.agent.plan import LaunchPlan
from rendezvous.agent.plan.environment import client_variables
from rendezvous.agent.record_files import Ending, RecordFiles, write_own_error_file
from rendezvous.agent.watch.failures import OnExit
from rendezvous.agent.workers.local import LocalWorkers
from rendezvous.agent.workers.routing import Routing
from rendezvous.agent.workers.stop_signals import handle_stop_signals, is_ignored
from rendezvous.agent.workers.supervisor_client import SupervisorClient
from rendezvous.agent.workers.warm.starts import WarmStarts
from rendezvous.exit_codes import JOB_FAILED

# This stands for TERM where a scheduler signals every process, since other programs ignore it.
_NOTICE_SIGNAL = signal.SIGURG
_FORWARDED_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2)
_PASSED_TO_WORKERS = ("endpoint", "host", "address", "ttl", "reconnect_grace")
_COMMAND_KEY = "rdzv/command-of-rank-0"
_COMMAND_SECONDS = 10.0
_STOP_SLACK_SECONDS = 2.0


class Launcher(Agent):
    def __init__(self, plan: LaunchPlan) -> None:
        """Raises `ValueError` if the log folder cannot be made."""
        super().__init__(plan.agent, console := Console(), plan.temporary_folder)
        self._plan = plan
        self._routing = Routing(plan, console)
        for notice in plan.notices:
            console.say(notice)
        self.workers_environment = plan.environment
        self._is_hurried = False  # by a second Ctrl-C
        self._has_given_hints = False
        self._launch_guard = LaunchGuard(plan.agent.join.command)
        self._supervisor = SupervisorClient()
        self._warm = WarmStarts(plan, self._environment, console)
        shares_port = plan.meeting.style == "static" and plan.agent.store == "agent"
        workers_store = self.workers_store.new_connection if shares_port else None
        self._server = JobServer(self.join_options, console.say, workers_store)
        self._record_files = RecordFiles(console.say)
        self._listing: Listing | None = None

    async def check(self) -> None:
        """The supervisor starts up during the join, and one that has died is replaced."""
        with suppress(OSError):  # The start of the workers tries again, and reports the error as their failure.
            await self._supervisor.ensure_running()

    def make_workers(self, on_exit: OnExit, defaults: dict[str, str]) -> LocalWorkers:
        if standbys := self._warm.take(self._supervisor):
            self._supervisor = standbys.supervisor
            self.console.say("the workers start warm")
        workers = LocalWorkers(
            self._plan,
            self._environment() | defaults,
            self.workers_store,
            self._supervisor,
            self._routing,
            self.console,
            self.session,
            on_exit,
            self._on_parents_signal,
            standbys,
        )
        self._warm.follow(self.session.group, workers.import_logs)
        return workers

    def session_began(self) -> None:
        kept, about = self._routing.kept, describe_launch(self.join_options.command, self._routing.log_folder)
        self._listing = Listing(self.session, about, self._plan.token_file, self.runs_server, kept.latest)
        self.session.answer_logs_with(kept.answer)

    def first_host_lost(self, text: str) -> None:
        if self._listing is not None:
            self._listing.refresh(text)

    async def before_leaving(self) -> None:
        if not self.session.is_server_away:
            await self._routing.kept.wait_for_followers()

    def runs_server(self) -> bool:
        return self._server.server is not None

    def interrupt(self, number: signal.Signals) -> None:
        self._server.begin_leaving()
        super().interrupt(number)

    def kill_workers(self) -> None:
        self._is_hurried = True
        super().kill_workers()

    async def join(self) -> rdzv.aio.Group:
        self._server.belongs_to(self.session.name)
        if self._plan.warm and not self.session.has_joined:
            self._warm.begin(self.session)
        group = await super().join()
        if self._plan.meeting.style == "static" and group.size > 1:
            await self._launch_guard.check(group)
        return group

    async def start(self) -> asyncio.Queue[Event]:
        events = await super().start()
        is_writer = self.session.group.rank == 0 or self._server.server is not None
        self._record_files.write_to(self._routing.record_folder if is_writer else None, self.join_options)
        self._refresh_listing()
        return events

    async def stop(self, number: signal.Signals = signal.SIGTERM) -> None:
        self._warm.read_logs()
        await super().stop(number)

    def on_spare(self, is_spare: bool) -> None:
        if is_spare:
            self._warm.become_spare()

    def on_notice(self, text: str) -> None:
        super().on_notice(text)
        self._record_files.refresh()
        self._refresh_listing()

    def _refresh_listing(self) -> None:
        if self._listing is not None:
            self._listing.refresh()

    def describe_launch(self) -> list[str]:
        return [*self._routing.describe(), self._how_to_look()]

    def main(self) -> int:
        """Runs the job, and returns the exit code."""
        try:
            code = asyncio.run(self._main())
        except Interrupted as interruption:
            self.console.say(str(interruption))
            self._flush(wait_for_reader=False)
            return 128 + interruption.number
        if self.last_error is not None:
            write_own_error_file(self.last_error, code, self.console.say)
        self._flush(wait_for_reader=True)
        return code or JOB_FAILED * self.console.has_lost_output  # The workers' own writes would have failed.

    def _flush(self, wait_for_reader: bool) -> None:
        self._routing.close(wait_for_reader)
        self.console.close(wait_for_reader)

    async def _main(self) -> int:
        ending = Ending("stopped", "its agent has failed")
        async with AsyncExitStack() as stack:
            stack.push_async_callback(self._server.stop)
            stack.push_async_callback(lambda: self._close_records(ending))
            stack.push_async_callback(lambda: self._supervisor.close())  # A warm start changes the supervisor.
            stack.push_async_callback(self._warm.close)
            self._handle_signals()
            try:
                code = await self.serve()
                ending = self._ending_for(self.last_error)
                return code
            except Interrupted as interruption:
                ending = self._ending_for(interruption)
                seconds = self._plan.agent.stop_seconds + _STOP_SLACK_SECONDS
                await self._server.wait_for_other_workers(seconds, lambda: self._is_hurried)
                raise

    def _ending_for(self, error: Exception | None) -> Ending:
        if error is None:
            return Ending("finished")
        has_begun = self._listing is not None
        is_news = has_begun and isinstance(error, rdzv.Error) and self.is_end_of_job(error)
        if is_news or isinstance(error, rdzv.JobClosed | rdzv.Timeout):
            return Ending("failed", str(error), is_news, self.has_failed_here)
        host, is_alone = self.join_options.config.member_spec.host, self.join_options.size == (1, 1)
        reason = f"its agent on {host} was {error}" if isinstance(error, Interrupted) else f"on {host}: {error}"
        return Ending(
            "stopped", reason + "; other hosts may have gone on" * (not is_alone), False, self.has_failed_here
        )

    async def _close_records(self, ending: Ending) -> None:
        await self._record_files.finish(ending)
        if self._listing is not None:
            await self._listing.finish(ending)

    async def prepare(self) -> None:
        await self.check()  # so that the supervisor starts up while the server does
        server, join, meeting = self._server, self.join_options, self._plan.meeting
        if meeting.serves not in ("private", "never"):
            await server.start(even_if_not_local=meeting.serves == "always")
        # A job of one host need not depend on another job's agent, or meet it through a name that both were given.
        is_taken = server.is_another_agents or (server.is_anothers and meeting.style != "rdzv")
        if meeting.serves == "private" or (is_taken and meeting.size == (1, 1)):
            if server.is_anothers:
                self.console.say(f"the server at {join.endpoint} has another token, so this job runs one of its own")
            await server.start_private()
        port = self.workers_store.shared_port = join.session.endpoints[0].port if server.shares_port else None
        address = join.address or server.own_address
        self.join_options = replace(join, endpoint=server.endpoint, address=address, master_port=port)

    async def finish(self) -> None:
        await self._warm.close()
        await self._server.wait_for_other_agents(self._plan.agent.finish_seconds)

    def on_wait(self, text: str) -> None:
        """The first wait also gets what may explain it."""
        self.console.say(text)
        if not self.session.has_joined and not self._has_given_hints:
            self._has_given_hints = True
            self.console.say("; ".join([*self._plan.hints, self._how_to_look()]))

    def _environment(self) -> dict[str, str]:
        client = client_variables(self.join_options, _PASSED_TO_WORKERS)
        return {**self._plan.environment, **client, **self.snapshots.variables}

    def _how_to_look(self) -> str:
        status = ["rdzv", "status", self.join_options.job, "--endpoint", self.join_options.endpoint or DEFAULT_ENDPOINT]
        status += ["--token-file", str(file)] if (file := self._plan.token_file) else []
        status += ["--insecure"] * (self.join_options.session.token is None)
        return f"to look: {shlex.join(status)}"

    def _on_stop_signal(self, number: signal.Signals) -> None:
        self.interrupt(signal.SIGTERM if number == _NOTICE_SIGNAL and number not in self._plan.stop_signals else number)

    def _on_parents_signal(self, number: signal.Signals) -> None:
        """A worker that signals its parent means the launcher."""
        if number in self._plan.stop_signals:
            self.interrupt(number)

    def _handle_signals(self) -> None:
        numbers = self._plan.stop_signals
        if not is_ignored(signal.SIGINT):  # Unless it is listed, INT ends the agent as TERM would.
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        handle_stop_signals([*numbers, _NOTICE_SIGNAL], self._on_stop_signal, self.kill_workers, self.console)
        for number in _FORWARDED_SIGNALS:
            if number not in numbers and not is_ignored(number):
                asyncio.get_running_loop().add_signal_handler(number, lambda n: self._supervisor.forward(n), number)


class LaunchGuard:
    """Keeps an agent that has outlived its first host out of a new launch there, which has the same name and ranks.

    Hosts' commands may differ, so an agent only leaves if its command was rank 0's and is so no longer.
    """

    def __init__(self, command: Sequence[str]) -> None:
        self._checksum = hashlib.sha256(ascii(command).encode()).digest()
        self._has_matched = False

    async def check(self, group: rdzv.aio.Group) -> None:
        """Raises `Conflict`. Any other trouble is left to the generation's own handling."""
        theirs = None
        with suppress(rdzv.Error):
            if group.rank == 0:
                await group.store.set(_COMMAND_KEY, self._checksum, timeout=_COMMAND_SECONDS)
            else:
                theirs = await group.store.get(_COMMAND_KEY, timeout=_COMMAND_SECONDS)
        if theirs == self._checksum:
            self._has_matched = True
        elif theirs is not None and self._has_matched:
            raise rdzv.Conflict(
                "node rank 0 was started again with another command, so this agent of the last one leaves"
            )
