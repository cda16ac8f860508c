"""The open barriers and collectives of one generation."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise

from rdzv.protocol.errors import Conflict, Error, InvalidRequest, LimitError
from rdzv.protocol.messages import make_record
from rdzv.protocol.ranges import in_ranges
from rendezvous.core.base.context import JobScope
from rendezvous.core.base.limits import ENTRY_BYTES, Account, past_limit
from rendezvous.core.base.requests import OK, Reply
from rendezvous.core.base.wording import seated
from rendezvous.core.sessions.session import LaneRequest
from rendezvous.core.sync.collectives import Collective
from rendezvous.core.sync.round import COLLECTIVE, EXIT, Roster, Round, RoundKey

_ITEM_BYTES = 64  # a part of a collective, or a bound of a barrier's ranks
_ROUND_BYTES = 8 * ENTRY_BYTES
_RESERVE_BYTES_A_MEMBER = 4 * _ROUND_BYTES  # so that a job can pass its barriers however full it or the server is
_ROUNDS_AHEAD_MAX = 1024
_LATE_SECONDS = 0.25  # after half of a round's members have arrived


class RoundRecorder:
    def round_changed(self, round_: Round) -> None: ...
    def arrived(self, round_: Round, rank: int, request: LaneRequest, parts: Sequence[bytes]) -> None: ...
    def round_ended(self, round_: Round) -> None: ...
    def cleared(self) -> None: ...


class Rounds:
    """A member's arrival goes to the oldest round of that name that still lacks it."""

    def __init__(self, job: JobScope, roster: Roster, recorder: RoundRecorder) -> None:
        self._context = job.context
        self._roster = roster
        self._recorder = recorder
        self._account = Account(job.account, reserve=_RESERVE_BYTES_A_MEMBER * roster.size)
        self.open: dict[RoundKey, deque[Round]] = {}
        self.exit: Round | None = None

    def __iter__(self) -> Iterator[Round]:
        return chain(chain.from_iterable(self.open.values()), filter(None, [self.exit]))

    def barrier(self, request: LaneRequest, rank: int, name: str, ranges: list[int]) -> None:
        if not ranges or ranges == [0, self._roster.size]:
            key = make_record(RoundKey, ("barrier", name, ()))
        elif in_ranges(rank, ranges):
            key = RoundKey("barrier", name, tuple(ranges))
        else:
            raise InvalidRequest(f"rank {rank} is not one of the ranks of barrier {name!r}")
        self._arrive(request, rank, self._round_for(rank, key, None))

    def collective(self, request: LaneRequest, collective: Collective, parts: list[bytes]) -> None:
        collective.check(parts, self._roster.size)
        round_ = self._round_for(collective.caller, COLLECTIVE, collective)
        try:
            collective.check_sizes(parts, self._context.limits)
            self._account.check_room(_parts_weight(parts))
        except LimitError as error:
            self._refuse(round_, collective.stopped_by(error))
        self._arrive_in_collective(request, round_, collective, parts)

    def too_large(self, request: LaneRequest, collective: Collective, size: int) -> None:
        """A client sends this in place of a request that is past the frame limit, so that the others do not wait."""
        round_ = self._round_for(collective.caller, COLLECTIVE, collective)
        limit = self._context.limits.max_frame_bytes
        error = past_limit("max_frame_bytes", limit, f"the size of the request is {size}")
        self._refuse(round_, collective.stopped_by(error))
        self._arrive_in_collective(request, round_, collective, ())

    def close(self, request: LaneRequest, rank: int) -> Round:
        """Arrive in the exit barrier. The generation decides when that is released."""
        exit_round = self.exit or self.start(EXIT, None)
        exit_round.arrive(rank, request)
        self._recorder.arrived(exit_round, rank, request, ())
        if self.open:
            for round_ in list(chain.from_iterable(self.open.values())):
                if rank in round_.absent:
                    round_.commit_all(Reply.of_error(self._waits_for_closing(round_, rank)))
                    self._forget(round_)
        return exit_round

    def is_closing(self, rank: int) -> bool:
        return self.exit is not None and rank not in self.exit.absent

    def start(self, key: RoundKey, collective: Collective | None) -> Round:
        round_ = Round(self._roster, key, collective, self._context.now)
        if key == EXIT:
            self.exit = round_
        else:
            self.open.setdefault(key, deque()).append(round_)
            round_.charged_bytes = _weight(key)
            self._account.adjust(round_.charged_bytes)
        self._recorder.round_changed(round_)
        return round_

    def charge_for(self, round_: Round, parts: Sequence[bytes]) -> None:
        round_.charged_bytes += _parts_weight(parts)
        self._account.adjust(_parts_weight(parts))

    def clear(self, reply: Reply) -> None:
        """Drop every round, and give `reply` to those who wait."""
        for round_ in self:
            for request in round_.requests.values():
                request.answer(reply)
        self.open.clear()
        self.exit = None
        self._account.clear()
        self._recorder.cleared()

    def _round_for(self, rank: int, key: RoundKey, collective: Collective | None) -> Round:
        for round_ in self.open.get(key, ()):
            if rank in round_.absent:
                return round_
        return self._start_checked(rank, key, collective)

    def _refuse(self, round_: Round, error: Error) -> None:
        if round_.refusal is None:
            round_.refusal = error
            self._recorder.round_changed(round_)

    def _arrive_in_collective(
        self, request: LaneRequest, round_: Round, collective: Collective, parts: Sequence[bytes]
    ) -> None:
        if round_.collective and not collective.matches(round_.collective):
            self._refuse(round_, collective.conflict_with(round_.collective))
        parts = () if round_.refusal else parts
        self.charge_for(round_, parts)
        self._arrive(request, collective.caller, round_, parts)

    def _arrive(self, request: LaneRequest, rank: int, round_: Round, parts: Sequence[bytes] = ()) -> None:
        round_.arrive(rank, request, parts)
        self._recorder.arrived(round_, rank, request, parts)
        absent, now = round_.absent.count, self._context.now
        if 2 * absent <= round_.size:
            if now < round_.half_full_at:
                round_.half_full_at = now
            elif now - round_.half_full_at > _LATE_SECONDS:
                self._roster.note_late(rank, now - round_.half_full_at)
        if round_.refusal:
            round_.commit_all(Reply.of_error(round_.refusal))
        if not absent:
            self._release(round_)

    def _start_checked(self, rank: int, key: RoundKey, collective: Collective | None) -> Round:
        size, ranges = self._roster.size, key.ranges
        if len(ranges) % 2 or any(low >= high for low, high in pairwise((-1, *ranges, size + 1))):
            raise InvalidRequest(f"ranks must be rising pairs of start and stop, from 0 to {size}")
        if len(self.open.get(key, ())) >= _ROUNDS_AHEAD_MAX:
            raise LimitError(f"a member may be at most {_ROUNDS_AHEAD_MAX} rounds ahead of the others")
        self._account.check_room(_weight(key))
        round_ = self.start(key, collective)
        if (closing := self._first_closing(round_, other_than=rank)) is not None:
            self._forget(round_)
            raise self._waits_for_closing(round_, closing)
        return round_

    def _first_closing(self, round_: Round, other_than: int) -> int | None:
        """The lowest rank that the round needs and that is already in the exit barrier."""
        if self.exit is None:
            return None
        bounds = iter(round_.absent.ranges)
        for start, stop in zip(bounds, bounds, strict=True):
            rank = self.exit.absent.first_not_in(start)
            if rank == other_than:
                rank = self.exit.absent.first_not_in(rank + 1)
            if rank < stop:
                return rank
        return None

    def _waits_for_closing(self, round_: Round, rank: int) -> Conflict:
        member = seated(rank, self._roster.absentee(rank), self._roster.of_agents)
        return Conflict(f"cannot wait {round_.describe()} for {member}: it is already in close()")

    def _release(self, round_: Round) -> None:
        self._forget(round_)
        if round_.refusal:
            return
        if round_.collective is None:
            round_.commit_all(OK)
            return
        try:
            reply_for = round_.collective.replies(round_.parts, self._context.limits)
        except LimitError as error:
            round_.commit_all(Reply.of_error(error))
            return
        for (rank, _), request in round_.requests.items():
            request.commit(reply_for(rank))

    def _forget(self, round_: Round) -> None:
        rounds = self.open[round_.key]
        rounds.remove(round_)
        if not rounds:
            del self.open[round_.key]
        self._account.adjust(-round_.charged_bytes)
        self._recorder.round_ended(round_)


def _weight(key: RoundKey) -> int:
    """Arrivals are not charged here: each has a lane of its session."""
    return _ROUND_BYTES + _ITEM_BYTES * len(key.ranges)


def _parts_weight(parts: Sequence[bytes]) -> int:
    return sum(map(len, parts)) + _ITEM_BYTES * len(parts)
