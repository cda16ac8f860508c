"""The life cycle of an agent. For each generation: check, join, start, run, diagnose, stop.

`rdzv run` (launcher.py) and the sidecar (sidecar/pod.py) differ in what they check and in where their workers run.
"""

from __future__ import annotations

import asyncio
import math
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import rdzv
import rdzv.aio
from rdzv.agents.outage import POLL_SECONDS, OutageTimer
from rendezvous.agent.bridges.workers_store import WorkersStore
from rendezvous.agent.diagnosis.failures import Failure
from rendezvous.agent.diagnosis.monitor import Monitor, Watched
from rendezvous.agent.diagnosis.reporting import report_failure, report_final_exit
from rendezvous.agent.exit_barrier import pass_exit_barrier
from rendezvous.agent.growth import grow_when_due
from rendezvous.agent.host_check import HostCheck
from rendezvous.agent.plan.agent import AgentPlan
from rendezvous.agent.planned_stop import plan_stop
from rendezvous.agent.process.console import Console
from rendezvous.core.base.wording import counted
from rendezvous.exit_codes import exit_code

_LEAVE_SECONDS = 1.0
_KEYBOARD_SIGNALS = (signal.SIGINT, signal.SIGQUIT)  # Whoever sends these wants the workers to get them.

# What happens in a generation: a worker here succeeds (None) or fails, or the generation ends with an error.
Event = Failure | rdzv.Error | None
OnExit = Callable[[Failure | None], None]


class Interrupted(Exception):
    """The agent has stopped because of a signal."""

    def __init__(self, number: signal.Signals) -> None:
        super().__init__(f"stopped by {number.name}")
        self.number = number


class Workers(Protocol):
    """An agent's workers in one generation."""

    watched: Watched

    async def start(self) -> None: ...
    async def stop(self, number: signal.Signals) -> None: ...
    async def release(self) -> None: ...
    def kill(self) -> None: ...


