"""The job in which the workers of one generation's agents meet, if they use rdzv themselves."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from rdzv.protocol.errors import GroupFailed, JobClosed
from rdzv.protocol.messages import Fault, Launch, MemberSpec
from rendezvous.core.base.limits import Account
from rendezvous.core.base.requests import Reply
from rendezvous.core.jobs.job import Job, JobRecorder
from rendezvous.core.membership.causes import Cause
from rendezvous.core.membership.generation import Ending, Generation
from rendezvous.core.membership.join_queue import Candidate


class WorkersJob(Job):
    """Its `root` is the agents' job, whose memory and generation numbers it shares."""

    def __init__(self, root: Job, recorder_for: Callable[[Job], JobRecorder], parent_generation: int) -> None:
        self.parent_generation = parent_generation
        super().__init__(root.context, recorder_for, root.name, _title(root.name), Account(root.account))
        self.root = root

    @property
    def is_orphan(self) -> bool:
        """Whether its agents' generation has ended."""
        return self.root.ending_of(self.parent_generation) is not None

    def _join(self, candidate: Candidate, fault: Fault | None) -> None:
        if self.outcome is not None and self.is_orphan:  # any other closed job starts afresh
            candidate.request.answer(Reply.of_error(self.outcome))
        else:
            self._enqueue(candidate, fault)
            self.root.moved_at = self.context.now  # a spare's join is no move, but a worker's is

    def next_number(self) -> int:
        """Workers start at their agents' number and share their counter, so that they can fence writes by it."""
        self.root.settle_later()  # Its agents must remember the number.
        return self.root.take_number() if self.last_generation else self.parent_generation

    def generation_sealed(self, generation: Generation, launches: Iterable[Launch]) -> None:
        super().generation_sealed(generation, launches)
        if agents := self._agents():
            agents.expect_worker_exit(None)

    def agents_ended(self, ending: Ending) -> None:
        """The workers share their agents' end, and its cause."""
        if (generation := self.membership.generation) is not None and not generation.ended:
            self._end(generation, ending)
        self.close(closed_with_agents(self.name, ending))

    def _pass_on(self, cause: Cause, culprit: MemberSpec, final: bool) -> None:
        """A failure among the workers is one of their agents' too."""
        if (agents := self._agents()) and (cause.spends_restart or final):
            cause = cause._replace(rank=agents.agent_of(culprit), reason=f"rank {cause.rank}: {cause.reason}")
            if final or cause.kind == "died":
                agents.report(cause, final)
            else:
                agents.expect_worker_exit(cause)

    def _agents(self) -> Generation | None:
        return None if self.is_orphan else self.root.membership.generation


def closed_with_agents(name: str, ending: Ending) -> JobClosed:
    return JobClosed(f"{_title(name)} is over: {ending}", isinstance(ending, GroupFailed), str(ending))


def _title(name: str) -> str:
    return f"the workers' job of {name!r}"
