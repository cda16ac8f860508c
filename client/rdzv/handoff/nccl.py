"""NCCL for programs without PyTorch."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import rdzv
from rdzv.handoff.checks import check_group, check_place, device_index, needs
from rdzv.handoff.lifetime import LibraryThread, on_group_failed, time_limit
from rdzv.session.arguments import Duration, integer

with needs("NCCL's Python bindings", "nccl"):
    import nccl.core as nccl
    from cuda.core import Device

__all__ = ["communicator", "unique_ids"]

RANKS_PER_ID = 128  # as in PyTorch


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
) -> Iterator[Any]:
    """An `nccl.core.Communicator` of the group, on the GPU of this member's local rank. Every member must enter it.

    When the group fails, the communicator is aborted, which ends the collectives that wait for a peer. Their results
    are then undefined, so leaving the block raises `GroupFailed`.
    """
    check_group(group)
    gpu = _gpu(group, device)
    gpu.set_current()
    shared = [nccl.UniqueId.from_bytes(each) for each in unique_ids(group, ids, timeout=timeout)]

    def start() -> Any:
        gpu.set_current()
        return nccl.Communicator.init(group.size, group.rank, shared, config)

    with closing(LibraryThread(group, "NCCL")) as thread:
        started = thread.call("start", start, time_limit(group, timeout))
    ending = threading.Lock()  # ending a communicator twice at once would free it twice
    failures: list[rdzv.GroupFailed] = []

    def abort(*failure: rdzv.GroupFailed) -> None:
        failures.extend(failure)
        with ending:
            started.abort()

    try:
        on_group_failed(group, abort)
        check_place("NCCL", started.rank, started.nranks, group)
        yield started
        gpu.sync()
        group.barrier("nccl-destroy", timeout=timeout)
        with ending:
            started.destroy()
    except Exception as error:
        if failures and not isinstance(error, rdzv.GroupFailed):  # an aborted communicator says only that it is invalid
            raise failures[0] from error
        raise
    finally:
        abort()


def _gpu(group: rdzv.Group, device: int | None) -> Any:
    try:
        visible = Device.get_all_devices()
        if not visible:
            raise LookupError("none is visible")
    except Exception as error:  # its type depends on which part of CUDA is absent
        raise RuntimeError(f"NCCL needs an NVIDIA GPU and its driver, and CUDA found none: {error}") from error
    return visible[device_index(group, len(visible), device)]
