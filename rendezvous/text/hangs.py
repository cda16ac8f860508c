"""A hang, stragglers and merged stacks, for a terminal."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby

from rendezvous.core.views.shapes import HangView, SlowView, StacksView, SuspectView
from rendezvous.frames import innermost_own, is_users
from rendezvous.text.terminal import duration, named_ranks, one_line, table, time_of_day

_STACKS_SHOWN, _OWN_FRAMES_SHOWN, _SUSPECTS_SHOWN = 6, 5, 8
_VERDICTS = {
    "deadlock": "The ranks wait for each other.",
    "unclear": "There is too little evidence to blame a rank.",
    "stalled": "No rank waits for another, and none is working.",
}


def hang_lines(hang: HangView, whole: bool) -> Iterator[str]:
    yield f"hung since {time_of_day(hang['since'])}: nothing has moved for {duration(hang['seconds'])}"
    suspects = hang["suspects"] if whole else hang["suspects"][:_SUSPECTS_SHOWN]
    for suspect in suspects:
        yield from _rank_lines("suspect", suspect)
    if (more := hang["suspect_count"] - len(suspects)) > 0:
        yield f"  and {more} more suspects"
    if hang["verdict"] in _VERDICTS:
        yield "  " + _VERDICTS[hang["verdict"]]
    for unseen in hang["unseen"][:_SUSPECTS_SHOWN]:
        yield from _rank_lines("awaited", unseen)
    for each in hang["waiting"]:
        word = "stalled" if hang["verdict"] == "stalled" else "waiting"
        yield one_line(f"  {word}: {named_ranks(each)}, {each['title']}".removesuffix(", "))
        if each["where"]:
            yield one_line(f"           at {each['where']}")


def slow_lines(slow: Sequence[SlowView]) -> Iterator[str]:
    rows = [
        (
            each["rank"],
            each["host"],
            f"{each['share']:.0%} of the time",
            f"{each['seconds']:.0f} s of {each['of_seconds']:.0f} s",
        )
        for each in slow
    ]
    yield "slow:"
    yield from table(("RANK", "HOST", "OTHERS WAIT FOR IT", "LATELY"), rows, "  ")


def stack_lines(view: StacksView, whole: bool) -> Iterator[str]:
    """Unless `whole`, it keeps to about a screen: the smallest sets and the largest, without most libraries' frames."""
    stacks = shown = view["stacks"]
    if not whole and len(stacks) > _STACKS_SHOWN:
        main_threads = [each for each in stacks[_STACKS_SHOWN - 1 :] if not each["title"]]
        shown = [*stacks[: _STACKS_SHOWN - 1], (main_threads or stacks)[-1]]
    for stack in shown:
        place = f" on {stack['host']}" if stack["count"] == 1 else f", the first on {stack['host']}"
        yield one_line(f"{named_ranks(stack, 32 if whole else 8)}{place}: {stack['title']}".removesuffix(": "))
        yield from (one_line(f"  {line}") for line in (stack["frames"] if whole else _shortened(stack["frames"])))
    if len(shown) < len(stacks):
        yield f"and {len(stacks) - len(shown)} other stacks, which --all shows"
    if view["stacks_left_out"]:
        yield f"and {view['stacks_left_out']} other stacks, for which there was no room"


def _rank_lines(title: str, each: SuspectView) -> Iterator[str]:
    yield one_line(f"  {title}: rank {each['rank']} on {each['host']}")
    for line in filter(None, [each["where"] and f"at {each['where']}", each["note"]]):
        yield one_line(f"           {line}")


def _shortened(frames: Sequence[str]) -> Iterator[str]:
    own = innermost_own(frames)
    kept = [index for index, frame in enumerate(frames) if frame == own or is_users(frame)][-_OWN_FRAMES_SHOWN:]
    for is_kept, run in groupby(range(len(frames)), lambda index: index in kept or index == len(frames) - 1):
        indexes = list(run)
        yield from map(frames.__getitem__, indexes) if is_kept or len(indexes) == 1 else [f"... {len(indexes)} frames"]
