"""All that an agent says to the server. The rest of the agent knows only this, and the public side of a group."""

from __future__ import annotations

import asyncio
import math
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Container
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any

import msgpack

import rdzv
import rdzv.aio
from rdzv.aio.link import Link
from rdzv.handoff.pmi_bridge import Bridge
from rdzv.handoff.relay.tunnel import Tunnel
from rdzv.host import hold_port
from rdzv.protocol.errors import FailureKind
from rdzv.protocol.messages import (
    JOB_STORE,
    NO_JOB,
    OWN_KEYS,
    REASON_LENGTH_MAX,
    About,
    Fault,
    JobEvent,
    JobSpec,
    LogQuery,
    Progress,
)
from rdzv.protocol.reports import HostReport
from rdzv.protocol.snapshots import Choice, Holder, Mark, Offer, Report, Verdict
from rdzv.protocol.tokens import is_job_token
from rdzv.session.arguments import clipped
from rdzv.session.briefing import Briefing
from rdzv.session.calls import Call, Operation, T, nothing
from rdzv.session.causes import to_wire
from rdzv.session.generation_state import AgentEvent, GenerationState
from rdzv.session.join_config import JoinConfig
from rdzv.session.liveness import Lease
from rendezvous import operations
from rendezvous.agent.plan.agent import JoinOptions
from rendezvous.core.base.folding import Line
from rendezvous.core.views.shapes import HostView, Outcome, ServerView, WholeJob

_CALL_SECONDS, _LEAVE_SECONDS = 5.0, 1.0
_POLL_SECONDS = 0.25
_OUTAGE_SECONDS_MIN = 2.0  # A heartbeat that is unanswered for a shorter time does not show that the server is away.
_DOUBT_SECONDS_MAX = 0.3  # But that long is enough to ask the other agents whether they have lost it too.
_SUCCEEDED = "this host's workers have succeeded"

Say = Callable[[str], object]


