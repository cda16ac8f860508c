"""Chooses the snapshot that all ranks of a new generation restore, or says why there is none."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from rdzv.protocol.ranges import format_ranges, to_ranges
from rdzv.protocol.snapshots import Held, Holder, Mark, Offer
from rendezvous.core.membership.generation import Ending, is_failure

Copies = dict[int, list[tuple[Held, Holder]]]  # of one snapshot, by rank
_RANKS_SHOWN = 64


class Chosen(NamedTuple):
    held: Held  # of one rank
    copies: Copies


class Refusal(NamedTuple):
    reason: str
    is_for_lack: bool = False  # whether another agent's offer could change it


def choose(
    offers: Sequence[tuple[Holder, Offer]], run: float, floor: Mark, endings: Mapping[int, Ending]
) -> Chosen | Refusal:
    """The members' offers come first, in the order of their ranks."""
    layouts = [layout for _, offer in offers for layout in offer.layouts]
    checkpoints = [offer.checkpoint_step for _, offer in offers if offer.checkpoint_step is not None]
    offers = [(holder, offer) for holder, offer in offers if offer.run == run]
    by_mark: dict[tuple[Mark, int, int], Copies] = defaultdict(lambda: defaultdict(list))
    for holder, offer in offers:
        for held in offer.held:
            by_mark[held.mark, held.step, held.world_size][held.rank].append((held, holder))
    if not by_mark:
        return Refusal("no agent has one from this launch", is_for_lack=True)
    whole = [mark for mark, copies in by_mark.items() if len(copies) == _any(copies).world_size > max(copies)]
    if not whole:
        copies = max(by_mark.values(), key=len)
        missing = list(
            islice((rank for rank in range(_any(copies).world_size) if rank not in copies), _RANKS_SHOWN + 1)
        )
        return Refusal(f"no agent has that of step {_any(copies).step} for {_ranks(missing)}", is_for_lack=True)
    copies = by_mark[max(whole)]
    held = _any(copies)
    if held.mark < max([floor, *(offer.floor for _, offer in offers)]):
        since = "the job has since written a checkpoint, or gone on without it"
        return Refusal(f"that of step {held.step} is out of date: {since}", is_for_lack=True)
    if held.step < max(checkpoints, default=held.step):
        return Refusal(f"that of step {held.step} is older than the checkpoint, of step {max(checkpoints)}")
    if (step := _step_of_two_failures([offer for _, offer in offers], endings)) is not None:
        return Refusal(f"the job has failed twice after step {step}, so the state may be the cause")
    return _misfit(copies, layouts) or Chosen(held, copies)


def _any(copies: Copies) -> Held:
    return next(iter(copies.values()))[0][0]


def _step_of_two_failures(offers: Sequence[Offer], endings: Mapping[int, Ending]) -> int | None:
    reached: dict[int, int] = {}
    for generation, step in (each for offer in offers for each in offer.reached):
        reached[generation] = max(step, reached.get(generation, step))
    failed = [number for number in sorted(reached) if is_failure(endings.get(number))][-2:]
    is_twice = len(failed) == 2 and failed[1] == max(reached) and reached[failed[0]] == reached[failed[1]]
    return reached[failed[1]] if is_twice else None


def _misfit(copies: Copies, layouts: Sequence[bytes]) -> Refusal | None:
    held = _any(copies)
    if len(layouts) != held.world_size:
        digests = {max(each.digest for each, _ in its) for its in copies.values()}
        if len(digests) > 1 or not digests.pop():
            change = f"from {held.world_size} to {len(layouts)}"
            return Refusal(f"the ranks have gone {change}, and their state is sharded or differs between them")
    if changed := [rank for rank, each in enumerate(layouts) if each != copies[rank % held.world_size][0][0].layout]:
        return Refusal(f"that of step {held.step} does not fit the model, optimizer or mesh of {_ranks(changed)}")
    return None


def _ranks(ranks: Sequence[int]) -> str:
    more = " and more" * (len(ranks) > _RANKS_SHOWN)
    return f"rank{'s' * (len(ranks) > 1)} {format_ranges(to_ranges(ranks[:_RANKS_SHOWN]))}{more}"
