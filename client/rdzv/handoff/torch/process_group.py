"""From a group to PyTorch's default process group."""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.distributed as dist

import rdzv
from rdzv.handoff.checks import check_group, check_rank
from rdzv.handoff.torch.backends import destroy_process_groups
from rdzv.handoff.torch.gpu import ignores_current_device, select_gpu, uses_nccl
from rdzv.handoff.torch.hand_off import HandOff, finish_last_hand_off
from rdzv.handoff.torch.store import as_timedelta
from rdzv.session.arguments import Duration, seconds
from rdzv.session.causes import CAUSE_SECONDS

_excepthooks: dict[object, Any] = {}  # from each hook that PyTorch installed to the one that it wraps


def init_process_group(
    group: rdzv.Group,
    backend: str | None = None,
    *,
    timeout: Duration | None = None,
    failure_grace: Duration | None = None,
    **options: Any,
) -> None:
    """Make `group` PyTorch's default process group, in place of any earlier one. Every member must call it.

    `timeout` bounds this call (default: the group's) and the collectives that follow (default: PyTorch's own).
    With NCCL, the GPU of this member's local rank becomes the current device. After the group has failed, a process
    that is stuck in PyTorch for `failure_grace` is ended (default: 30 s, and never with gloo alone). `options` go to
    `torch.distributed.init_process_group`.
    """
    check_group(group)
    grace = None if failure_grace is None else seconds("failure_grace", failure_grace)
    limit = as_timedelta(group.timeout if timeout is None else timeout)
    nccl = uses_nccl(backend, options.get("device_id"))
    gpu = select_gpu(group, options.get("device_id")) if nccl else None
    if nccl and (options.get("device_id") is not None or ignores_current_device(backend)):
        options["device_id"] = gpu
    _forget_last_process_group()
    hand_off = HandOff(group, limit, nccl=nccl, may_rejoin=True, grace=grace, gpu=gpu)
    identity: dict[str, Any] = {"store": hand_off.source.store, "rank": group.rank, "world_size": group.size}

    def start() -> None:
        if gpu is not None:
            torch.cuda.set_device(gpu)  # the current device is set per thread
            group.barrier("nccl-init", timeout=limit)  # wait for the peers here, since a wait in NCCL cannot be ended
        dist.init_process_group(backend, timeout=None if timeout is None else limit, **identity, **options)

    excepthook = sys.excepthook
    try:
        hand_off.run_start(start, limit.total_seconds())
    except RuntimeError as error:  # the store's protocol cannot carry a cause
        _raise_cause(group, error)
        raise
    _excepthooks[sys.excepthook] = excepthook
    check_rank("PyTorch", dist.get_rank(), dist.get_world_size(), group)
    hand_off.after_start()


def _raise_cause(group: rdzv.Group, error: RuntimeError) -> None:
    """Raise the group's failure, if any. It asks the server, since the relay may have heard before this session."""
    try:
        group.store.check([], timeout=CAUSE_SECONDS)
    except rdzv.Timeout:
        return
    except rdzv.Error as cause:
        raise cause from error


def _forget_last_process_group() -> None:
    finish_last_hand_off()
    destroy_process_groups()
    # Each start wraps the hook to add a "[rank0]:" prefix. Unwrap it, or the prefixes would pile up.
    sys.excepthook = _excepthooks.pop(sys.excepthook, sys.excepthook)
