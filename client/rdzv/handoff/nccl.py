"""NCCL for programs without PyTorch."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import rdzv
from rdzv.handoff.checks import check_group, check_rank, device_index, needs
from rdzv.handoff.helpers import LibraryThread
from rdzv.handoff.lifetime import (
    GPU_FAILURE_GRACE,
    STUCK_POLL_SECONDS,
    Owner,
    StuckThreads,
    end_process,
    module_of,
    on_group_failed,
    raise_in,
    say,
    time_limit,
)
from rdzv.session.arguments import Duration, integer, seconds

with needs("NCCL's Python bindings", "nccl"):
    import nccl.core as nccl
    from cuda.core import Device

__all__ = ["communicator", "unique_ids"]

RANKS_PER_ID = 128  # as in PyTorch
_POLL_SECONDS = 0.001


def unique_ids(group: rdzv.Group, count: int | None = None, *, timeout: Duration | None = None) -> list[bytes]:
    """Fresh ids for one communicator, the same on every member. Every member must call it.

    An id is the address of a listener in the process that made it. By default there is one for each 128 ranks, made by
    the first of those that it will serve.
    """
    check_group(group)
    count = -(-group.size // RANKS_PER_ID) if count is None else integer("count", count)
    if not 1 <= count <= group.size:
        raise ValueError(f"count must be from 1 to the group's size, {group.size}, not {count}")
    share, rest = divmod(group.size, count)
    makers = {index * share + min(index, rest) for index in range(count)}
    own_id = bytes(nccl.get_unique_id()) if group.rank in makers else None
    offers = group.gather((count, own_id), timeout=timeout) or []  # through rank 0, so that traffic stays linear
    summary = sorted({wanted for wanted, _ in offers}), [made for _, made in offers if made]
    counts, ids = group.broadcast(summary, timeout=timeout)
    if len(counts) > 1:
        raise rdzv.Conflict(f"the members ask for different numbers of NCCL ids: {', '.join(map(str, counts))}")
    return list(ids)


@contextmanager
def communicator(
    group: rdzv.Group,
    *,
    device: int | None = None,
    ids: int | None = None,
    config: Any = None,
    timeout: Duration | None = None,
    failure_grace: Duration = GPU_FAILURE_GRACE,
) -> Iterator[Any]:
    """An `nccl.core.Communicator` of the group, on the GPU of this member's local rank. Every member must enter it.

    When the group fails, the communicator is revoked, which ends the collectives that wait for a peer. Their results
    are then undefined, so the block raises `GroupFailed`, wherever it is. A process that is still stuck in NCCL after
    `failure_grace` is ended.
    """
    check_group(group)
    grace, limit = seconds("failure_grace", failure_grace), time_limit(group, timeout)
    gpu = _gpu(group, device)
    gpu.set_current()
    shared = [nccl.UniqueId.from_bytes(each) for each in unique_ids(group, ids, timeout=timeout)]

    def start() -> Any:
        gpu.set_current()
        started = nccl.Communicator.init(group.size, group.rank, shared, config)
        # `config` can make it non-blocking.
        while (state := started.get_async_error().name) == "InProgress" and group._state.ended is None:
            time.sleep(_POLL_SECONDS)
        if state != "Success":
            started.abort()
            raise (group._state.ended or rdzv.Error(f"NCCL's start failed: {state}")).copy()
        return started

    with closing(LibraryThread(group, "NCCL")) as thread:
        started = thread.call("start", start, limit)
        with _Revoker(group, gpu, started, grace):
            check_rank("NCCL", started.rank, started.nranks, group)
            yield started
            gpu.sync()
            group.barrier("nccl-destroy", timeout=timeout)
        thread.call("end", started.destroy, limit)  # it waits for the other ranks of this host


class _Revoker:
    """Revokes the communicator when the group fails, which wakes its owner. The owner aborts it on leaving `with`.

    An abort frees the communicator, so it is safe only when no thread is using it. A revoke is safe from any thread.
    """

    def __init__(self, group: rdzv.Group, gpu: Any, communicator: Any, grace: float) -> None:
        self._group, self._gpu, self._communicator, self._grace = group, gpu, communicator, grace
        self._owner = Owner(group)
        self._threads = {self._owner.thread}
        self._revoking = threading.Lock()
        self._is_armed = True
        self._failure: rdzv.GroupFailed | None = None
        self._exited = threading.Event()

    def __enter__(self) -> _Revoker:
        on_group_failed(self._group, self._revoke)
        on_group_failed(self._group, self._end_process_if_stuck)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            with self._revoking:  # waits for a revoke that is under way
                self._is_armed = False
            if error is not None or self._failure is not None:
                self._communicator.abort()
        finally:
            self._exited.set()
        # A revoked communicator raises only "invalid usage", so raise the real cause.
        if self._failure and isinstance(error, Exception | None) and not isinstance(error, rdzv.GroupFailed):
            raise self._failure from error

    def _revoke(self, failure: rdzv.GroupFailed) -> None:
        if self._exited.wait(STUCK_POLL_SECONDS):  # The owner may be on its way out by itself.
            return
        with self._revoking:
            if self._is_armed:
                if not self._owner.knows_of_failure():
                    raise_in(self._owner.thread, failure)
                self._failure = failure
                self._threads.add(threading.get_ident())
                say(f"revoking NCCL, so the results of its unfinished collectives are undefined: {failure}")
                try:
                    self._gpu.set_current()
                    self._communicator.revoke()
                except Exception as error:  # NCCL before 2.28 has no revoke, and a wait for the GPU would never end
                    end_process(f"NCCL cannot be revoked ({error})", failure)
                self._threads.remove(threading.get_ident())

    def _end_process_if_stuck(self, failure: rdzv.GroupFailed) -> None:
        stuck = StuckThreads(lambda thread, frame: thread in self._threads and module_of(frame).startswith("nccl."))
        while not self._exited.wait(STUCK_POLL_SECONDS):
            waited, function = stuck.longest()
            if function and waited >= self._grace:
                end_process(f"it is stuck in {function}() and NCCL cannot be interrupted there", failure)


def _gpu(group: rdzv.Group, device: int | None) -> Any:
    try:
        visible = Device.get_all_devices()
        if not visible:
            raise LookupError("none is visible")
    except Exception as error:  # its type depends on which part of CUDA is absent
        raise RuntimeError(f"NCCL needs an NVIDIA GPU and its driver, and CUDA found none: {error}") from error
    return visible[device_index(group, len(visible), device)]
