"""What an agent's session does about a server that has lost its state, so that its generation can go on."""

from __future__ import annotations

import math
from collections.abc import Iterable

from rdzv.protocol.errors import Error, GroupFailed, StateLost
from rdzv.protocol.messages import REASON_LENGTH_MAX, JobSpec, MemberSpec, RankAssignment
from rdzv.session.calls import Call
from rdzv.session.operation import Operation, nothing

# These rest on nothing that the server has lost. A store would give wrong answers, since it is empty now.
_OPERATIONS_THAT_GO_ON = frozenset({"abort", "close", "members", "pmi"})
_SPARE_DELAY_SECONDS = 3.0
_SPEC_LENGTH = len(JobSpec._fields) + len(MemberSpec._fields)


class Reclaim:
    def __init__(self) -> None:
        self.seat: RankAssignment | None = None  # the latest
        self.is_spare = False
        self.claim: Call | None = None  # until it is answered, no other call is sent
        self.loss = StateLost("")
        self.retry_at = -math.inf
        self._specs: tuple[object, ...] = ()
        self._lost_generation = 0

    def seated(self, join: Call) -> None:
        self.seat, self._specs, self.is_spare = join.result(), tuple(join.operation.arguments[:_SPEC_LENGTH]), False

    def state_lost(self, loss: StateLost, now: float) -> None:
        """Spares hold back, or they might form a generation of their own before the members have returned."""
        self.loss, self.retry_at = loss, now + _SPARE_DELAY_SECONDS * self.is_spare

    def new_claim(self, seat: RankAssignment, ending: Error | None, waiting: Iterable[Call], now: float) -> Call:
        """`ending` is how the seat's generation ended, if that is known."""
        failure: tuple[object, ...] = None, None, ""
        if isinstance(ending, GroupFailed) and ending.rank >= 0:
            failure = ending.kind, ending.rank, ending.reason[:REASON_LENGTH_MAX]
        elif any(call.operation.name == "abort" for call in waiting):
            failure = "raised", None, ""
        arguments = (*self._specs, seat.generation, seat.rank, seat.size, seat.restarts, *failure)
        self._lost_generation = seat.generation
        self.claim = Call(Operation("reclaim", arguments, nothing), math.inf, now, lambda: None)
        return self.claim

    def needs_lost_state(self, call: Call) -> bool:
        operation = call.operation
        return 0 < operation.generation == self._lost_generation and operation.name not in _OPERATIONS_THAT_GO_ON
