"""Which member reads which partitions."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

CHECK_SECONDS = 0.1  # how often a wait on Dask checks whether it should stop


class Share(ABC):
    """Partitions for one consumer. Each iteration is a new pass over them, in the same order."""

    _worker: Any = None
    _member_check: Callable[[], None] | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __iter__(self) -> Iterator[Any]: ...

    def attach(self, worker: Any, check: Callable[[], None]) -> None:
        """Bind the share to a gang's member. `check` raises once its attempt has failed."""
        self._worker, self._member_check = worker, check

    def detach(self) -> None:  # noqa: B027
        """Release what unfinished passes hold, once the member has ended."""

    def _check(self) -> None:
        if self._member_check is not None:
            self._member_check()


class Divisible(ABC):
    """An argument of a gang, of which each member gets its share."""

    @abstractmethod
    def divide(self, workers: Sequence[str]) -> Sequence[Share]: ...


def assign_partitions(holders: Sequence[Collection[str]], workers: Sequence[str]) -> list[list[int]]:
    """For each worker, indices into `holders`: those that it holds, then others. Counts differ by one at most.

    Members move in step, so an even share matters more than a local one.
    """
    shares: dict[str, list[int]] = {worker: [] for worker in workers}
    even, extras = divmod(len(holders), len(workers))

    def give(index: int, candidates: Collection[str]) -> bool:
        nonlocal extras
        share = min((shares[worker] for worker in candidates if worker in shares), key=len, default=None)
        if share is None or len(share) >= even + (extras > 0):
            return False
        extras -= len(share) == even
        share.append(index)
        return True

    least_choice_first = sorted(range(len(holders)), key=lambda index: len(holders[index]))
    for index in [index for index in least_choice_first if not give(index, holders[index])]:
        give(index, workers)
    return [sorted(share, key=lambda index: (worker not in holders[index], index)) for worker, share in shares.items()]