class AgentSession:
    """It belongs to one event loop. Most calls raise nothing, since `group.on_failure` tells of a lost session."""

    group: rdzv.aio.Group  # of the latest generation, once it `has_joined`
    _state: GenerationState

    def __init__(self, options: JoinOptions, on_wait: Say, on_spare: Callable[[bool], object] | None = None) -> None:
        self.options = options
        self.has_joined = self._was_away_at_end = False
        self._config = JoinConfig(**options.arguments(), on_wait=on_wait)
        self._link = Link(self._config.options._replace(on_spare=on_spare))
        self._progress: Call | None = None
        self._held_port = ExitStack()
        self.name = self._config.member_spec.name
        self._on_connection: list[Callable[[], object]] = []
        self._listen("welcome", lambda _: [each() for each in self._on_connection])
        self.answer_logs_with(lambda _: ([], "keeps no output, which only `rdzv run` does"))

    # Its seat

    def offer_peer_port(self, port: int) -> None:
        self._config.offer_peer_port(port)

    async def join(self) -> rdzv.aio.Group:
        """Waits until this host is in the next generation."""
        if self.briefing.outcome is not None:  # The server may have gone since.
            raise self.briefing.outcome.copy()
        self.release_port()
        if self.options.master_port is None:  # The wait may be long, and another program could take a free port.
            holder = self._held_port.enter_context(hold_port(other_than=self._config.member_spec.port))
            self._config.offer_master_port(holder.getsockname()[1])
        if self.has_joined:
            self.group = await self.group.rejoin()
        else:
            self.group = rdzv.aio.Group(
                self._config, self._link, await self._link.call(self._config.first_join(), None)
            )
        self._state, self.has_joined = self._link.session.generation_state(self.group.generation), True
        return self.group

    def release_port(self) -> None:
        """The master port that it offered at its join."""
        self._held_port.close()

    async def report_check(self, problem: str | None) -> bool:
        """With a problem, it gives up its seat. Returns whether the job is running, or raises its outcome."""
        operation = Operation("host_check", (self._config.member_spec.host, problem), bool, quiet=True)
        with suppress(rdzv.Unavailable, rdzv.Timeout):
            return await self._link.call(operation, _CALL_SECONDS)
        return False

    async def quit(self, reason: str) -> None:
        """Leaves for good. The job closes with the last agent that does."""
        await self._try(Operation("quit", (reason,), nothing, quiet=True), _LEAVE_SECONDS)

    async def leave(self) -> None:
        self._was_away_at_end = self.is_server_lost
        self.release_port()
        await (self.group.leave() if self.has_joined else self._link.close())

    def end(self, outcome: rdzv.JobClosed) -> None:
        """With an outcome that has come from other agents."""
        self._link.session.end(outcome, failed=True)
        self._link.flush()

    async def leave_exit_barrier(self) -> None:
        """Unlike `leave`, it keeps this host's arrival, so the job can finish without it."""
        with suppress(rdzv.Error):
            await self.group.close(wait=False)

    # What it knows without the server

    @property
    def briefing(self) -> Briefing:
        return self._link.session.briefing

    @property
    def lease(self) -> Lease:
        return self._link.session.lease

    @property
    def generation_number(self) -> int:
        """The latest that it has heard of, or 0."""
        return 0 if self.briefing.peers is None else self.briefing.peers.generation

    @property
    def is_server_lost(self) -> bool:
        """Also once this session has ended: whether the server was out of reach by then."""
        return (
            self.is_server_down or self._was_away_at_end or (self._link.session.ended is None and self.is_server_away)
        )

    def confirm_lease(self) -> None:
        self._link.session.confirm_lease(time.monotonic())
        self._link.flush()

    @property
    def away_since(self) -> float:
        """Since when the server has left it open whether this agent still has its seat, or infinity."""
        return min(self.lease.dropped_at, self.lease.asked_at)

    @property
    def is_server_away(self) -> bool:
        doubt_seconds = min(self.options.session.ttl / 10, _DOUBT_SECONDS_MAX)
        has_no_connection = self.lease.dropped_at < math.inf or self._link.session.ended is not None
        return has_no_connection or time.monotonic() - self.lease.asked_at >= doubt_seconds

    @property
    def is_server_down(self) -> bool:
        """Whether its host says that it is not running. Silence may be a partition."""
        return self._link.session.reconnect.is_refused

    @property
    def has_server_exited(self) -> bool:
        """A firewall may refuse connections too, but it would have reset the last one, and not closed it."""
        return self.is_server_down and self._link.session.reconnect.was_closed_by_server

    def describe_outage(self) -> str:
        if self._link.session.is_claiming and self._link.session.is_connected:
            return "the server has lost its state, and waits for the other hosts to return"
        return self._link.session.reconnect.describe_outage(time.monotonic())[1]

    def describe_lost_server(self) -> str:
        return f"the agent that runs the job's server, on {self.briefing.server_host}, is lost or out of reach"

    def warn_others(self, text: str) -> None:
        self._send("warn", self.group.generation, self.group.generation, clipped(text, REASON_LENGTH_MAX))

    # The end of a generation

    @property
    def ending(self) -> rdzv.Error | None:
        return self._state.ended

    @property
    def is_stopping_by_plan(self) -> bool:
        """Whether the workers have agreed on a step to stop at."""
        return self._state.stop.announcement is not None

    async def report(self, fault: Fault, final: bool = False, timeout: float = math.inf) -> None:
        """Returns once the first cause is known. With `final`, the job closes as failed."""
        await self._tell(Operation("abort", (self.group.generation, to_wire(fault), final), nothing), timeout)

    async def give_up(self, fault: Fault, exit_code: int) -> None:
        """A final report, after which every agent exits with this code."""
        await self._tell(Operation("give_up", (self.group.generation, to_wire(fault), exit_code), nothing), math.inf)

    async def plan_stop(self, kind: FailureKind, reason: str, timeout: float = math.inf) -> bool:
        """Returns whether the workers are asked to agree on a step. If not, the generation is ending now."""
        number = self.group.generation
        return bool(await self._try(Operation("plan_stop", (number, kind, reason), bool, generation=number), timeout))

    async def pass_exit_barrier(self, seconds: float, setting: str, say: Say) -> None:
        """Waits for as long as the peers live, but without the server only for `seconds`, which `setting` names."""
        limit = f"up to {seconds:g} s" if seconds < math.inf else "with no limit"
        notice = f"{_SUCCEEDED}, but the server is away: waiting for it {limit} ({setting})"
        try:
            if outage := await self.unless_away(self.group.close(), seconds, lambda: say(notice)):
                with suppress(rdzv.Unavailable):  # Unlike `leave`, this keeps an arrival that has reached the server.
                    return await self.group.close(wait=False)
                raise outage
        except (rdzv.Unavailable, rdzv.StateLost) as error:
            if self.is_stopping_by_plan:
                raise type(error)(f"the workers have stopped as planned, and the job cannot go on: {error}") from None
            if self.group.size > 1:
                raise type(error)(f"{_SUCCEEDED}, but the job's outcome is not known: {error}") from None
            say(f"all of the job's workers have succeeded, but the server could not be told: {error}")

    async def outage(self, seconds: float, on_outage: Callable[[], object] = lambda: None) -> rdzv.Unavailable:
        """Returns once the server has been away for that long from now on. `on_outage` is called as each one begins."""
        session, began_at, was_away = self._link.session, time.monotonic(), False
        while True:
            away_seconds = time.monotonic() - max(session.unreachable_since, began_at)
            if (is_away := away_seconds >= _OUTAGE_SECONDS_MIN) and not was_away:
                on_outage()
            if (was_away := is_away) and away_seconds >= seconds:
                return session.reconnect.unavailable(seconds, time.monotonic())
            await asyncio.sleep(_POLL_SECONDS)

    async def unless_away(
        self, work: Awaitable[object], seconds: float, on_outage: Callable[[], object] = lambda: None
    ) -> rdzv.Unavailable | None:
        """Awaits `work`, or cancels it and returns the outage."""
        working, waiting = asyncio.ensure_future(work), asyncio.create_task(self.outage(seconds, on_outage))
        try:
            await asyncio.wait([working, waiting], return_when=asyncio.FIRST_COMPLETED)
        finally:
            working.cancel()
            waiting.cancel()
        await asyncio.wait([working])
        if working.cancelled():
            return waiting.result()
        working.result()
        return None

    # Its workers

    def on_event(self, callback: Callable[[AgentEvent], object]) -> None:
        """For this generation's questions and notices from the server."""
        self._state.on_agent_event(callback)

    @property
    def is_progress_unanswered(self) -> bool:
        return self._progress is not None and not self._progress.done

    def send_progress(self, generation: int, progress: Progress) -> None:
        """Its last step still counts when the generation has ended."""
        self._progress = self._send("progress", 0, generation, *progress[:-1], progress.steps and list(progress.steps))

    def send_report(self, generation: int, serial: int, report: HostReport) -> None:
        self._send("report", generation, generation, serial, report.encode())

    @property
    def secret(self) -> bytes:
        """By which this generation's agents know each other."""
        return self._state.secret

    def tunnel(self) -> Tunnel:
        """For a relay to this generation's store."""
        return Tunnel(self._link, self.group.generation)

    def pmi_bridge(
        self, rank: int, connection: socket.socket, on_error: Callable[[rdzv.Error], object], mapping: str | None = None
    ) -> Bridge:
        is_first = rank == self.group.worker_ranks[0]
        return Bridge(self._link, self.group.generation, rank, connection, on_error, is_first, mapping)

    async def publish(self, topic: str, text: str) -> bool:
        """For the job's other agents, spares included. Returns whether the server has it."""
        arguments = JOB_STORE, OWN_KEYS + topic, text.encode(errors="replace")
        return bool(await self._try(Operation("set", arguments, lambda _: True, quiet=True), _CALL_SECONDS))

    async def fetch(self, topic: str) -> str | None:
        """What another agent has published, if any has."""
        key = OWN_KEYS + topic
        if not await self._try(Operation("check", (JOB_STORE, [key]), bool, quiet=True), _CALL_SECONDS):
            return None
        return await self._try(Operation("get", (JOB_STORE, key), bytes.decode, quiet=True), _CALL_SECONDS)

    # For those who look on

    def on_connection(self, callback: Callable[[], object]) -> None:
        """For what a server must be told again if it has been restarted."""
        self._on_connection.append(callback)

    def describe_job(self, about: About) -> None:
        self._send("describe", 0, *about)

    def subscribe(self, runs_server: bool, had: list[str]) -> None:
        self._send("subscribe", 0, runs_server, had)

    def on_job_event(self, take: Callable[[JobEvent], object], set_deputy: Callable[[bool], object]) -> None:
        self._listen("event", lambda fields: take(JobEvent(*fields)))
        self._listen("deputy", set_deputy)
        self._on_connection.insert(0, lambda: set_deputy(False))

    def answer_logs_with(self, answer: Callable[[LogQuery], tuple[list[Line], str]]) -> None:
        def send(question: list[Any]) -> None:
            (lines, note), now = answer(LogQuery(*question[1])), time.time()
            self._send(
                "lines", 0, question[0], [[*each[:2], list(each.ranks), max(now - each.at, 0)] for each in lines], note
            )

        self._listen("logs", send)

    def _listen(self, event: str, listener: Callable[[Any], object]) -> None:
        self.briefing.listeners[event] = lambda payload: asyncio.get_running_loop().call_soon(listener, payload)

    # Their snapshots. The first three wait for the other agents, and raise when the generation ends.

    async def ask_for_choice(self, generation: int, offer: Offer) -> Choice:
        run, refusal, mark, world_size, holders, partner = await self._ask("offer", generation, generation, *offer)
        holders = [[Holder(*each) for each in its] for its in holders]
        return Choice(run, refusal, Mark(*mark), world_size, holders, partner and Holder(*partner))

    async def offer_as_spare(self, generation: int, offer: Offer) -> tuple[float, Mark] | None:
        """Returns the launch, and the oldest snapshot that it may still need."""
        answer = await self._ask("offer", 0, generation, *offer)
        return None if answer is None else (answer[0], Mark(*answer[1]))

    async def ask_for_verdict(self, generation: int, report: Report) -> tuple[Verdict, Holder | None]:
        """With the partner for the next round."""
        (number, safe, *rest), partner = await self._ask("snapshot", generation, generation, *report)
        return Verdict(number, safe and Mark(*safe), *rest), partner and Holder(*partner)

    def outdate_snapshots(self, floor: Mark, refusal: str = "") -> None:
        self._send("outdate", 0, *floor, clipped(refusal, REASON_LENGTH_MAX))

    async def _ask(self, name: str, ends_with: int, *arguments: object) -> Any:
        as_lists = msgpack.unpackb(msgpack.packb(arguments))
        return await self._link.call(
            Operation(name, as_lists, lambda it: it, generation=ends_with, quiet=True), math.inf
        )

    async def _try(self, operation: Operation[T], timeout: float) -> T | None:
        with suppress(rdzv.Error):
            return await self._link.call(operation, timeout)
        return None

    async def _tell(self, report: Operation[None], timeout: float) -> None:
        """No cause would follow a report that is refused, so the refusal takes its place."""
        with suppress(rdzv.Error):
            try:
                await self._link.call(report, timeout)
            except (rdzv.InvalidRequest, rdzv.LimitError) as refusal:
                self._state.end(type(refusal)(f"the server refused the report of a failure: {refusal}"), failed=True)

    def _send(self, name: str, ends_with: int, *arguments: object) -> Call:
        """Nobody waits for the reply. If the server is away, the next summary says it all again."""
        operation = Operation(name, arguments, nothing, generation=ends_with, quiet=True)
        self._link.start(call := Call(operation, 2 * _CALL_SECONDS, time.monotonic(), lambda: None))
        return call


