"""The life cycle of an agent. For each generation: check, join, start, run, diagnose, stop.

`rdzv run` (launcher.py) and the sidecar (sidecar/pod.py) differ in what they check and in where their workers run.
"""

from __future__ import annotations

import asyncio
import math
import signal
from abc import ABC, abstractmethod
from collections.abc import Coroutine, Mapping
from contextlib import suppress
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

import rdzv
import rdzv.aio
from rdzv.protocol.messages import Fault
from rendezvous.agent.bridges.workers_store import WorkersStore
from rendezvous.agent.console import Console
from rendezvous.agent.host_check import HostCheck
from rendezvous.agent.on_event import OnEvent
from rendezvous.agent.peers.fence import Fenced
from rendezvous.agent.peers.neighbourhood import FailedWithoutServer, FirstHostLost, Neighbourhood
from rendezvous.agent.peers.snapshots.keeper import SnapshotKeeper
from rendezvous.agent.plan.agent import AgentPlan
from rendezvous.agent.session import AgentSession, grow_when_due
from rendezvous.agent.watch.failures import Failure, OnExit
from rendezvous.agent.watch.monitor import Monitor, Watched
from rendezvous.agent.workers.stop_signals import KEYBOARD_SIGNALS
from rendezvous.core.base.wording import counted
from rendezvous.exit_codes import exit_code

_LEAVE_SECONDS = 1.0

# What happens in a generation: a worker here succeeds (None) or fails, or the generation ends with an error.
Event = Failure | rdzv.Error | None


class Work(Enum):
    """Where this host's workers are in the current generation."""

    NOT_RUNNING = auto()  # not yet, or the generation is ending
    RUNNING = auto()
    SUCCEEDED = auto()  # All have exited with 0.


class Stopping(Enum):
    """How the agent leaves its job after a signal."""

    NO = auto()
    BY_PLAN = auto()  # The workers get no signal until the generation has ended at a step that they agree on.
    NOW = auto()


class Interrupted(Exception):
    """The agent has stopped because of a signal."""

    def __init__(self, number: signal.Signals) -> None:
        super().__init__(f"stopped by {number.name}")
        self.number = number


class Workers(Fenced, Protocol):
    """An agent's workers in one generation."""

    watched: Watched

    async def start(self) -> None: ...
    async def stop(self, number: signal.Signals) -> None: ...
    async def release(self) -> None: ...


