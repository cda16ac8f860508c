"""What an agent says of its workers when the server asks. It is one value, as a request may nest no deeper."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from operator import index
from typing import Literal, NamedTuple, cast, get_args

import msgpack

from rdzv.protocol.errors import InvalidRequest

NOTE_LENGTH_MAX = 500
STACK_LENGTH_MAX = 16_000
ON_GPU = "/gpu"
UNKNOWN_SHARE = 255  # in place of a worker's percentage of waiting

# Why agents are asked. For a "hang", one whose workers have moved need not look. For a "failure", it tells of the
# wait that came before.
Purpose = Literal["hang", "stacks", "failure"]
WorkerState = Literal[
    "running",  # its probe has answered; it may be waiting
    "in_loop",  # the same, and its main thread is in an event loop, whose tasks may be waiting for others
    "may_wait",  # it stands in native code, where it may be waiting for its GPU
    "held",  # it cannot run Python: it is stopped, it holds the GIL, or its host is silent
    "left",  # it has exited with 0, or has destroyed its process groups
    "failed",
    "unknown",  # it has no probe
]
WaitKind = Literal[
    "collective",
    "peer",  # a send or a recv whose other end is known
    "gpu",  # for its GPU, with no unfinished operation on record
    "init",  # init_process_group
    "rdzv",
    "other",  # a call of PyTorch's that does not show whom it waits for
]


class Inspect(NamedTuple):
    """The server's question to an agent: where are your workers now?"""

    serial: int
    purpose: Purpose
    still_seconds: float


class WorkerWait(NamedTuple):
    kind: WaitKind
    operation: str
    group: str  # PyTorch's name for the process group, which is the same on all its ranks, and `ON_GPU` for NCCL
    number: int  # of the collective in that group
    runs: Sequence[int]  # the group's ranks, or the peer: start, stop and step in turn. Empty if they are not known.


class WorkerReport(NamedTuple):
    rank: int
    state: WorkerState
    where: str = ""  # the innermost frame of the user's own code
    note: str = ""  # completes "rank 3 ...", as in "holds the GIL"
    wait: WorkerWait | None = None
    counts: Mapping[str, int] | None = None  # the number of its last collective in each group; None with no groups
    is_culprit: bool = False  # whatever it waits for: it has raised, or one of its own processes holds up the others


class Stack(NamedTuple):
    title: str  # empty for the main thread of a worker that runs
    frames: str  # a line for each, the innermost last
    ranks: Sequence[int]


class HostReport(NamedTuple):
    workers: Sequence[WorkerReport] = ()
    stacks: Sequence[Stack] = ()
    has_timed_out: bool = False  # whether a worker here has failed because it gave up waiting for others
    may_miss_moves: bool = False  # whether a worker here has a backend that the probe cannot read
    stacks_left_out: int = 0

    def encode(self) -> bytes:
        packed: bytes = msgpack.packb(self, unicode_errors="backslashreplace")
        return packed


def decode_report(data: bytes) -> HostReport:
    try:
        workers, stacks, has_timed_out, may_miss_moves, left_out = msgpack.unpackb(data, use_list=False)
        facts = has_timed_out is True, may_miss_moves is True, min(max(index(left_out), 0), _RANK_MAX)
        return HostReport(list(map(_worker, workers)), list(map(_stack, stacks)), *facts)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise InvalidRequest("report must be an agent's report of its workers, in msgpack") from None


_STATES, _WAIT_KINDS = get_args(WorkerState), get_args(WaitKind)
_RANK_MAX = 2**31


def _worker(fields: object) -> WorkerReport:
    match fields:
        case (int(rank), str(state), str(where), str(note), wait, dict() | None as counts, bool(is_culprit)) if (
            0 <= rank < _RANK_MAX and state in _STATES and _are_numbers((counts or {}).values())
        ):
            where, note, waiting = (
                where[:NOTE_LENGTH_MAX],
                note[:NOTE_LENGTH_MAX],
                None if wait is None else _wait(wait),
            )
            return WorkerReport(rank, cast(WorkerState, state), where, note, waiting, counts, is_culprit)
    raise ValueError


def _wait(fields: object) -> WorkerWait:
    match fields:
        case (str(kind), str(operation), str(group), int(number), tuple(runs)) if (
            kind in _WAIT_KINDS and _are_numbers(runs) and not len(runs) % 3 and all(runs[2::3])
        ):
            return WorkerWait(cast(WaitKind, kind), operation[:NOTE_LENGTH_MAX], group[:NOTE_LENGTH_MAX], number, runs)
    raise ValueError


def _stack(fields: object) -> Stack:
    match fields:
        case (str(title), str(frames), tuple(ranks)) if ranks and _are_numbers(ranks):
            return Stack(title[:NOTE_LENGTH_MAX], frames[-STACK_LENGTH_MAX:], ranks)
    raise ValueError


def _are_numbers(values: Iterable[object]) -> bool:
    return all(type(value) is int and 0 <= value < 2**62 for value in values)
