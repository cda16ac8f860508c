"""From a group to PyTorch's default process group."""

from __future__ import annotations

import sys
from typing import Any

import torch.distributed as dist

import rdzv
from rdzv.handoff.checks import check_group, check_place
from rdzv.handoff.torch.gpu import take_gpu, uses_nccl
from rdzv.handoff.torch.interrupt import interrupt_on_failure
from rdzv.handoff.torch.store import as_timedelta, fresh_store, prefer_batched_reads
from rdzv.session.arguments import Duration

_excepthooks: dict[object, Any] = {}  # PyTorch's hook, and the one it wraps


def init_process_group(
    group: rdzv.Group, backend: str | None = None, *, timeout: Duration | None = None, **options: Any
) -> None:
    """Make `group` PyTorch's default process group, in place of any earlier one. Every member must call it.

    `timeout` bounds this call (default: the group's) and the collectives that follow (default: PyTorch's own).
    With NCCL, the GPU of this member's local rank becomes the current device. `options` go to
    `torch.distributed.init_process_group`.
    """
    check_group(group)
    limit = None if timeout is None else as_timedelta(timeout)
    if uses_nccl(backend):
        take_gpu(group, options.get("device_id"))  # with no `device_id`, NCCL connects later, when we can abort it
    prefer_batched_reads()
    _forget_last_process_group()
    store = fresh_store(group)
    store.set_timeout(as_timedelta(group.timeout) if limit is None else limit)
    excepthook = sys.excepthook
    dist.init_process_group(backend, store=store, rank=group.rank, world_size=group.size, timeout=limit, **options)
    _excepthooks[sys.excepthook] = excepthook
    check_place("PyTorch", dist.get_rank(), dist.get_world_size(), group)
    interrupt_on_failure(group, store)


def _forget_last_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    # Keys hold this count. A start that failed leaves it raised, and a newcomer would look under other keys.
    dist.distributed_c10d._world.group_count = 0
    # Each start wraps the hook in another "[rank0]:" prefix.
    sys.excepthook = _excepthooks.pop(sys.excepthook, sys.excepthook)