class Agent(ABC):
    """`serve` runs the phases."""

    def __init__(self, plan: AgentPlan, console: Console, temporary_folder: Path | None = None) -> None:
        self.console = console
        self.join_options = plan.join  # `prepare` may add where the server is
        self.workers_store = WorkersStore(plan.store, console.say)
        self.is_server_replaceable = True  # If not, the first host may be gone for good, and the server with it.
        self.last_error: rdzv.Error | None = None
        self._agent_plan = plan
        self._host_check = plan.check and HostCheck(plan.check, plan.check_seconds, temporary_folder, console.say)
        self._final_exit_code: int | None = None  # that a worker here has exited with
        self._monitor: Monitor | None = None
        self._have_succeeded = False  # whether all of this generation's workers here have exited with 0
        self._group: rdzv.aio.Group | None = None
        self._running: rdzv.aio.Group | None = None  # the group, during the run phase
        self._leaving: asyncio.Task[None] | None = None  # waits for a planned stop, after a signal
        self._workers: Workers | None = None
        self._interruptible: asyncio.Task[None] | None = None
        self._stop_signal: signal.Signals | None = None

    async def _run_generations(self) -> None:
        await self.prepare()
        while True:
            await self.check()
            if self._host_check:
                await self._host_check.wait_until_passed(self.join_options, self._group)
            is_first, group = self._group is None, await self.join()
            self._group = group
            start = _describe_start(group, self.join_options.config.member_spec.host)
            self.console.say("; ".join([start, *(self.describe_launch() if is_first else ())]))
            events = await self.start(group)
            self._running = group
            try:
                trouble = await self.run(group, events)
            finally:
                self._running = None
            if trouble is None or (self._stop_signal is not None and not self._final_code_in(trouble)):
                return
            await self.diagnose(group, trouble, events)
            await self.stop()
            self._have_succeeded = False
            self.workers_store.generation_ended()

    async def prepare(self) -> None:  # noqa: B027
        """Runs once, before the first generation."""

    def planned_stop_began(self) -> None:  # noqa: B027
        """This host is leaving, but its workers are to get no signal until the generation has ended."""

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
        if self._group is not None:
            return await self._rejoin(self._group)
        return await rdzv.aio.join(**self.join_options.arguments(), on_wait=self.on_wait)

    async def start(self, group: rdzv.aio.Group) -> asyncio.Queue[Event]:
        """Starts the workers. Each generation has its own queue, so a late event cannot reach the next one."""
        events: asyncio.Queue[Event] = asyncio.Queue()
        group.on_failure(events.put_nowait)
        try:
            await self.workers_store.start(group, lambda reason: events.put_nowait(Failure("raised", reason)))
        except OSError as error:
            events.put_nowait(Failure("raised", f"the workers' store could not be started: {error}"))
        else:
            self._workers = self.make_workers(group, events.put_nowait)
            await self._workers.start()
            self._monitor = self._start_monitor(group, self._workers.watched)
        return events

    async def run(self, group: rdzv.aio.Group, events: asyncio.Queue[Event]) -> Event:
        """Returns the first thing that goes wrong, or None once every worker on every host has succeeded."""
        growth = asyncio.create_task(grow_when_due(group, self.join_options.config.job_spec))
        for _ in group.worker_ranks:
            try:
                event = await events.get()
            finally:
                growth.cancel()  # Once a worker has exited, the job is finishing or will restart anyway.
            if event is not None:
                return event
        self._have_succeeded = True
        await self.stop()
        try:
            await pass_exit_barrier(group, self._agent_plan.finish_seconds, self.console)
        except rdzv.GroupFailed as failure:
            return failure
        return None

    async def diagnose(self, group: rdzv.aio.Group, event: Event, events: asyncio.Queue[Event]) -> None:
        """Reports this host's failures until the server announces the generation's first cause, and prints that.

        The workers run on meanwhile. If they were stopped first, other hosts would report that as a competing cause.
        """
        reports = []
        if isinstance(event, Failure):
            reports.append(asyncio.create_task(self._give_up_without_server(group, event, events)))
        try:
            while not isinstance(event, rdzv.Error):
                if event is not None and (code := self._final_code_in(event)):
                    self._final_exit_code = code
                    reports.append(asyncio.create_task(report_final_exit(group, event, code)))
                elif event is not None:
                    reports.append(asyncio.create_task(report_failure(group, event)))
                event = await events.get()
        finally:
            for report in reports:
                report.cancel()
        if not isinstance(event, rdzv.GroupFailed):
            raise event
        is_last = self._has_no_restart_left(group) or self._final_exit_code  # The job's outcome then has the detail.
        self.console.say(_with_detail(str(event), "" if is_last else event.detail))

    async def stop(self, number: signal.Signals = signal.SIGTERM) -> None:
        """Returns when all of the workers' processes are gone, so that generations never overlap on a host.

        What workers that have succeeded leave running is theirs, as under torchrun: it may be an upload.
        """
        if self._monitor is not None:
            self._monitor.stop()
            self._monitor = None
        if self._workers is not None:
            await (self._workers.release() if self._have_succeeded else self._workers.stop(number))
            self._workers = None
        await self.workers_store.workers_stopped(self._have_succeeded)

    @abstractmethod
    def make_workers(self, group: rdzv.aio.Group, on_exit: OnExit) -> Workers:
        """They call `on_exit` as each one ends: with its failure, or with None."""

    async def serve(self) -> int:
        """Takes part in the job until it ends, and returns the exit code. Raises `Interrupted` after `interrupt`."""
        code = 0
        try:
            await self._run_until_interrupted()
        except rdzv.Error as error:
            if isinstance(error, rdzv.JobClosed) and not error.failed:
                self.console.say("; ".join(filter(None, ["the job has finished without this host", error.reason])))
            else:
                self.console.say(_with_detail(str(error), getattr(error, "detail", "")))
                code, self.last_error = exit_code(error), error
        self._interruptible = asyncio.create_task(self.finish())  # A signal only cuts this short.
        await asyncio.wait([self._interruptible])
        return code

    def interrupt(self, number: signal.Signals) -> None:
        """Leaves the job. The workers stop at an agreed step, or get the signal. Their exits are no failures now."""
        if (work := self._interruptible) is not None and self._stop_signal is None:
            self._stop_signal = number
            if self._running is None or self._have_succeeded or number in _KEYBOARD_SIGNALS:
                work.cancel()
            else:
                self._leaving = asyncio.create_task(self._wait_for_planned_stop(self._running, number))
                self._leaving.add_done_callback(lambda _: work.cancel())

    def kill_workers(self) -> None:
        if self._leaving is not None:
            self._leaving.cancel()
        if self._workers is not None:
            self._workers.kill()

    def on_wait(self, text: str) -> None:
        self.console.say(text)

    def server_said(self, text: str) -> None:
        """Of a hang, or of a planned stop."""
        self.console.say(text)

    def _final_code_in(self, event: Event) -> int | None:
        code = event.exit_code if isinstance(event, Failure) else None
        return code if code in self._agent_plan.final_exit_codes else None

    async def _wait_for_planned_stop(self, group: rdzv.aio.Group, number: signal.Signals) -> None:
        """The run phase ends this wait, when the generation has ended or a worker here has failed."""
        if await plan_stop(group, "left", _reason_to_leave(number), _LEAVE_SECONDS):
            self.planned_stop_began()
            await asyncio.sleep(self.join_options.config.policy.stop_timeout + _LEAVE_SECONDS)

    def _start_monitor(self, group: rdzv.aio.Group, watched: Watched) -> Monitor:
        loop = asyncio.get_running_loop()

        def in_loop(function: Callable[[Any], object], argument: object) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(function, argument)

        return Monitor(
            group,
            watched,
            self._agent_plan.hang_times,
            partial(in_loop, group._link.start),
            partial(in_loop, self.server_said),
        )

    async def _give_up_without_server(
        self, group: rdzv.aio.Group, failure: Failure, events: asyncio.Queue[Event]
    ) -> None:
        if self._has_no_restart_left(group):
            events.put_nowait(await self._fail_without_server(group, failure.reason, failure.detail))
            return
        notice = f"the server is away, so the job cannot restart yet after this: {failure.reason}"
        limit = math.inf if self.is_server_replaceable else self.join_options.session.timeout
        events.put_nowait(await _outage(OutageTimer(group, limit, lambda: self.console.say(notice))))

    async def _fail_without_server(self, group: rdzv.aio.Group, reason: str, detail: str = "") -> rdzv.JobClosed:
        """For a job that cannot restart, so that the server has nothing to decide. Returns once that is away."""
        limit = self.join_options.session.ttl if self.is_server_replaceable else 0
        await _outage(OutageTimer(group, limit, lambda: None))
        text = f"job {group.job!r} failed with no restarts left (--max-restarts), and its server is away: {reason}"
        return rdzv.JobClosed(text, True, reason, detail)

    def _has_no_restart_left(self, group: rdzv.aio.Group) -> bool:
        return group.restarts == self.join_options.max_restarts and self.join_options.restart_window in (None, math.inf)

    async def _rejoin(self, group: rdzv.aio.Group) -> rdzv.aio.Group:
        """The host that has left may have taken the server with it, before that could close the job."""
        ending, job_spec = group._state.ended, self.join_options.config.job_spec
        is_rigid = job_spec.max_restarts == 0 and job_spec.smallest == job_spec.largest
        if self.is_server_replaceable or not is_rigid or group._state.stop.announcement is not None:
            return await group.rejoin()
        joining = asyncio.create_task(group.rejoin())
        failing = asyncio.create_task(self._fail_without_server(group, str(ending)))
        try:
            await asyncio.wait([joining, failing], return_when=asyncio.FIRST_COMPLETED)
            if not joining.done():
                raise failing.result()
            return joining.result()
        finally:
            joining.cancel()
            failing.cancel()

    async def _run_until_interrupted(self) -> None:
        self._group = self._stop_signal = self._leaving = None
        self._have_succeeded = False
        self._interruptible = asyncio.create_task(self._run_generations())
        try:
            await asyncio.gather(self._interruptible, return_exceptions=True)
            if self._leaving is not None:
                self._leaving.cancel()
            if self._stop_signal is not None and (self._interruptible.cancelled() or not self._final_exit_code):
                await self._stop_on_signal(self._stop_signal)
                raise Interrupted(self._stop_signal)
            self._interruptible.result()
        finally:
            await self.stop()
            self.workers_store.generation_ended()
            if self._group is not None:
                await self._leave(self._group)
            if self._host_check:
                await self._host_check.close()

    async def _leave(self, group: rdzv.aio.Group) -> None:
        with suppress(rdzv.Error):
            if self._stop_signal is not None and self._have_succeeded and group._state.ended is None:
                self.console.say("this host's workers have succeeded, so the job goes on without it")
                await group.close(wait=False)
            elif self._stop_signal in _KEYBOARD_SIGNALS:
                await group._link.call(group._operations.quit(_reason_to_leave(self._stop_signal)), _LEAVE_SECONDS)
        await group.leave()

    async def _stop_on_signal(self, number: signal.Signals) -> None:
        """The host stays a member until its workers are gone, so that the next generation does not overlap them."""
        if self._group is not None and self._workers is not None and not self._have_succeeded:
            self.console.say(f"got {number.name}: passing it to the workers, and leaving the job")
            with suppress(rdzv.Error):
                await self._group.abort(_reason_to_leave(number), kind="left", timeout=_LEAVE_SECONDS)
            await self.stop(number)


def _reason_to_leave(number: signal.Signals) -> str:
    return f"its agent got {number.name}"


def _with_detail(text: str, detail: str) -> str:
    return "\n  | ".join([text, *detail.splitlines()])


async def _outage(timer: OutageTimer) -> rdzv.Unavailable:
    while not timer.has_expired():
        await asyncio.sleep(POLL_SECONDS)
    return timer.error()


def _describe_start(group: rdzv.aio.Group, host: str) -> str:
    first, last = group.worker_ranks[0], group.worker_ranks[-1]
    ranks = f"rank {first}" if first == last else f"ranks {first}-{last}"
    restarts = f", after {counted(group.restarts, 'restart')}" if group.restarts else ""
    return (
        f"generation {group.generation} of job {group.job!r}: starting {ranks} of {group.world_size} "
        f"on {host} (node rank {group.rank} of {group.size}){restarts}"
    )
