"""From a group to XGBoost's communicator, and from a member's partitions to its `DataIter`."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import cache, partial, wraps
from typing import Any

import rdzv
from rdzv.handoff.checks import check_group, check_rank, needs
from rdzv.handoff.lifetime import on_group_failed, time_limit, whole_seconds
from rdzv.handoff.peer_sockets import PeerSockets
from rdzv.session.arguments import Duration, function
from rdzv.session.causes import CAUSE_SECONDS, describe_exception, format_traceback
from rdzv.threads import run_in_thread

with needs("XGBoost", "xgboost"):
    import numpy as np
    from xgboost import Booster, DataIter, collective
    from xgboost.core import XGBoostError
    from xgboost.tracker import RabitTracker

__all__ = ["Batches", "communicator"]

Batch = dict[str, Any]

_FINALIZE_SECONDS = 1
_FREE_SECONDS = 3
_LEFT_EARLY = "it left XGBoost's communicator while others were in a collective"
_FIELDS_BY_ROW = {"data", "label", "weight", "base_margin", "qid", "label_lower_bound", "label_upper_bound"}

_open_blocks: list[rdzv.Group] = []


@contextmanager
def communicator(group: rdzv.Group, *, timeout: Duration | None = None) -> Iterator[None]:
    """Inside, XGBoost trains across `group` on this thread. Every member must enter; an exception fails the group.

    `timeout` bounds the start, each of XGBoost's collectives and the end. The default is the group's.
    """
    check_group(group)
    limit = time_limit(group, timeout)
    seconds = whole_seconds(limit)
    if collective.is_distributed():
        raise RuntimeError("this thread already has an XGBoost communicator: leave that one first")

    with ExitStack() as teardown:
        try:
            tracker = teardown.enter_context(closing(_Tracker(group, seconds))) if group.rank == 0 else None
            address = group.broadcast(tracker.address if tracker else None, timeout=limit)
            context = collective.CommunicatorContext(
                **address,
                dmlc_task_id=str(group.rank).zfill(len(str(group.size))),  # the tracker sorts them as text
                dmlc_timeout=seconds,
                dmlc_retry=1,  # the tracker is listening already, or is gone for good
            )
            sockets = PeerSockets(group, (address["dmlc_tracker_uri"], address["dmlc_tracker_port"]))
            teardown.callback(sockets.close)
            collective.init(**context.args)
            teardown.callback(_finalize)
            if tracker:
                tracker.all_connected = True
            sockets.find(limit)  # else a frozen peer would hold all others until XGBoost's timeout
            check_rank("XGBoost", collective.get_rank(), collective.get_world_size(), group)
            if group.size > 1:
                _guard_training()
                _open_blocks.append(group)
                teardown.callback(_open_blocks.remove, group)
            yield
        except Exception as error:
            # Report before the connections close, or a peer's resulting error could become the first cause.
            _abort(group, describe_exception(error), kind="raised", detail=format_traceback(error))
            raise
        # Finalizing resets the connections, which would lose what a slower member has still to read.
        with sockets.on_unread_data(partial(_abort, group, _LEFT_EARLY)):
            group.barrier("rdzv.handoff.xgboost.leave", timeout=limit)
        _finalize()
        group.barrier("rdzv.handoff.xgboost", timeout=limit)  # each member needs the tracker to finalize


def _check_thread() -> None:
    """XGBoost's communicator belongs to a thread. A Dask worker's other tasks have nothing to do with its gang."""
    if _open_blocks and not collective.is_distributed() and not threading.current_thread().name.startswith("Dask-"):
        raise RuntimeError(
            "XGBoost would train alone on this thread: use the one that entered `communicator`, "
            "or train a local model outside that block"
        )


@cache
def _guard_training() -> None:
    def guarded(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            _check_thread()
            return method(*arguments, **keywords)

        return call

    for name in ("update", "boost"):
        setattr(Booster, name, guarded(getattr(Booster, name)))


def _finalize() -> None:
    if collective.is_distributed():
        with suppress(XGBoostError):  # the tracker has died, which the group reports
            collective.finalize()


def _abort(group: rdzv.Group, reason: str, **details: Any) -> None:
    with suppress(rdzv.Error):
        group.abort(reason, **details, timeout=CAUSE_SECONDS)


class _Tracker:
    """XGBoost's own rendezvous server, which runs in rank 0."""

    def __init__(self, group: rdzv.Group, timeout: int) -> None:
        host = socket.getaddrinfo(group.master_addr, None, type=socket.SOCK_STREAM)[0][4][0]
        self._rabit = RabitTracker(group.size, host, sortby="task", timeout=timeout)
        self._rabit.start()
        self._freeing = threading.Lock()
        self.address = self._rabit.worker_args()
        self.all_connected = False
        on_group_failed(group, self._release_waiters)

    def _release_waiters(self, error: rdzv.GroupFailed) -> None:
        """Members that wait in the tracker for a lost peer return only when it closes."""
        if not self.all_connected:
            self.close()

    def close(self) -> None:
        with self._freeing:  # held throughout, so that a second caller also returns to a closed port
            rabit, self._rabit = self._rabit, None
            if rabit is None:
                return
            if self.all_connected:
                with suppress(XGBoostError):  # both calls raise unless every member has finalized
                    rabit.wait_for(_FINALIZE_SECONDS)
            # This closes the port at once. It then waits for the tracker's thread, which may have missed that, or may
            # be held by a frozen member.
            freed = threading.Event()
            run_in_thread("rdzv-tracker", lambda: _free_tracker(rabit, freed))
            freed.wait(_FREE_SECONDS)


