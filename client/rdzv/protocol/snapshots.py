"""What workers, agents and the server say about snapshots. No tensor is in it: the server only chooses the step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

HELD_MAX, DIGEST_BYTES_MAX, CALLS_MAX = 8192, 32, 2**62
MESSAGE_BYTES_MAX = 2**16  # between a worker and its agent


class Mark(NamedTuple):
    """When a snapshot was taken. Steps do not order snapshots, since a program's steps may go backwards."""

    generation: int = 0
    call: int = 0  # of `save`, counted from 1 in each generation


class Saved(NamedTuple):
    """A worker's word that it has filled a slot."""

    call: int
    step: int
    layout: bytes
    shared_bytes: int
    is_for_stop: bool
    pace: float  # the seconds from one call to the next
    seconds: float = 0.0  # for which it has held up the training
    is_whole: bool = True  # False if the state has changed during the copy


class Held(NamedTuple):
    """One rank's snapshot, whole, in an agent's memory."""

    rank: int
    mark: Mark
    step: int
    world_size: int
    layout: bytes  # a hash of the names, shapes and meshes
    digest: bytes = b""  # a hash of the state that may be replicated, once the size has changed

    @classmethod
    def of(cls, fields: Sequence[Any]) -> Held:
        held = cls(*fields)
        return held._replace(mark=Mark(*held.mark))


class Offer(NamedTuple):
    """What an agent holds when a generation begins, and what its workers ask for."""

    run: float  # when the launch that made them began
    floor: Mark  # Older snapshots are out of date.
    held: Sequence[Held]
    reached: Sequence[tuple[int, int]]  # its latest generations, each with the last step of its workers
    layouts: Sequence[bytes] = ()  # of its workers
    checkpoint_step: int | None = None


class Holder(NamedTuple):
    """An agent that has a snapshot, or is to get a copy."""

    name: str
    host: str
    address: str
    port: int


class Choice(NamedTuple):
    """The answer to a member's offer."""

    run: float
    refusal: str  # why the workers get no snapshot, if they get none
    mark: Mark = Mark()
    world_size: int = 1  # that of the snapshot. Each rank gets that of its own number, modulo this.
    holders: Sequence[Sequence[Holder]] = ()  # for each of its workers
    partner: Holder | None = None


class Verdict(NamedTuple):
    """The end of a round, in which each rank takes one snapshot."""

    round: int = 0
    safe: Mark | None = None  # of that round, if all have taken it at the same call
    due: int = 1  # the call for the next one
    interval: int = 1  # for a rank that hears of this too late: the calls until the next chance
    trouble: str = ""  # why snapshots are off from now on


class Report(NamedTuple):
    """An agent's part in a round."""

    previous: Verdict  # for a server that has restarted before all had heard it
    first_call: int = 0  # at which its workers have taken theirs
    last_call: int = 0
    step: int = 0
    interval: int = 1  # the calls that it needs between two snapshots
    partner: str = ""  # the name of the one that it was told of
    is_copied: bool = False
    is_for_stop: bool = False
    trouble: str = ""
