"""Which member reads which partitions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

CHECK_SECONDS = 0.1  # how often a wait on Dask looks up, to see whether it is still wanted


class Share(ABC):
    """Partitions for one consumer. Each iteration is a new pass over them, in the same order."""

    _worker: Any = None
    _member_check: Callable[[], None] | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    def attach(self, worker: Any, check: Callable[[], None]) -> None:
        """To a gang's member. `check` raises once its attempt has failed."""
        self._worker, self._member_check = worker, check

    def detach(self) -> None:  # noqa: B027
        """Its member has ended. Let go of whatever its unfinished passes hold."""

    def _check(self) -> None:
        if self._member_check is not None:
            self._member_check()


class Divisible(ABC):
    """An argument of a gang, of which each member gets its share."""

    @abstractmethod
    def divide(self, workers: Sequence[str]) -> Sequence[Share]: ...


def deal(holders: Sequence[Collection[str]], workers: Sequence[str]) -> list[list[int]]:
    """For each worker, indices into `holders`: those that it holds, then others. Counts differ by one at most.

    Members move in step, so an even share matters more than a local one.
    """
    hands: dict[str, list[int]] = {worker: [] for worker in workers}
    even, extras = divmod(len(holders), len(workers))

    def give(index: int, candidates: Collection[str]) -> bool:
        nonlocal extras
        hand = min((hands[worker] for worker in candidates if worker in hands), key=len, default=None)
        if hand is None or len(hand) >= even + (extras > 0):
            return False
        extras -= len(hand) == even
        hand.append(index)
        return True

    least_choice_first = sorted(range(len(holders)), key=lambda index: len(holders[index]))
    for index in [index for index in least_choice_first if not give(index, holders[index])]:
        give(index, workers)
    return [sorted(hand, key=lambda index: (worker not in holders[index], index)) for worker, hand in hands.items()]
