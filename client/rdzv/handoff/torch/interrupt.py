"""Making collectives end when the group fails.

gloo tells only the ranks that were exchanging with a dead peer, and nobody of a frozen one. It has no abort, but any
operation that times out closes all connections of its process group. NCCL tells nobody, and has an abort.
"""

from __future__ import annotations

import atexit
import threading
import time
from contextlib import suppress
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore

import rdzv
from rdzv.handoff.lifetime import on_group_failed
from rdzv.handoff.torch.store import TorchStore

_UNUSED_TAG = 2**31 - 1
_GLOO_TURN_SECONDS = 0.1

_inside_pytorch = threading.Lock()


@atexit.register
def _let_threads_leave_pytorch() -> None:
    """A thread that is in PyTorch's C++ and wants the GIL once Python is finalizing aborts the process.

    Ours can be waited for. gloo's own, which free a collective's tensors just after it ends, can only be given a turn.
    """
    _inside_pytorch.acquire(timeout=1)
    time.sleep(_GLOO_TURN_SECONDS)


def interrupt_on_failure(group: rdzv.Group, store: TorchStore) -> None:
    """For the process groups that were made over `store`."""
    on_group_failed(group, partial(_interrupt, store))


def _interrupt(store: TorchStore, error: rdzv.Error) -> None:
    with _inside_pytorch:  # around the whole call, whose variables may be the last to hold a process group
        _interrupt_groups_over(store)


def _interrupt_groups_over(store: TorchStore) -> None:
    ours = []
    for process_group, (_, its_store) in list(dist.distributed_c10d._world.pg_map.items()):
        while isinstance(its_store, PrefixStore):
            its_store = its_store.underlying_store
        if its_store is store:
            ours.append(process_group)
    for process_group in ours:
        _close_gloo_connections(process_group)
    _abort_together([backend for process_group in reversed(ours) if (backend := _nccl_of(process_group))])


def _nccl_of(process_group: Any) -> Any:
    try:
        backend = process_group._get_backend(torch.device("cuda"))
    except RuntimeError:  # it has no GPU backend
        return None
    return backend if backend.name() == "nccl" else None


def _abort_together(backends: list[Any]) -> None:
    """In one NCCL group, newest first, as PyTorch does: one at a time, the aborts could wait for each other."""
    if backends:
        backends[-1]._group_start()
        try:
            for backend in backends:
                backend.abort()
        finally:
            backends[-1]._group_end()


def _close_gloo_connections(process_group: Any) -> None:
    try:
        backend = process_group._get_backend(torch.device("cpu"))
    except RuntimeError:  # it has no CPU backend
        return
    for peer in range(process_group.size()):  # a peer whose connection is closed fails at once, with no timeout
        if peer != process_group.rank():
            with suppress(RuntimeError):
                backend.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