def _free_tracker(rabit: RabitTracker, freed: threading.Event) -> None:
    with suppress(XGBoostError):
        rabit.free()
    freed.set()


class Batches(DataIter):  # type: ignore[misc]
    """A member's partitions as a `DataIter`. Every member must make one, even if it has no partition.

    A partition is `(data, label)`, or a dict of `DMatrix`'s keywords, or whatever `to_batch` turns into one of those.
    `options` go to `DataIter`.
    """

    def __init__(
        self,
        group: rdzv.Group,
        partitions: Iterable[Any],
        to_batch: Callable[[Any], object] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        check_group(group)
        if isinstance(partitions, Iterator) or not isinstance(partitions, Iterable):
            raise TypeError(
                "XGBoost reads the partitions several times, so they must be a list or another replayable iterable, "
                f"not a {type(partitions).__name__}"
            )
        self._partitions = partitions
        self._to_batch = None if to_batch is None else function("to_batch", to_batch)
        self._pass: Iterator[Batch] | None = None
        self._placeholder: Batch | None = None
        self._weigh_rows = False
        self._share_placeholder(group)

    def reset(self) -> None:
        self._pass = None

    def next(self, input_data: Callable[..., None]) -> bool:
        if self._pass is None:
            _check_thread()
            self._pass = self._own_batches() if self._placeholder is None else iter([self._placeholder])
        batch = next(self._pass, None)
        if batch is None:
            return False
        if self._weigh_rows and "weight" not in batch:
            batch["weight"] = np.ones(_row_count(batch))
        input_data(**batch)
        return True

    def _own_batches(self) -> Iterator[Batch]:
        # Unlike a generator, these keep no hold on one partition while the next is loaded.
        parts = iter(self._partitions) if self._to_batch is None else map(self._to_batch, self._partitions)
        return filter(_row_count, map(_as_batch, parts))

    def _share_placeholder(self, group: rdzv.Group) -> None:
        """XGBoost fails if a member has no batch, so such a member gets a placeholder shaped like a peer's batch."""
        first = next(self._own_batches(), None)
        has_rows = group.all_gather(first is not None)
        if all(has_rows):
            return
        if not any(has_rows):
            raise ValueError(f"none of the {group.size} members has a partition with a row in it")
        source = has_rows.index(True)
        offered = _placeholder_for(first) if first is not None and group.rank == source else None
        placeholder = group.broadcast(offered, source, pickle=True)
        self._weigh_rows = _row_count(placeholder) > 0  # members with and without weights call different collectives
        if first is None:
            self._placeholder = placeholder


def _as_batch(partition: object) -> Batch:
    if isinstance(partition, tuple) and len(partition) == 2:
        partition = {"data": partition[0], "label": partition[1]}
    if not isinstance(partition, Mapping) or not hasattr(partition.get("data"), "shape"):
        raise TypeError(
            "a batch must be (data, label) or a dict of DMatrix's keywords, with an array or a dataframe as data, "
            f"and this {type(partition).__name__} is neither: pass to_batch to convert it"
        )
    return {field: value for field, value in partition.items() if value is not None}


def _row_count(batch: Batch) -> int:
    return int(batch["data"].shape[0])


def _placeholder_for(batch: Batch) -> Batch:
    """A batch with the same fields and columns that has no effect on the model."""
    # XGBoost takes names, types and categories only from a batch with rows. In ranking, a row has no weight to zero.
    describes_columns = hasattr(batch["data"], "columns") or "feature_names" in batch or "feature_types" in batch
    rows = 1 if describes_columns and "qid" not in batch else 0
    placeholder = {field: value[:rows] if field in _FIELDS_BY_ROW else value for field, value in batch.items()}
    return placeholder | {"weight": np.zeros(rows)} if rows else placeholder
