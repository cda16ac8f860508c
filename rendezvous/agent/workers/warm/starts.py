"""`--warm`: learns what the workers import, keeps standbys that have imported it, and says when it cannot."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

import rdzv
import rdzv.aio
from rendezvous.agent.console import Console
from rendezvous.agent.plan import LaunchPlan
from rendezvous.agent.plan.environment import GENERATION_VARIABLES
from rendezvous.agent.session import AgentSession
from rendezvous.agent.watch.memory import rooms
from rendezvous.agent.workers.supervisor_client import SupervisorClient, WorkerSpec
from rendezvous.agent.workers.warm.import_list import ImportList
from rendezvous.agent.workers.warm.standbys import PythonCommand, Standbys, is_held_by_probe, parse_python
from rendezvous.core.base.wording import counted

_POLL_SECONDS = 0.25
_QUIET_SECONDS = 1.0  # Standbys start when the workers have imported nothing for this long, so as not to slow them.
_FETCH_SECONDS_MAX = 30.0
_MB = 10**6
_STANDBY_BYTES, _RESERVE_BYTES = 300 * _MB, 500 * _MB
_PASSING = ("the installed packages have changed", "your code has changed")


class WarmStarts:
    """`variables` gives those of the workers that are the same in every generation."""

    _session: AgentSession

    def __init__(self, plan: LaunchPlan, variables: Callable[[], dict[str, str]], console: Console) -> None:
        self._plan, self._slots, self._variables, self._console = plan, plan.slots, variables, console
        self._say = console.say
        self._python = parse_python(plan.slots[0].command)
        self._logs: list[Path] = []  # of the running workers
        self._imports = self._empty_lists()
        self._supervisor = SupervisorClient()
        self._standbys: Standbys | None = None
        self._generation = 0  # the latest in which this host had workers
        self._changed_at = 0.0
        self._is_publisher = False
        self._is_off = self._is_paused = self._are_outdated = self._has_said_ready = False
        self._said: set[str] = set()
        self._tasks: list[asyncio.Task[None]] = []
        self._fetching: asyncio.Task[None] | None = None

    def begin(self, session: AgentSession) -> None:
        self._session = session
        if self._python is None:
            self._give_up(f"{self._slots[0].command[0]} is not Python itself, with a script or a module")
        elif self._plan.agent.mpi:
            self._give_up("MPI reads the rank as it is loaded")
        else:
            self._tasks = [
                self._console.in_background(each, "--warm") for each in (self._tend(self._python), self._publish())
            ]

    def become_spare(self) -> None:
        """A host that has run no worker learns from the others, through the job's store."""
        if self._tasks and not self._generation and self._fetching is None:
            self._fetching = self._console.in_background(self._fetch(), "--warm")

    def follow(self, group: rdzv.aio.Group, logs: list[Path]) -> None:
        """For the workers of a new generation."""
        if self._fetching is not None:
            self._fetching.cancel()
        self._logs = logs
        self._follow_logs()
        self._generation, self._changed_at, self._is_paused = group.generation, time.monotonic(), False
        self._is_publisher = group.role_worker_ranks[0] == 0

    def read_logs(self) -> None:
        """Call it before the workers' files are removed."""
        before = self._line_count
        for imports in self._imports:
            imports.read_log()
        if self._line_count > before:
            self._changed_at = time.monotonic()
        if variable := next(filter(None, (each.late_variable for each in self._imports)), None):
            self._imports, self._are_outdated = self._empty_lists(), True
            self._say(
                f"a warm worker has set {variable}, which its libraries had read before. Unless it has a "
                "process group by now, it begins again cold, and so does the next start"
            )
        if reason := next(filter(None, (each.why_cut for each in self._imports)), None):
            self._say_once("cut", f"a warm start has only the imports that come before {reason}")

    def take(self, idle: SupervisorClient) -> Standbys | None:
        """If there are standbys, their supervisor changes places with the `idle` one."""
        standbys = self._standbys
        if standbys is None or not standbys.can_run or self._is_off or self._is_paused or self._are_outdated:
            return None
        self._standbys, self._supervisor = None, idle
        return standbys

    async def close(self) -> None:
        tasks = [*self._tasks, *filter(None, [self._fetching])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._discard()
        await self._supervisor.close()

    # The standbys

    async def _tend(self, python: PythonCommand) -> None:
        if not await is_held_by_probe(python, self._environment()):
            self._give_up("this Python does not load the probe, as under -E, -I or -S, or is a wrapper")
        while not self._is_off:
            await asyncio.sleep(_POLL_SECONDS)
            self.read_logs()
            try:
                await self._advance()
            except OSError as error:
                self._pause(f"the warm workers could not be started: {error}")
            if self._is_paused or self._are_outdated:
                await self._discard()
        await self._discard()

    async def _advance(self) -> None:
        if (standbys := self._standbys) is None:
            is_due = (
                all(self._imports) and time.monotonic() >= self._changed_at + _QUIET_SECONDS and not self._is_paused
            )
            if is_due and self._has_room(len(self._slots) * _STANDBY_BYTES):
                self._standbys = Standbys(self._supervisor, self._plan.probes_folder, self._on_cold)
                await self._start(self._standbys)
        elif standbys.has_lost_one:
            self._pause("a warm worker has died")
        elif self._has_room(0) and not self._are_outdated:
            standbys.catch_up(self._imports)
            if standbys.are_ready and not self._has_said_ready:
                self._has_said_ready = True
                size = f"{standbys.private_bytes() / _MB:.0f} MB"
                self._say(f"ready for a warm start, with {counted(len(self._slots), 'worker')} of {size}")

    async def _start(self, standbys: Standbys) -> None:
        specs = [
            WorkerSpec(slot.command, {"LOCAL_RANK": str(index)} | slot.variables, slot.cpus, [0], {})
            for index, slot in enumerate(self._slots)
        ]
        await standbys.start(self._environment(), specs, self._imports, GENERATION_VARIABLES)

    async def _discard(self) -> None:
        standbys, self._standbys, self._are_outdated = self._standbys, None, False
        if standbys is not None:
            await standbys.discard()

    def _environment(self) -> dict[str, str]:
        """With no rank and no address, no library can reach the running workers."""
        variables = {name: value for name, value in self._variables().items() if name not in GENERATION_VARIABLES}
        return variables | {"LOCAL_WORLD_SIZE": str(len(self._slots))}

    def _has_room(self, more_bytes: int) -> bool:
        if (free := min(each.free for each in rooms())) < (needed := more_bytes + _RESERVE_BYTES):
            self._pause("too little memory is free", f": {free / _MB:.0f} MB, and warm workers need {needed / _MB:.0f}")
        return free >= needed

    def _on_cold(self, reason: str) -> None:
        if reason in _PASSING:
            self._say_once(reason, f"this start is cold after all, as {reason}")
            self._imports, self._are_outdated = self._empty_lists(), True
            self._follow_logs()
        else:
            self._give_up(reason)

    def _pause(self, reason: str, figures: str = "") -> None:
        """Until the next generation."""
        self._is_paused = True
        self._say_once(reason, f"the next start will be cold, as {reason}{figures}")

    def _give_up(self, reason: str) -> None:
        if not self._is_off:
            self._is_off = True
            self._say(f"every start is cold in spite of --warm, as {reason}")

    def _say_once(self, topic: str, text: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._say(text)

    # The list of imports

    @property
    def _line_count(self) -> int:
        return sum(map(len, self._imports))

    def _follow_logs(self) -> None:
        for imports, log in zip(self._imports, self._logs, strict=True):
            imports.follow(log)

    def _empty_lists(self) -> list[ImportList]:
        return [ImportList(self._python and self._python.package) for _ in self._slots]

    def _learn(self, published: str) -> None:
        """A list that has not simply grown was learnt anew."""
        first, *others = (f"{each.strip()}\n" for each in published.split("\n\n"))
        texts = [first, *(others or [first])[:1] * (len(self._slots) - 1)]
        if not all(text.startswith(imports.text()) for imports, text in zip(self._imports, texts, strict=True)):
            self._imports, self._are_outdated = self._empty_lists(), True
        for imports, text in zip(self._imports, texts, strict=True):
            imports.add(text)

    async def _publish(self) -> None:
        """Again in each generation, since the server may have lost its state."""
        published: object = None
        while True:
            await asyncio.sleep(_QUIET_SECONDS)
            latest = self._generation, self._line_count
            if self._is_publisher and self._session.ending is None and all(self._imports) and published != latest:
                text = "\n".join(each.text() for each in self._imports[:2])  # Rank 0 may differ from the rest.
                if await self._session.publish(self._topic, text):
                    published = latest

    async def _fetch(self) -> None:
        began_at = time.monotonic()
        while not self._is_off:
            if (published := await self._session.fetch(self._topic)) is not None:
                self._learn(published)
            await asyncio.sleep(min(_QUIET_SECONDS + (time.monotonic() - began_at) / 10, _FETCH_SECONDS_MAX))

    @property
    def _topic(self) -> str:
        return f"imports/{self._session.options.config.member_spec.role}"
