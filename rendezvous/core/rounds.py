"""Barriers and collectives, each as a counter plus a flag.

The counter is the round's set of absent ranks. The flag is the reply that its release leaves on each member's
lane, where a member that timed out or reconnected finds it. So a round is forgotten as soon as it is released,
and a job may use any number of names.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from itertools import chain, islice, pairwise
from typing import TYPE_CHECKING, NamedTuple

from rdzv.protocol.errors import Absentee, Conflict, Error, InvalidRequest, LimitError
from rdzv.protocol.framing import Reply
from rdzv.protocol.messages import make_record
from rdzv.protocol.ranges import format_ranges, in_ranges
from rendezvous.core.collectives import Collective
from rendezvous.core.lateness import LATE_SECONDS
from rendezvous.core.limits import ENTRY_BYTES, Account, past_limit
from rendezvous.core.rank_set import RankSet
from rendezvous.core.sessions import OK, Holdup, Request, Wait
from rendezvous.core.wording import DETAILED_MEMBERS, listing, who

if TYPE_CHECKING:
    from rendezvous.core.generation import Generation, Member

_ITEM_BYTES = 64  # a part of a collective, or a bound of a barrier's ranks
_ROUND_BYTES = 8 * ENTRY_BYTES
_RESERVE_BYTES_A_MEMBER = 4 * _ROUND_BYTES  # so that a job can pass its barriers however full it or the server is
_ROUNDS_AHEAD_MAX = 1024


class RoundKey(NamedTuple):
    kind: str  # "barrier", "collective" or "exit"
    name: str = ""
    ranges: tuple[int, ...] = ()  # empty for all ranks


COLLECTIVE, EXIT = RoundKey("collective"), RoundKey("exit")


class Round(Wait):
    stands = True

    def __init__(self, generation: Generation, key: RoundKey, collective: Collective | None, serial: int) -> None:
        self.generation = generation
        self.key = key
        self.collective = collective
        self.path = (*generation.path, "round", serial)
        self.absent = RankSet(key.ranges or (0, len(generation.members)))
        self.size = self.absent.count
        self.requests: dict[tuple[int, int], Request] = {}  # by rank and lane
        self.parts: dict[int, Sequence[bytes]] = {}
        self.refusal: Reply | None = None  # once set, what everyone gets, including those still to come
        self.weight = 0
        self.opened_at = generation.context.now
        self.half_full_at = math.inf

    def save(self) -> None:
        self.generation.context.save(self.path, (self.key, self.collective, self.refusal and self.refusal.payload))

    def arrive(self, rank: int, request: Request, parts: Sequence[bytes] = ()) -> None:
        self.absent.discard(rank)
        self.requests[rank, request.lane] = request
        if parts:
            self.parts[rank] = parts
        request.wait = self
        if self.generation.context.keeps_rows:
            self.generation.context.save((*self.path, rank), (request.id, request.lane, parts))

    def answer_all(self, reply: Reply) -> None:
        for request in self.requests.values():
            request.commit(reply)
        self.requests.clear()

    def describe(self) -> str:
        if self.collective is not None:
            return f"in {self.collective.describe()}"
        if self.key == EXIT:
            return "in the exit barrier"
        subset = f" of ranks {format_ranges(self.key.ranges)}" if self.key.ranges else ""
        return f"in barrier {self.key.name!r}{subset}"

    def explain(self) -> Holdup:
        if not self.absent:
            return Holdup(f"waiting {self.describe()}: all have arrived, but {self.generation.describe_doubt()}")
        ranges = self.absent.ranges
        absent = [self.generation.members[rank].as_absentee() for rank in islice(self.absent, DETAILED_MEMBERS)]
        return Holdup(
            f"waiting {self.describe()}: {self.size - len(self.absent)} of {self.size} have arrived, "
            f"missing {'rank' if len(absent) == 1 else 'ranks'} {format_ranges(ranges)}:\n  "
            + listing(map(describe_absentee, absent), len(self.absent), separator="\n  "),
            ranges,
            absent,
        )


def describe_absentee(absentee: Absentee) -> str:
    rank, name, host, silent_seconds, activity = absentee
    text = f"rank {rank} ({name!r} on {host}), last heard {silent_seconds:.1f} s ago"
    return f"{text}, {activity}" if activity else text


class Rounds:
    """The open rounds of one generation. A member's arrival goes to the oldest one that still lacks it."""

    def __init__(self, generation: Generation, parent: Account, size: int) -> None:
        self._generation = generation
        self._context = generation.context
        self._account = Account(parent, reserve=_RESERVE_BYTES_A_MEMBER * size)
        self.open: dict[RoundKey, deque[Round]] = {}
        self.exit: Round | None = None

    def barrier(self, request: Request, member: Member, name: str, ranges: list[int]) -> None:
        if not ranges or ranges == [0, len(self._generation.members)]:
            key = make_record(RoundKey, ("barrier", name, ()))
        elif in_ranges(member.rank, ranges):
            key = RoundKey("barrier", name, tuple(ranges))
        else:
            raise InvalidRequest(f"rank {member.rank} is not one of the ranks of barrier {name!r}")
        self._arrive(request, member, self._round_for(member, key, None))

    def collective(
        self, request: Request, member: Member, kind: str, root: int, pickle: bool, parts: list[bytes]
    ) -> None:
        collective = Collective(kind, root, pickle, member.rank)
        collective.check(parts, len(self._generation.members))
        round_ = self._round_for(member, COLLECTIVE, collective)
        try:
            collective.check_sizes(parts, self._context.limits)
            self._account.check_room(parts_weight(parts))
        except LimitError as error:
            self._refuse(round_, collective.stopped_by(error))
        self._arrive_in_collective(request, member, round_, collective, parts)

    def too_large(self, request: Request, member: Member, kind: str, root: int, pickle: bool, size: int) -> None:
        """In place of a collective's request that its client may not send."""
        collective = Collective(kind, root, pickle, member.rank)
        round_ = self._round_for(member, COLLECTIVE, collective)
        error = past_limit(
            "max_frame_bytes", self._context.limits.max_frame_bytes, f"the size of the request is {size}"
        )
        self._refuse(round_, collective.stopped_by(error))
        self._arrive_in_collective(request, member, round_, collective, ())

    def close(self, request: Request, member: Member) -> Round:
        """Arrive in the exit barrier. The generation decides when it opens."""
        exit_round = self.exit or self.start(EXIT, None, self._context.next_serial())
        exit_round.arrive(member.rank, request)
        if self.open:
            for round_ in list(chain.from_iterable(self.open.values())):
                if member.rank in round_.absent:
                    round_.answer_all(Reply.of_error(_waits_for_closing(round_, member)))
                    self._forget(round_)
        return exit_round

    def is_closing(self, member: Member) -> bool:
        return self.exit is not None and member.rank not in self.exit.absent

    def start(self, key: RoundKey, collective: Collective | None, serial: int) -> Round:
        round_ = Round(self._generation, key, collective, serial)
        if key == EXIT:
            self.exit = round_
        else:
            self.open.setdefault(key, deque()).append(round_)
            self.charge(round_, _weight(key))
        round_.save()
        return round_

    def charge(self, round_: Round, size: int) -> None:
        round_.weight += size
        self._account.adjust(size)

    def clear(self) -> None:
        self.open.clear()
        self.exit = None
        self._account.clear()
        self._context.drop((*self._generation.path, "round"))

    def _round_for(self, member: Member, key: RoundKey, collective: Collective | None) -> Round:
        for round_ in self.open.get(key, ()):
            if member.rank in round_.absent:
                return round_
        return self._start_checked(member, key, collective)

    def _refuse(self, round_: Round, error: Error) -> None:
        """Nobody can get a result, so all get the error: those who wait, and those who are still to come."""
        if round_.refusal is None:
            round_.refusal = Reply.of_error(error)
            round_.save()

    def _arrive_in_collective(
        self, request: Request, member: Member, round_: Round, collective: Collective, parts: Sequence[bytes]
    ) -> None:
        if round_.collective and not collective.matches(round_.collective):
            self._refuse(round_, collective.conflict_with(round_.collective))
        parts = () if round_.refusal else parts
        self.charge(round_, parts_weight(parts))
        self._arrive(request, member, round_, parts)

    def _arrive(self, request: Request, member: Member, round_: Round, parts: Sequence[bytes] = ()) -> None:
        round_.arrive(member.rank, request, parts)
        absent = round_.absent.count
        if 2 * absent <= round_.size and abs(self._context.now - round_.half_full_at) > LATE_SECONDS:
            self._note_lateness(round_, member)
        if round_.refusal:
            round_.answer_all(round_.refusal)
        if not absent:
            self._release(round_)

    def _note_lateness(self, round_: Round, member: Member) -> None:
        now = self._context.now
        if now < round_.half_full_at:
            round_.half_full_at = now
        else:
            self._generation.lateness.note(member.profile.name, now - round_.half_full_at)

    def _start_checked(self, member: Member, key: RoundKey, collective: Collective | None) -> Round:
        members, ranges = self._generation.members, key.ranges
        if len(ranges) % 2 or any(low >= high for low, high in pairwise((-1, *ranges, len(members) + 1))):
            raise InvalidRequest(f"ranks must be rising pairs of start and stop, from 0 to {len(members)}")
        if len(self.open.get(key, ())) >= _ROUNDS_AHEAD_MAX:
            raise LimitError(f"a member may be at most {_ROUNDS_AHEAD_MAX} rounds ahead of the others")
        self._account.check_room(_weight(key))
        round_ = self.start(key, collective, self._context.next_serial())
        if (closing := self._first_closing(round_, member)) is not None:
            self._forget(round_)
            raise _waits_for_closing(round_, members[closing])
        return round_

    def _first_closing(self, round_: Round, other_than: Member) -> int | None:
        if self.exit is None:
            return None
        bounds = iter(round_.absent.ranges)
        for start, stop in zip(bounds, bounds, strict=True):
            rank = self.exit.absent.first_not_in(start)
            if rank == other_than.rank:
                rank = self.exit.absent.first_not_in(rank + 1)
            if rank < stop:
                return rank
        return None

    def _release(self, round_: Round) -> None:
        self._forget(round_)
        if round_.refusal:
            return
        if round_.collective is None:
            round_.answer_all(OK)
            return
        try:
            reply_for = round_.collective.replies(round_.parts, self._context)
        except LimitError as error:
            round_.answer_all(Reply.of_error(error))
            return
        for (rank, _), request in round_.requests.items():
            request.commit(reply_for(rank))

    def _forget(self, round_: Round) -> None:
        rounds = self.open[round_.key]
        rounds.remove(round_)
        if not rounds:
            del self.open[round_.key]
        self._account.adjust(-round_.weight)
        self._context.drop(round_.path)


def _weight(key: RoundKey) -> int:
    """Arrivals are not charged here: each has a lane of its session."""
    return _ROUND_BYTES + _ITEM_BYTES * len(key.ranges)


def parts_weight(parts: Sequence[bytes]) -> int:
    return sum(map(len, parts)) + _ITEM_BYTES * len(parts)


def _waits_for_closing(round_: Round, member: Member) -> Conflict:
    return Conflict(
        f"cannot wait {round_.describe()} for rank {member.rank} ({who(member.profile)}): it is already in close()"
    )
