"""The standing of a job's hosts: which are cordoned, which fail their check, and which are benched for its failures.

A host is benched when it is the first cause twice in a row. It is cleared if a failure shows that the fault goes with
its rank, or that other hosts have it too. Names of hosts are compared without regard to case, and a cordon of
node1 covers node1.example.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Container, Iterable
from typing import Literal, NamedTuple

from rdzv.protocol.errors import FailureKind
from rdzv.protocol.messages import JobSpec, MemberSpec
from rendezvous.core.base.context import JobScope
from rendezvous.core.base.limits import ENTRY_BYTES, Account
from rendezvous.core.base.timers import Timer
from rendezvous.core.base.wording import listing, quote
from rendezvous.core.membership.causes import Cause
from rendezvous.core.membership.generation import Generation
from rendezvous.core.sessions.session import Session

State = Literal["cordoned", "benched", "cleared"]

_CLEARED_MAX = 100
_SWEEP_SECONDS = 3600.0  # A host that is only being restarted must keep its mark.
_CAUSE_LENGTH_MAX = 500
_EXCUSES_MAX, _EXCUSES_FOR_EVER = 2, 2**31
_RECOVERED_SECONDS = 600.0  # After so much new work, the same error on another host is a new fault.


class Mark(NamedTuple):
    host: str
    reason: str
    since: float  # a Unix time
    signature: str = ""  # of the error that it is benched for

    @property
    def weight(self) -> int:
        return 2 * (ENTRY_BYTES + len(self.host)) + len(self.reason)


class Blame(NamedTuple):
    """Where the latest first cause was."""

    host: str
    node_rank: int
    is_last_rank: bool
    kind: FailureKind
    signature: str = ""
    excuses: int = 0  # how often its host may now have this error alone, since other hosts have had it

    def is_repeated_by(self, other: Blame) -> bool:
        """When a job shrinks, the last rank's work goes to another number."""
        has_same_place = self.node_rank == other.node_rank or (self.is_last_rank and other.is_last_rank)
        return has_same_place and self.kind == other.kind

    def is_same_fault(self, later: Blame, seconds_of_new_work: float) -> bool:
        """With no signature, only the rank links two failures, and hosts are lost whatever their ranks."""
        if self.signature != later.signature:
            return False
        if self.signature:
            return self.is_repeated_by(later) or seconds_of_new_work < _RECOVERED_SECONDS
        return self.is_repeated_by(later) and self.kind != "died"

    def has_followed_rank(self, later: Blame) -> bool:
        """A vague error must have been found to be shared before."""
        return self.is_repeated_by(later) and bool(self.signature or self.excuses)


def is_same_host(one: str, other: str) -> bool:
    """People leave out the domain, and so do some machines."""
    short, long = sorted((name.casefold().rstrip(".") for name in (one, other)), key=len)
    return short == long or (long.startswith(f"{short}.") and not long.replace(".", "").isdecimal())


def _blame_for(generation: Generation, cause: Cause) -> Blame | None:
    """A worker that only lost a peer says nothing of its host, and neither does a hang with no suspect."""
    member = generation.members[cause.rank]
    if cause.rank < 0 or cause.symptom or not member.session.id:
        return None
    is_last_rank = cause.rank == generation.size - 1
    return Blame(member.spec.host.casefold(), cause.rank, is_last_rank, cause.kind, cause.signature)


class StandingRecorder:
    def marked(self, state: State, mark: Mark) -> None: ...
    def unmarked(self, state: State, mark: Mark) -> None: ...
    def blamed(self, blame: Blame | None) -> None: ...