class Agent(ABC):
    """`serve` runs the phases."""

    session: AgentSession  # a new one in each `serve`
    _neighbourhood: Neighbourhood  # likewise
    snapshots: SnapshotKeeper  # likewise
    snapshots_socket: Path | None = None  # for workers in another container
    workers_environment: Mapping[str, str] | None = None  # if this agent knows it

    def __init__(self, plan: AgentPlan, console: Console, temporary_folder: Path | None = None) -> None:
        self.console = console
        self.join_options = plan.join  # `prepare` may add where the server is
        self.workers_store = WorkersStore(plan.store, console.say)
        self.last_error: rdzv.Error | None = None
        self._agent_plan = plan
        self._host_check = plan.check and HostCheck(plan.check, plan.check_seconds, temporary_folder, console.say)
        self._temporary_folder = temporary_folder
        self._on_event: OnEvent | None = None
        self._waiting_for_command: asyncio.Task[None] | None = None
        self.has_failed_here = False  # in any generation
        self._has_given_up = False  # for a worker here that has exited with one of --final-exit-codes
        self._monitor: Monitor | None = None
        self._workers: Workers | None = None
        self._work, self._stopping = Work.NOT_RUNNING, Stopping.NO
        self._signal = signal.SIGTERM  # that it is stopping for
        self._interruptible: list[asyncio.Task[None]] = []

    async def _run_generations(self) -> None:
        await self._neighbourhood.open(self._agent_plan.peer_port)
        self.snapshots.open(self.snapshots_socket)
        while True:
            await self.check()
            if self._host_check:
                await self._host_check.wait_until_passed(self.session)
            await self._neighbourhood.keep_promises()
            is_first, group = not self.session.has_joined, await self.join()
            start = _describe_start(group, self.join_options.config.member_spec.host)
            self.console.say("; ".join([start, *(self.describe_launch() if is_first else ())]))
            events = await self.start()
            trouble = await self.run(events)
            if trouble is None or (self._stopping is not Stopping.NO and not self._final_code_in(trouble)):
                return
            await self.diagnose(trouble, events)
            await self.stop()
            self._work = Work.NOT_RUNNING
            self.workers_store.generation_ended()

    async def prepare(self) -> None:  # noqa: B027
        """Runs once, before the session is opened."""

    def session_began(self) -> None:  # noqa: B027
        """Runs once, before the first join."""

    def first_host_lost(self, text: str) -> None:  # noqa: B027
        """The workers are about to be stopped for that."""

    async def before_leaving(self) -> None:  # noqa: B027
        """The workers have gone, and the session may be about to end."""

    def planned_stop_began(self) -> None:  # noqa: B027
        """This host is leaving, but its workers are to get no signal until the generation has ended."""

    def runs_server(self) -> bool:
        return False

    async def finish(self) -> None:  # noqa: B027
        """Runs once, after this agent has left the job, unless it was interrupted."""

    def describe_launch(self) -> list[str]:
        """More for the line that announces the first generation."""
        return []

    @abstractmethod
    async def check(self) -> None:
        """Returns when this host is ready to run workers. Until then it must not join."""

    async def join(self) -> rdzv.aio.Group:
        """Waits until this host is in a generation."""
        session, is_rigid = self.session, self.join_options.config.job_spec.is_rigid
        may_go_on = not (is_rigid and self._neighbourhood.depends_on_other_agent)
        if not session.has_joined or may_go_on or session.is_stopping_by_plan:
            return await session.join()
        # The host that has left may have taken the server with it, before that could close the job.
        if await session.unless_away(session.join(), 0):
            raise self._failure_without_server(Fault("left", str(session.ending)))
        return session.group

    async def start(self) -> asyncio.Queue[Event]:
        """Starts the workers. Each generation has its own queue, so a late event cannot reach the next one."""
        events: asyncio.Queue[Event] = asyncio.Queue()
        self.session.group.on_failure(events.put_nowait)
        try:
            await self.workers_store.start(self.session, lambda reason: events.put_nowait(Failure.of_agent(reason)))
        except OSError as error:
            events.put_nowait(Failure.of_agent(f"the workers' store could not be started: {error}"))
            return events
        if (defaults := await self._neighbourhood.begin(self.workers_store.at_rank_0, events.put_nowait)) is None:
            return events
        try:
            self._workers = self.make_workers(events.put_nowait, defaults)
            self._neighbourhood.guard(self._workers)
            self.snapshots.begin()
            await self._workers.start()
            watched = self._workers.watched._replace(agent_moved_at=lambda: self.snapshots.moved_at)
            self._monitor = Monitor(self.session, watched, self._agent_plan.hang_times, self.on_notice)
        except (OSError, RuntimeError) as error:  # The second is for a thread that cannot start.
            events.put_nowait(Failure.of_agent(f"the workers could not be started: {error}"))
        return events

    async def run(self, events: asyncio.Queue[Event]) -> Event:
        """Returns the first thing that goes wrong, or None once every worker on every host has succeeded."""
        self._work = Work.RUNNING
        growth = self.console.in_background(grow_when_due(self.session), "growing the job")
        for _ in self.session.group.worker_ranks:
            try:
                event = await events.get()
            finally:
                growth.cancel()  # Once a worker has exited, the job is finishing or will restart anyway.
            if event is not None:
                self._work = Work.NOT_RUNNING
                return event
        self._work = Work.SUCCEEDED
        await self.stop()
        await self.before_leaving()
        try:
            await self.session.pass_exit_barrier(self._agent_plan.finish_seconds, "--finish-timeout", self.console.say)
        except rdzv.GroupFailed as failure:
            return failure
        return None

    async def diagnose(self, event: Event, events: asyncio.Queue[Event]) -> None:
        """Reports this host's failures until the server announces the generation's first cause, and prints that.

        The workers run on meanwhile. If they were stopped first, other hosts would report that as a competing cause.
        """
        reports: list[asyncio.Task[None]] = []
        try:
            while not isinstance(event, rdzv.Error) or isinstance(event, FirstHostLost):
                failure = self._failure_for(event) if isinstance(event, rdzv.Error) else event
                if failure is not None:
                    if not reports:
                        reports.append(asyncio.create_task(self._give_up_without_server(failure.fault, events)))
                    reports.append(self.console.in_background(self._report(failure), "the report of a failure"))
                if isinstance(event, FirstHostLost):
                    self.console.say("stopping the workers, since the job cannot go on without that host")
                    self.first_host_lost(str(event))
                    if self._on_event is not None and not self._has_no_restart_left:
                        self._on_event.tell_without_server("generation_ended", str(event), host=self._server_host)
                    self._neighbourhood.give_up()
                    await self.stop()
                event = await events.get()
        finally:
            for report in reports:
                report.cancel()
        if not isinstance(event, rdzv.GroupFailed):
            raise event
        is_last = self._has_no_restart_left or self._has_given_up  # The job's outcome then has the detail.
        self.console.say(_with_detail(str(event), "" if is_last else event.detail))

    async def stop(self, number: signal.Signals = signal.SIGTERM) -> None:
        """Returns when all of the workers' processes are gone, so that generations never overlap on a host.

        What workers that have succeeded leave running is theirs, as under torchrun: it may be an upload.
        """
        have_succeeded = self._work is Work.SUCCEEDED
        if self._monitor is not None:
            await self._monitor.flush()
            self._monitor.stop()
            self._monitor = None
        if self._workers is not None:
            await (self._workers.release() if have_succeeded else self._workers.stop(number))
            self._workers = None
            self._neighbourhood.guard(None)
            await self.snapshots.end()
        await self.workers_store.workers_stopped(have_succeeded)

    @abstractmethod
    def make_workers(self, on_exit: OnExit, defaults: dict[str, str]) -> Workers:
        """They call `on_exit` as each one ends: with its failure, or with None. `defaults` are for their variables."""

    def on_wait(self, text: str) -> None:
        self.console.say(text)

    def on_spare(self, is_spare: bool) -> None:  # noqa: B027
        """Whether its join waits beside a running job."""

    def on_notice(self, text: str) -> None:
        """Of a hang, or of a planned stop."""
        self.console.say(text)

    # A failure here

    async def _report(self, failure: Failure) -> None:
        fault = failure.fault
        self.has_failed_here |= fault.symptom is None
        if self._monitor is not None:
            await self._monitor.flush()
        if self._monitor is not None and failure.is_unexplained:
            ranks = self.session.group.worker_ranks if failure.rank is None else [failure.rank]
            if all(map(self._monitor.was_waiting, ranks)):  # It may have caught the backend's timeout.
                fault = fault._replace(reason=f"{fault.reason}, just after a wait for others", symptom="waited")
        if code := self._final_code_in(failure):
            self._has_given_up = True
            reason = f"{fault.reason}; {code} is one of --final-exit-codes"
            await self.session.give_up(fault._replace(kind="raised", reason=reason, symptom=None), code)
            return
        if not failure.lost_store:
            await asyncio.sleep(failure.delay_seconds)
        elif why := await self.workers_store.why_lost(self.session.group, failure.delay_seconds):
            fault = fault._replace(reason=f"{why}, and {fault.reason}")
        if fault.symptom is not None and self._neighbourhood.finding:
            fault = fault._replace(reason=f"{fault.reason}; before the start, {self._neighbourhood.finding}")
        await self.session.report(fault, failure.final)

    def _failure_for(self, loss: FirstHostLost) -> Failure:
        reason = f"{self.join_options.config.member_spec.host} has stopped its workers, since {loss}"
        return Failure(Fault("raised", reason, "", "lost_server"))

    def _final_code_in(self, event: Event) -> int | None:
        code = event.exit_code if isinstance(event, Failure) else None
        return code if code in self._agent_plan.final_exit_codes else None

    @property
    def _has_no_restart_left(self) -> bool:
        options = self.join_options
        return self.session.group.restarts == options.max_restarts and options.restart_window in (None, math.inf)

    async def _give_up_without_server(self, fault: Fault, events: asyncio.Queue[Event]) -> None:
        is_replaceable, options = not self._neighbourhood.depends_on_other_agent, self.join_options.session
        if self._has_no_restart_left:  # The server has nothing to decide.
            await self.session.outage(options.ttl if is_replaceable else 0)
            self._neighbourhood.announce_failure(outcome := self._failure_without_server(fault))
            events.put_nowait(outcome)
        else:
            notice = f"the server is away, so the job cannot restart yet after this: {fault.reason}"
            limit = math.inf if is_replaceable else options.timeout
            events.put_nowait(await self.session.outage(limit, lambda: self.console.say(notice)))

    def _failure_without_server(self, fault: Fault) -> rdzv.JobClosed:
        text = f"job {self.join_options.job!r} failed with no restarts left (--max-restarts), and its server is away"
        return FailedWithoutServer(f"{text}: {fault.reason}", True, fault.reason, fault.detail)

    @property
    def _server_host(self) -> str:
        return self.session.briefing.server_host or ""

    def is_end_of_job(self, error: rdzv.Error) -> bool:
        """For this agent's last error: whether the job cannot go on either, though the server has not said so."""
        if isinstance(error, rdzv.Unavailable | rdzv.StateLost):
            return (
                self._neighbourhood.depends_on_other_agent
                or self.session.is_server_down
                or not self.session.has_joined
                or self.join_options.size == (1, 1)
            )
        return isinstance(error, FailedWithoutServer) or (
            isinstance(error, rdzv.Timeout) and self.join_options.size == (1, 1)
        )

    # The whole run, and its end by a signal

    async def serve(self) -> int:
        """Takes part in the job until it ends, and returns the exit code. Raises `Interrupted` after `interrupt`."""
        self._work, self._stopping, code = Work.NOT_RUNNING, Stopping.NO, 0
        try:
            await self._until_interrupted(self.prepare())
            self.session = AgentSession(self.join_options, self.on_wait, self.on_spare)
            environment, say = self.workers_environment, self.console.say
            self._neighbourhood = Neighbourhood(self.session, environment, self.runs_server, say)
            self.snapshots = SnapshotKeeper(self.session, self._neighbourhood.link, self.console)
            if (plan := self._agent_plan).on_event is not None:
                arguments = self._temporary_folder, self.session, self.runs_server, self.console
                self._on_event = OnEvent(plan.on_event, plan.on_event_seconds, *arguments)
            self.session_began()
            await self._take_part()
        except Interrupted:
            await self._wait_for_on_event()
            raise
        except rdzv.Error as error:
            if isinstance(error, rdzv.JobClosed) and not error.failed:
                self.console.say("; ".join(filter(None, ["the job has finished without this host", error.reason])))
            else:
                self.console.say(_with_detail(str(error), getattr(error, "detail", "")))
                code, self.last_error = exit_code(error), error
                if self._on_event is not None and self.is_end_of_job(error):
                    host = self._server_host * self._neighbourhood.depends_on_other_agent
                    self._on_event.tell_without_server("job_failed", str(error), getattr(error, "detail", ""), host)
        with suppress(Interrupted):  # A signal only cuts this short.
            await self._until_interrupted(self.finish())
        await self._wait_for_on_event()
        return code

    async def _wait_for_on_event(self) -> None:
        """Only Ctrl-C cuts it short, since a scheduler's TERM may be the very news."""
        if self._on_event is not None:
            self._waiting_for_command = asyncio.create_task(self._on_event.finish())
            await asyncio.wait([self._waiting_for_command])

    def interrupt(self, number: signal.Signals) -> None:
        """Leaves the job. The workers stop at an agreed step, or get the signal. Their exits are no failures now."""
        if self._waiting_for_command is not None and number in KEYBOARD_SIGNALS:
            self._waiting_for_command.cancel()
        if self._interruptible and self._stopping is Stopping.NO:
            self._signal = number
            if self._work is Work.RUNNING and number not in KEYBOARD_SIGNALS:
                self._stopping = Stopping.BY_PLAN
                self._interruptible.append(asyncio.create_task(self._stop_by_plan()))
            else:
                self._stop_now()

    def kill_workers(self) -> None:
        if self._waiting_for_command is not None:
            self._waiting_for_command.cancel()
        if self._stopping is Stopping.BY_PLAN:
            self._stop_now()
        if self._workers is not None:
            self._workers.kill()

    async def _take_part(self) -> None:
        try:
            await self._until_interrupted(self._run_generations())
        except Interrupted:
            # The host stays a member until its workers are gone, so that the next generation does not overlap them.
            if self._workers is not None and self._work is not Work.SUCCEEDED:
                self.console.say(f"got {self._signal.name}: passing it to the workers, and leaving the job")
                await self.session.report(Fault("left", self._reason_to_leave), timeout=_LEAVE_SECONDS)
                self._neighbourhood.give_up()
                await self.stop(self._signal)
            elif self._work is Work.SUCCEEDED and self.session.ending is None:
                await self.workers_store.leaves_early(self.session.group, self._reason_to_leave)
            raise
        except rdzv.Unavailable as error:
            if self._neighbourhood.depends_on_other_agent and self._work is not Work.SUCCEEDED:
                text = f"{self.session.describe_lost_server()}, and has not returned in time (--join-timeout): {error}"
                raise rdzv.Unavailable(text, error.outage) from None
            raise
        finally:
            self._neighbourhood.give_up()
            await self.stop()
            await self._neighbourhood.close()
            self.snapshots.close()
            self.workers_store.generation_ended()
            await self.before_leaving()
            await self._leave()
            if self._host_check:
                await self._host_check.close()

    async def _until_interrupted(self, work: Coroutine[object, None, None]) -> None:
        self._interruptible = [task := asyncio.create_task(work)]
        await asyncio.gather(task, return_exceptions=True)
        for each in self._interruptible:
            each.cancel()
        if self._stopping is not Stopping.NO and (task.cancelled() or not self._has_given_up):
            raise Interrupted(self._signal)
        task.result()

    async def _stop_by_plan(self) -> None:
        """The run phase ends this wait, when the generation has ended or a worker here has failed."""
        if await self.session.plan_stop("left", self._reason_to_leave, _LEAVE_SECONDS):
            self.planned_stop_began()
            await asyncio.sleep(self.join_options.config.policy.stop_timeout + _LEAVE_SECONDS)
        self._stop_now()

    def _stop_now(self) -> None:
        self._stopping = Stopping.NOW
        self._interruptible[0].cancel()

    async def _leave(self) -> None:
        session = self.session
        if self._stopping is not Stopping.NO and session.has_joined:
            if self._work is Work.SUCCEEDED and session.ending is None:
                self.console.say("this host's workers have succeeded, so the job goes on without it")
                await session.leave_exit_barrier()
            elif self._signal in KEYBOARD_SIGNALS:
                await session.quit(self._reason_to_leave)
        await session.leave()

    @property
    def _reason_to_leave(self) -> str:
        return f"its agent got {self._signal.name}"


def _with_detail(text: str, detail: str) -> str:
    return "\n  | ".join([text, *detail.splitlines()])


def _describe_start(group: rdzv.aio.Group, host: str) -> str:
    first, last = group.worker_ranks[0], group.worker_ranks[-1]
    ranks = f"rank {first}" if first == last else f"ranks {first}-{last}"
    restarts = f", after {counted(group.restarts, 'restart')}" if group.restarts else ""
    return (
        f"generation {group.generation} of job {group.job!r}: starting {ranks} of {group.world_size} "
        f"on {host} (node rank {group.rank} of {group.size}){restarts}"
    )
