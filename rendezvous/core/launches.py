"""Whether an agent that comes after its job has closed is late for that launch, or is the start of a new one.

A launch is one start of a job's command on all its hosts. An agent's first join says what it knows of its launch, and
gets the outcome if that is the launch which has ended. Any other join starts the job afresh.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from rdzv.protocol.errors import Error, JobClosed
from rdzv.protocol.framing import Reply
from rdzv.protocol.messages import Launch
from rendezvous.core.alarms import Alarm
from rendezvous.core.batch import Path
from rendezvous.core.context import Context
from rendezvous.core.limits import ENTRY_BYTES, Account
from rendezvous.core.sessions import Holdup, Request, Wait

LATE_SECONDS_MAX = 600.0  # after this long, a job's name is simply free
DOUBT_SECONDS = 15.0  # how long new hosts wait for a sign that they are a new launch
_ADVICE = "this host came too late for that launch: run the command once more to start the job anew"


class Arrival(NamedTuple):
    request: Request
    launch: Launch
    min_size: int
    join: Callable[[], None]


class Launches(Wait):
    """The agents of a job's latest launch. Requests wait here while it is in doubt which launch they belong to."""

    def __init__(self, context: Context, path: Path, parent: Account) -> None:
        self._context = context
        self._path = path
        self._account = Account(parent)
        self.agents: set[str] = set()
        self._launch_ids: set[str | None] = set()
        self._commands: set[str] = set()
        self.outcome: Reply | None = None  # once the launch has ended, until the next begins
        self._ended_at = -math.inf  # unknown after a restore
        self._in_doubt: dict[Request, Arrival] = {}
        self._doubt_ends_at = 0.0
        self._alarm = Alarm(self._end_doubt)
        self._expiry = Alarm(self.forget)

    def arrive(self, arrival: Arrival) -> None:
        is_late = False if self.outcome is None else self._is_late(arrival.launch)
        if is_late is None:
            self._doubt(arrival)
        elif is_late:
            self._give_outcome(arrival)
        else:
            self._admit(arrival)

    def job_closed(self, outcome: Reply) -> None:
        if self.agents:
            self.resume_ended(outcome)
            self._ended_at = self._context.now
            self._context.save(self._path, (True,))

    def resume_ended(self, outcome: Reply) -> None:
        _, message, details = outcome.payload
        closed = JobClosed(f"{message}; {_ADVICE}", details["failed"], details["reason"] or _ADVICE, details["detail"])
        self.outcome = Reply.of_error(closed)
        self._context.alarms.set(self._expiry, self._context.now + LATE_SECONDS_MAX)

    def job_reopened(self) -> None:
        if self.outcome is not None:
            self.forget()

    def job_deserted(self) -> None:
        """With no outcome, there is nothing to be late for."""
        if self.outcome is None:
            self.forget()

    def forget(self) -> None:
        """The job is free for a new launch, to which those in doubt then belong."""
        if self.agents:
            self._context.drop(self._path)
        self.agents, self._launch_ids, self._commands, self.outcome = set(), set(), set(), None
        self._account.clear()
        self._context.alarms.cancel(self._expiry)
        for arrival in self._take_those_in_doubt():
            self._admit(arrival)

    def remember(self, agent: str, launch_id: str | None, command: str) -> None:
        if agent not in self.agents and len(self.agents) < self._context.limits.max_job_sessions:
            self.agents.add(agent)
            self._launch_ids.add(launch_id)
            self._commands.add(command)
            self._account.adjust(ENTRY_BYTES + len(agent))
            self._context.save((*self._path, agent), (launch_id, command))

    def withdraw(self, request: Request) -> None:
        del self._in_doubt[request]

    def describe(self) -> str:
        return "to learn which launch it belongs to"

    def explain(self) -> Holdup:
        return Holdup(
            "waiting to join: the job has lately ended on other hosts, so this one counts as late unless more come for "
            f"a new launch within {max(self._doubt_ends_at - self._context.now, 0):.0f} s"
        )

    def _is_late(self, launch: Launch) -> bool | None:
        """None if nothing tells."""
        has_another_id = launch.launch_id is not None and launch.launch_id not in self._launch_ids
        if has_another_id or launch.command not in self._commands:
            return False
        if self._context.now - launch.age < self._ended_at:
            return True
        if launch.agent in self.agents:  # it has had its part, so its command was run again
            return False
        return True if launch.launch_id is not None else None

    def _doubt(self, arrival: Arrival) -> None:
        """Enough new hosts to form the job are a new launch. One alone could be late for any."""
        self._in_doubt[arrival.request], arrival.request.wait = arrival, self
        if len(self._in_doubt) >= max(arrival.min_size, 2):
            self.forget()
        else:
            self._doubt_ends_at = self._context.now + DOUBT_SECONDS
            self._context.alarms.cancel(self._alarm)
            self._context.alarms.set(self._alarm, self._doubt_ends_at)

    def _end_doubt(self) -> None:
        for arrival in self._take_those_in_doubt():
            self._give_outcome(arrival)

    def _take_those_in_doubt(self) -> list[Arrival]:
        self._context.alarms.cancel(self._alarm)
        in_doubt, self._in_doubt = self._in_doubt, {}
        return list(in_doubt.values())

    def _admit(self, arrival: Arrival) -> None:
        try:
            arrival.join()
        except Error as error:
            arrival.request.answer(Reply.of_error(error))
        else:
            self.remember(*arrival.launch[:3])

    def _give_outcome(self, arrival: Arrival) -> None:
        assert self.outcome is not None
        self.remember(*arrival.launch[:3])
        arrival.request.commit(self.outcome)