class Standing:
    def __init__(self, job: JobScope, recorder: StandingRecorder, present: Callable[[], Iterable[MemberSpec]]) -> None:
        self._job = job
        self._present = present
        self._absent: set[str] = set()  # at the last sweep
        self._sweep_timer = Timer(self._sweep)
        self._recorder = recorder
        self._account = Account(job.account)
        self.cordoned: dict[str, Mark] = {}  # each by the folded name, oldest first
        self.benched: dict[str, Mark] = {}
        self.cleared: dict[str, Mark] = {}
        self.marks: dict[State, dict[str, Mark]] = {
            "cordoned": self.cordoned,
            "benched": self.benched,
            "cleared": self.cleared,
        }
        self.changes = 0  # counts those of the marks
        self.blame: Blame | None = None
        self.unfit: dict[Session, Mark] = {}  # Agents repeat that their checks fail, so these need no rows.

    # For the seal

    def is_cordoned(self, spec: MemberSpec) -> bool:
        return self._cordon_of(spec.host) is not None

    def is_benched(self, spec: MemberSpec) -> bool:
        return spec.host.casefold() in self.benched

    def why_no_seat(self, spec: MemberSpec) -> str | None:
        if mark := self._cordon_of(spec.host):
            return f"{spec.host} is cordoned{': ' * bool(mark.reason)}{mark.reason}"
        if mark := self.benched.get(spec.host.casefold()):
            return f"{spec.host} is benched, and gets a seat only as a last resort, since {mark.reason}"
        return None

    def _cordon_of(self, host: str) -> Mark | None:
        return next((mark for name, mark in self.cordoned.items() if is_same_host(name, host)), None)

    def describe_unfit(self) -> str:
        lines = (f"{mark.host} ({mark.reason.partition(chr(10))[0]})" for mark in self.unfit.values())
        return listing(lines, len(self.unfit), 8)

    def choose(self, specs: list[MemberSpec], job_spec: JobSpec, survivors: Container[str]) -> list[MemberSpec]:
        """Cleared hosts go behind the spares. Benched ones only make up the least size, the longest benched first."""
        if not (self.benched or self.cleared):
            return specs
        benched_order = {host: place for place, host in enumerate(self.benched)}
        benched = sorted(filter(self.is_benched, specs), key=lambda spec: benched_order[spec.host.casefold()])
        cleared = [spec for spec in specs if spec.host.casefold() in self.cleared and spec.name not in survivors]
        behind = {spec.name: spec for spec in (*cleared, *benched)}
        chosen = [spec for spec in specs if spec.name not in behind]
        size = max(job_spec.usable(len(specs) - len(benched)), job_spec.smallest)
        return chosen + list(behind.values())[: max(size - len(chosen), 0)]

    # After a failure

    def judge(self, generation: Generation, cause: Cause, seconds_of_new_work: float) -> str:
        """Returns why no host is at fault for this failure, if that is so, and clears those benched for it."""
        if (blame := _blame_for(generation, cause)) is None:
            return ""
        last = self.blame if self.blame is not None and self.blame.is_same_fault(blame, seconds_of_new_work) else None
        why, excuses = "", 0 if last is None else last.excuses
        if other := generation.other_host_with(cause):
            why, excuses = f"{other} had the same error", max(excuses, _EXCUSES_MAX)
        elif last is not None and last.host == blame.host:
            why, excuses = "other hosts have had the same error" * bool(excuses), excuses - 1
        elif last is not None and (last.host in self.benched or last.has_followed_rank(blame)):
            why, excuses = f"the error has moved here from {last.host}", _EXCUSES_FOR_EVER
        elif last is not None and blame.signature:
            why, excuses = f"{last.host} had the same error before", max(excuses, min(excuses + 1, _EXCUSES_MAX))
        if why:
            for host, mark in list(self.benched.items()):
                if mark.signature == blame.signature and (blame.signature or (last and last.host == host)):
                    self._clear(host, f"{blame.host} has failed in the same way, so no host is at fault")
            self.set_blame(blame._replace(excuses=excuses))
        return why

    def note_failure(self, generation: Generation, cause: Cause, spares: Iterable[MemberSpec] | None) -> None:
        """For one that may be its host's fault. With no `spares`, the job benches no hosts."""
        if (blame := _blame_for(generation, cause)) is None or (spares is None and not cause.signature):
            return
        host, last = generation.members[cause.rank].spec.host, self.blame
        self.set_blame(blame)
        if spares is not None and last is not None and last.host == blame.host and not last.excuses:
            hosts = {spec.host.casefold() for spec in (*(each.spec for each in generation.members), *spares)}
            reason = f"it was the first cause twice in a row: {cause.reason[:_CAUSE_LENGTH_MAX]}"
            self._bench(Mark(host, reason, self._job.context.unix_time(), cause.signature), hosts)
        elif last is not None and last.host in self.benched and last.is_repeated_by(blame):
            self._clear(last.host, f"the fault followed its rank to {host}")

    def _bench(self, mark: Mark, hosts: set[str]) -> None:
        """If most hosts seem bad, the fault is more likely the program's."""
        if len(hosts) == 1:
            return
        host, reason = mark.host, mark.reason
        if host.casefold() not in self.benched:
            self._job.context.counters.hosts_benched += 1
            self._job.log("host_benched", f"{host} is benched, since {quote(reason, 300)}", logging.WARNING)
            self._job.tell("host_benched", f"{host} is benched, since {reason}", host=host, key=host)
        self.remove("cleared", host)
        self.put("benched", mark)
        for each in [each for each in self.benched if each in hosts][: -(len(hosts) // 2)]:
            self._clear(each, "more than half of the hosts would have been benched")

    def _clear(self, host: str, reason: str) -> None:
        mark = self.benched[host]
        self.remove("benched", host)
        self.put("cleared", Mark(mark.host, reason, self._job.context.unix_time()))
        self._job.log("host_cleared", f"{mark.host} is no longer benched, since {reason}")
        if len(self.cleared) > _CLEARED_MAX:
            self.remove("cleared", next(iter(self.cleared)))

    def _sweep(self) -> None:
        """Drops the marks of hosts that were absent at two sweeps in a row. Only an operator lifts a cordon."""
        present = {spec.host.casefold() for spec in self._present()}
        absent = {*self.benched, *self.cleared} - present - {mark.host.casefold() for mark in self.unfit.values()}
        for host in sorted(absent & self._absent):
            self.remove("benched", host)
            self.remove("cleared", host)
        self._absent = absent - self._absent
        self._sweep_later()
        self._job.settle_later()

    def _sweep_later(self) -> None:
        if self.benched or self.cleared:
            self._job.context.timers.set(self._sweep_timer, self._job.context.now + _SWEEP_SECONDS)
        else:
            self._job.context.timers.cancel(self._sweep_timer)

    # By an operator, and at the job's end

    def cordon(self, host: str, reason: str) -> None:
        mark = Mark(host, reason, self._job.context.unix_time())
        self._account.check_room(mark.weight)
        self.put("cordoned", mark)

    def forget_host(self, host: str) -> list[State]:
        """Returns the states that it had."""
        if self.blame is not None and is_same_host(self.blame.host, host):
            self.set_blame(None)
        found = [(state, name) for state, marks in self.marks.items() for name in marks if is_same_host(name, host)]
        return list({state: self.remove(state, name) for state, name in found})

    def forget(self, *states: State) -> None:
        self.set_blame(None)
        self.unfit.clear()
        for state in states:
            for host in list(self.marks[state]):
                self.remove(state, host)

    def put(self, state: State, mark: Mark) -> None:
        self.remove(state, mark.host)
        self.marks[state][mark.host.casefold()] = mark
        self._account.adjust(mark.weight)
        self.changes += 1
        self._absent.discard(mark.host.casefold())
        self._sweep_later()
        self._recorder.marked(state, mark)

    def remove(self, state: State, host: str) -> bool:
        if (mark := self.marks[state].pop(host.casefold(), None)) is not None:
            self._account.adjust(-mark.weight)
            self.changes += 1
            self._sweep_later()
            self._recorder.unmarked(state, mark)
        return mark is not None

    def set_blame(self, blame: Blame | None) -> None:
        if blame != self.blame:
            self.blame = blame
            self._recorder.blamed(blame)
