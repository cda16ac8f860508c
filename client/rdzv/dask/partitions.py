"""From Dask's collections to partitions that can be computed one at a time, and which member reads which."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from dask._task_spec import Alias, convert_legacy_graph, cull
from dask.delayed import Delayed
from distributed import Future

Key = Hashable
Graph = dict[Key, Any]
CHECK_SECONDS = 0.1  # how often a wait on Dask checks whether it should stop


@dataclass(frozen=True)
class Partition:
    """The same rows of each collection, as one key each. A key that `graph` lacks is held by the cluster."""

    keys: list[Key]
    graph: Graph


def partitions_of(collections: Sequence[Any]) -> list[Partition]:
    if not collections:
        raise TypeError("there is no data: pass a Dask array, a dataframe or a list of futures")
    columns = [_pieces_of(collection, alone=len(collections) == 1) for collection in collections]
    _check_aligned(collections, columns)
    graph = _graph_of(piece for column in columns for piece in column)
    rows = ([_held_under(piece.key, graph) for piece in row] for row in zip(*columns, strict=True))
    return [Partition(keys, cull(graph, keys)) for keys in rows]


def as_item(values: list[Any]) -> Any:
    """What a consumer gets: the partition of one collection, or a tuple for several."""
    return values[0] if len(values) == 1 else tuple(values)


def _pieces_of(collection: Any, alone: bool) -> list[Any]:
    if isinstance(collection, (list, tuple)):
        for piece in collection:
            if not isinstance(piece, (Future, Delayed)):
                raise TypeError(f"a list of partitions holds futures or delayed values, not {type(piece).__name__}")
        return list(collection)
    if isinstance(collection, (Future, Delayed)) or not hasattr(type(collection), "to_delayed"):
        raise TypeError(
            "data must be a Dask array or dataframe, or a list of futures or delayed values, "
            f"not {type(collection).__name__}"
        )
    if _is_array(collection):
        if collection.ndim == 0:
            raise ValueError("an array with no dimension has no rows to divide")
        whole_rows = collection.rechunk(dict.fromkeys(range(1, collection.ndim), -1))
        return list(whole_rows.to_delayed().ravel())
    # The optimizer merges small reads, and would merge those of features and of labels differently.
    return list(collection.to_delayed(optimize_graph=alone))


def _is_array(collection: Any) -> bool:
    return hasattr(type(collection), "rechunk")


def _check_aligned(collections: Sequence[Any], columns: list[list[Any]]) -> None:
    counts = [len(column) for column in columns]
    if len(set(counts)) > 1:
        raise ValueError(f"collections that are read together need equally many partitions, and these have {counts}")
    for lengths in zip(*(array.chunks[0] for array in collections if _is_array(array)), strict=True):
        if len({length for length in lengths if isinstance(length, int)}) > 1:  # an unknown length is NaN
            raise ValueError(f"arrays that are read together need the same chunks of rows, not {lengths}: rechunk them")


def _graph_of(pieces: Iterable[Any]) -> Graph:
    graph: Graph = {}
    for shared in {id(piece.dask): piece.dask for piece in pieces if isinstance(piece, Delayed)}.values():
        graph.update(shared)
    return dict(convert_legacy_graph(graph))


def _held_under(key: Key, graph: Graph) -> Key:
    """A persisted dataframe renames its partitions. Under a second name, each would be counted and spilled twice."""
    node = graph.get(key)
    return node.target if isinstance(node, Alias) and node.target not in graph else key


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
