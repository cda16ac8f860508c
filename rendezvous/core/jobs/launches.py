"""Keeps launches apart. A launch is one start of a job's command on all its hosts.

An agent's first join says what it knows of its launch. It gets a job's outcome only if it belongs to the launch that
did the work. Otherwise it starts the job afresh, or is refused. docs/failures.md has the rules.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import NamedTuple

from rdzv.protocol.errors import Error, JobClosed, OtherLaunch
from rdzv.protocol.messages import Launch
from rendezvous.core.base.context import JobScope
from rendezvous.core.base.limits import ENTRY_BYTES, Account
from rendezvous.core.base.requests import Reply, Request, Wait, WaitReport
from rendezvous.core.base.timers import Timer
from rendezvous.core.membership.join_queue import Candidate

LATE_SECONDS_MAX = 600.0  # after this long, a job's name is simply free
DOUBT_SECONDS = 15.0  # how long new hosts wait for a sign that they are a new launch
UNKNOWN_LAUNCH = Launch("", None, "?", False)  # of a member that a server without its state has not heard from
_ADVICE = "this host came too late for that launch: run the command once more to start the job anew"


class AgentJoin(NamedTuple):
    candidate: Candidate
    launch: Launch
    join: Callable[[], None]


class LaunchRecorder:
    def agent_added(self, agent: str, launch_id: str | None, command: str) -> None: ...
    def ended(self) -> None: ...
    def forgotten(self) -> None: ...


class Launches(Wait):
    """The agents of a job's latest launch. Requests wait here while it is in doubt which launch they belong to."""

    def __init__(self, job: JobScope, recorder: LaunchRecorder) -> None:
        self._job = job
        self._context = job.context
        self._recorder = recorder
        self._account = Account(job.account)
        self.agents: set[str] = set()  # that have had a seat, or were told of the end
        self.launch_ids: set[str] = set()  # of the members
        self._commands: set[str] = set()
        self.late_reply: Reply | None = None  # for late agents, from the end of the launch until the next begins
        self._ended_at = -math.inf  # unknown after a restore
        self._in_doubt: dict[Request, AgentJoin] = {}
        self._doubt_ends_at = 0.0
        self._doubt_timer = Timer(self._end_doubt)
        self._expiry_timer = Timer(self.forget)

    def is_stranger(self, launch: Launch) -> bool:
        """Whether nothing ties it to the members."""
        is_known = not self._commands or not self._commands.isdisjoint((launch.command, UNKNOWN_LAUNCH.command))
        has_other_id = launch.is_id_given and bool(self.launch_ids)
        return not ((is_known and not has_other_id) or self._is_vouched_for(launch))

    def arrive_after_end(self, agent_join: AgentJoin) -> None:
        candidate, launch, _ = agent_join
        is_run_again = launch.agent in self.agents and self._context.now - launch.age >= self._ended_at
        has_another_id = launch.launch_id is not None and launch.launch_id not in self.launch_ids
        if not is_run_again and self._is_vouched_for(launch):
            assert self.late_reply is not None
            self._answer(agent_join, self.late_reply)
            return
        self._in_doubt[candidate.request], candidate.request.wait = agent_join, self
        # One host had a part in the last launch, so those that fill the job cannot all be late for it.
        fills_job = len(self._in_doubt) >= candidate.job_spec.largest
        if is_run_again or has_another_id or self.is_stranger(launch) or fills_job:
            self.forget()
        else:
            self._doubt_ends_at = self._context.now + DOUBT_SECONDS
            self._context.timers.cancel(self._doubt_timer)
            self._context.timers.set(self._doubt_timer, self._doubt_ends_at)

    def of_other_launches(self, candidates: Collection[Candidate]) -> list[Candidate]:
        """Of those without a seat when the job finishes, the agents that must not take its success for their own.

        Spares with the members' command are extra hosts, unless they are enough to be the same launch made twice.
        """
        agents = [(each, each.launch) for each in candidates if each.launch is not None]
        doubtful = [each for each, launch in agents if not self._is_vouched_for(launch)]
        if doubtful and len(doubtful) >= doubtful[0].job_spec.largest:
            return doubtful
        return [each for each, launch in agents if each.blocker is not None or self.is_stranger(launch)]

    def second_launch_refusal(self) -> Reply:
        text = f"{self._job.title} has finished under another launch, and this host has run nothing"
        return Reply.of_error(OtherLaunch(f"{text}: give each launch its own name, or pass --spare to an extra host"))

    def job_closed(self, outcome: JobClosed, candidates: Collection[Candidate]) -> None:
        has_had_members = bool(self._commands)
        for launch in (each.launch for each in candidates if each.launch is not None):
            self.remember(*((launch.agent, None, "") if has_had_members else launch[:3]))
        if self.agents:
            self.resume_ended(outcome)
            self._ended_at = self._context.now
            self._recorder.ended()

    def resume_ended(self, outcome: JobClosed) -> None:
        facts = outcome.failed, outcome.reason or _ADVICE, outcome.detail, outcome.exit_code
        closed = JobClosed(f"{outcome}; {_ADVICE}", *facts)
        self.late_reply = Reply.of_error(closed)
        self._context.timers.set(self._expiry_timer, self._context.now + LATE_SECONDS_MAX)

    def job_begins_afresh(self) -> None:
        """The last launch has had no outcome, so there is nothing to be late for."""
        if self.late_reply is None:
            self.forget()

    def forget(self) -> None:
        """Free the job for a new launch. The agents in doubt then belong to that one."""
        if self.agents:
            self._recorder.forgotten()
        self.agents, self.launch_ids, self._commands, self.late_reply = set(), set(), set(), None
        self._account.clear()
        self._context.timers.cancel(self._expiry_timer)
        for agent_join in self._take_those_in_doubt():
            try:
                agent_join.join()
            except Error as error:
                agent_join.candidate.request.answer(Reply.of_error(error))

    def remember(self, agent: str, launch_id: str | None, command: str) -> None:
        """An agent that has had no seat is remembered with no id and no command."""
        is_new = agent not in self.agents or (command and command not in self._commands)
        if is_new and len(self.agents) + len(self._commands) < 2 * self._context.limits.max_job_sessions:
            self.agents.add(agent)
            self.launch_ids.update(filter(None, [launch_id]))
            self._commands.update(filter(None, [command]))
            self._account.adjust(ENTRY_BYTES + len(agent))
            self._recorder.agent_added(agent, launch_id, command)

    def withdraw(self, request: Request) -> None:
        del self._in_doubt[request]

    def describe(self) -> str:
        return "to learn which launch it belongs to"

    def explain(self) -> WaitReport:
        return WaitReport(
            "waiting to join: the job has lately ended on other hosts, so this one is refused unless more come for "
            f"a new launch within {max(self._doubt_ends_at - self._context.now, 0):.0f} s"
        )

    def _is_vouched_for(self, launch: Launch) -> bool:
        return launch.is_spare or launch.launch_id in self.launch_ids

    def _end_doubt(self) -> None:
        text = f"{self._job.title} has lately ended on other hosts, and this host may be late for it or be a new launch"
        advice = "run the command once more to start the job anew, or give each launch its own RDZV_LAUNCH_ID"
        refusal = Reply.of_error(OtherLaunch(f"{text}: {advice}"))
        for agent_join in self._take_those_in_doubt():
            self._answer(agent_join, refusal)

    def _take_those_in_doubt(self) -> list[AgentJoin]:
        self._context.timers.cancel(self._doubt_timer)
        in_doubt, self._in_doubt = self._in_doubt, {}
        return list(in_doubt.values())

    def _answer(self, agent_join: AgentJoin, reply: Reply) -> None:
        self.remember(agent_join.launch.agent, None, "")
        agent_join.candidate.request.commit(reply)
