"""What an agent's session does about a server that has lost its state, so that its generation can go on."""

from __future__ import annotations

import math
from collections.abc import Iterable

from rdzv.protocol.errors import GroupFailed, StateLost
from rdzv.protocol.framing import encode_request
from rdzv.protocol.messages import Fault, JobSpec, MemberSpec, RankAssignment
from rdzv.session.briefing import Briefing
from rdzv.session.calls import Call, Operation, nothing
from rdzv.session.causes import to_wire
from rdzv.session.generation_state import GenerationState

# These rest on nothing that the server has lost. A store would give wrong answers, since it is empty now.
_OPERATIONS_THAT_GO_ON = frozenset(
    {"abort", "close", "give_up", "members", "offer", "outdate", "plan_stop", "pmi", "quit", "report", "snapshot"}
)
_SPEC_LENGTH = len(JobSpec._fields) + len(MemberSpec._fields)


class Reclaim:
    def __init__(self) -> None:
        self.seat: RankAssignment | None = None  # the latest
        self.is_spare = False
        self.claim: Call | None = None  # until it is answered, no other call is sent
        self.loss = StateLost("")
        self._policy: object = None
        self._launch: object = None  # of the first join
        self._specs: tuple[object, ...] = ()
        self._lost_generation = 0

    def join_sent(self, join: Operation[object]) -> None:
        self._specs, (_, self._policy, launch) = tuple(join.arguments[:_SPEC_LENGTH]), join.arguments[_SPEC_LENGTH:]
        self._launch = launch or self._launch

    def seated(self, join: Call) -> None:
        self.seat, self.is_spare = join.result(), False

    def new_claim(
        self, state: GenerationState | None, waiting: Iterable[Call], briefing: Briefing, heard_at: float, now: float
    ) -> Call:
        """`state` is that of the seat's generation, and `heard_at` the lost server's last confirmation."""
        seat, peers = self.seat, briefing.peers
        if seat is not None and peers is not None and peers.generation == seat.generation:
            self.is_spare = False  # It only waits out a backoff or a cordon.
        name = "remind"
        before: tuple[object, ...] = (self.is_spare,)
        after: tuple[object, ...] = ()
        if seat is not None and state is not None and not self.is_spare:
            name, self._lost_generation = "reclaim", seat.generation
            before = (*self._specs, *_claim_of(seat, state, waiting, briefing, heard_at))
            after = self._policy, self._launch
        operation = Operation(name, (*before, briefing.memory, *after), nothing)
        operation.if_too_large = lambda _: encode_request(name, (*before, None, *after))
        self.claim = Call(operation, math.inf, now, lambda: None)
        return self.claim

    def needs_lost_state(self, call: Call) -> bool:
        operation = call.operation
        return 0 < operation.generation == self._lost_generation and operation.name not in _OPERATIONS_THAT_GO_ON


def _claim_of(
    seat: RankAssignment, state: GenerationState, waiting: Iterable[Call], briefing: Briefing, heard_at: float
) -> tuple[object, ...]:
    """The fields of a `Claim`."""
    rank, fault, peers = -1, None, briefing.peers
    if isinstance(ending := state.ended, GroupFailed):
        rank, fault = ending.rank, to_wire(Fault(ending.kind, ending.reason, "", ending.symptom))
    server_seat = peers.server_seat if peers is not None and peers.generation == seat.generation else None
    is_stopping = state.stop.announcement is not None  # Workers that exit with 0 at the agreed step have not finished.
    has_finished = not is_stopping and any(call.operation.name == "close" for call in waiting)
    was_cut_off = peers is not None and briefing.server_host is None and briefing.outage_since != heard_at
    place = seat.generation, seat.rank, seat.size, seat.restarts
    return *place, rank, fault, server_seat, is_stopping, has_finished, was_cut_off