class GrowthRule:
    """Newcomers wait for the last call, in case more come, unless they fill the job. The workers run on meanwhile."""

    def __init__(self, job_spec: JobSpec, size: int) -> None:
        self._job_spec = job_spec
        self._size = size
        self._waiting_since = math.inf

    def seconds_left(self, waiting: int, now: float) -> float:
        """0 once it is time to grow. Call it whenever the number of newcomers may have changed."""
        self._waiting_since = min(self._waiting_since, now) if waiting else math.inf
        return max(self._waiting_since + self._job_spec.last_call_to_grow(self._size, waiting) - now, 0)


async def grow_when_due(session: AgentSession) -> None:
    group, wakeup = session.group, asyncio.Event()
    rule = GrowthRule(session.options.config.job_spec, group.size)
    group.on_waiting(lambda _: wakeup.set())
    while seconds := rule.seconds_left(group.waiting, time.monotonic()):
        wakeup.clear()
        timer = asyncio.get_running_loop().call_later(seconds, wakeup.set)
        try:
            await wakeup.wait()
        finally:
            timer.cancel()
    await session.plan_stop("resize", f"{group.waiting} more can join")


# Questions from outside the job, each on a session of its own. They raise what the client does.


async def ask_about_server(options: JoinOptions) -> ServerView:
    token = options.session.token
    async with _operator(options, options.job if token and is_job_token(token.text) else NO_JOB) as link:
        return await link.call(operations.get_server(), _CALL_SECONDS)


async def ask_for_outcome(options: JoinOptions) -> Outcome | None:
    async with _operator(options, options.job) as link:
        return (await link.call(operations.get_summary(), None))["outcome"]


async def ask_for_record(
    options: JoinOptions,
    known: Container[int],
    with_hosts: Container[int],
    keep_hosts: Callable[[int, list[HostView]], Awaitable[None]],
    timeout: float,
) -> WholeJob:
    """It may leave out old generations that are `known`. Long lists of hosts that are new go to `keep_hosts`."""
    async with _operator(options, options.job) as link:
        ask = partial(link.call, timeout=timeout)
        job = await operations.fetch_job(ask, whole=True, known=known)
        for each in job["generations"]:
            if operations.lacks_hosts(each) and (number := each["generation"]) not in with_hosts:
                await keep_hosts(number, await operations.fetch_hosts(ask, number))
        return job


@asynccontextmanager
async def _operator(options: JoinOptions, job: str) -> AsyncIterator[Link]:
    link = Link(options.session._replace(job=job, is_operator=True, outlives_server=False))
    try:
        yield link
    finally:
        await link.close()
