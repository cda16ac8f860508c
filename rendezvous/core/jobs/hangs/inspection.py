"""One question to all of a generation's agents: where are your workers now?"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from rdzv.protocol.errors import LimitError
from rdzv.protocol.reports import HostReport, WorkerReport
from rendezvous.core.base.limits import ENTRY_BYTES, Account
from rendezvous.core.base.requests import Reply
from rendezvous.core.base.timers import Timer
from rendezvous.core.jobs.hangs.stacks import StackMerger
from rendezvous.core.membership.generation import Generation, Member

_ANSWER_SECONDS = 4.0  # An agent takes up to 3 s over a worker that does not answer.
_SECONDS_FOR_EACH_HOST = 0.0005


class Inspection:
    """`on_done` is called once: when the `expected` node ranks have answered, or time is up."""

    def __init__(
        self, generation: Generation, expected: Iterable[int], question: Reply, on_done: Callable[[Inspection], None]
    ) -> None:
        self._context = generation.context
        self._account = Account(generation.job.account)
        self._on_done = on_done
        self._timer = Timer(self._finish)
        self.unanswered = set(expected)
        self.workers: dict[int, list[WorkerReport]] = {}  # by node rank
        self.stacks = StackMerger()
        self.has_timed_out = False
        self.is_partial = False  # whether a report may lack moves, or did not fit into the job's memory
        for member in generation.members:
            member.session.send(question)
        patience = _ANSWER_SECONDS + _SECONDS_FOR_EACH_HOST * generation.size
        self._context.timers.set(self._timer, self._context.now + patience * bool(self.unanswered))

    def add(self, member: Member, report: HostReport) -> None:
        if member.rank in self.workers:
            return
        self.unanswered.discard(member.rank)
        if not self.unanswered:
            self._context.timers.set(self._timer, self._context.now)
        entries = sum(2 + len(each.counts or ()) // 2 for each in report.workers)
        try:
            self._account.charge(ENTRY_BYTES * entries + self.stacks.weight_of_new(report.stacks))
        except LimitError:
            self.is_partial = True
            self.stacks.left_out += len(report.stacks)
            return
        self.workers[member.rank] = list(report.workers)
        self.has_timed_out |= report.has_timed_out
        self.is_partial |= report.may_miss_moves
        self.stacks.left_out += report.stacks_left_out
        for stack in report.stacks:
            self.stacks.add(stack, member.spec.host)

    def cancel(self) -> None:
        self._context.timers.cancel(self._timer)
        self._account.clear()

    def _finish(self) -> None:
        self._account.clear()
        self._on_done(self)
