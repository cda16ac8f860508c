"""From a group to PyTorch's default process group."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

import rdzv
from rdzv.handoff.checks import check_group, check_rank
from rdzv.handoff.lifetime import WAIT_SLICE_SECONDS, settle
from rdzv.handoff.torch.backends import destroy_process_groups
from rdzv.handoff.torch.gpu import ignores_current_device, take_gpu, uses_nccl
from rdzv.handoff.torch.hand_off import HandOff, finish_last_hand_off
from rdzv.handoff.torch.store import as_timedelta
from rdzv.session.arguments import Duration, seconds
from rdzv.session.causes import CAUSE_SECONDS
from rdzv.threads import run_in_thread

_TIMEOUT_SLACK_SECONDS = 1.0  # PyTorch's own timeout should come first, as it names the missing key

_excepthooks: dict[object, Any] = {}  # PyTorch's hook, and the one it wraps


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
    gpu = take_gpu(group, options.get("device_id")) if nccl else None
    if nccl and (options.get("device_id") is not None or ignores_current_device(backend)):
        options["device_id"] = gpu
    _forget_last_process_group()
    hand_off = HandOff(group, limit, nccl=nccl, may_rejoin=True, grace=grace, gpu=gpu)
    place: dict[str, Any] = {"store": hand_off.source.store, "rank": group.rank, "world_size": group.size}

    def start() -> None:
        try:
            if gpu is not None:
                torch.cuda.set_device(gpu)  # each thread has its own
                group.barrier("nccl-init", timeout=limit)  # a wait inside NCCL could not be ended
            dist.init_process_group(backend, timeout=None if timeout is None else limit, **place, **options)
        finally:
            hand_off.interrupter.is_starting = False

    excepthook = sys.excepthook
    try:
        _start_within(limit.total_seconds(), start, hand_off)
    except RuntimeError as error:  # the store's protocol cannot carry a cause
        _raise_cause(group, error)
        raise
    _excepthooks[sys.excepthook] = excepthook
    check_rank("PyTorch", dist.get_rank(), dist.get_world_size(), group)
    hand_off.after_start()


def _start_within(limit: float, start: Callable[[], None], hand_off: HandOff) -> None:
    """On another thread, since PyTorch heeds no Ctrl-C while it waits, and NCCL no timeout while it connects."""
    outcome: Future[None] = Future()
    run_in_thread("rdzv-torch-start", partial(settle, outcome, start))
    give_up_at = time.monotonic() + limit + _TIMEOUT_SLACK_SECONDS
    try:
        while not outcome.done() and time.monotonic() < give_up_at:
            wait([outcome], WAIT_SLICE_SECONDS)
    except BaseException:
        hand_off.source.cut_off()
        wait([outcome], WAIT_SLICE_SECONDS)
        raise
    if outcome.done():
        return outcome.result()
    cause = f"timed out after {limit:g} s in PyTorch's init_process_group"
    hand_off.source.cut_off()
    run_in_thread("rdzv-torch-timeout", partial(hand_off.interrupter.fail, cause))
    while not outcome.done():  # left behind, it could yet replace a later process group
        wait([outcome], WAIT_SLICE_SECONDS)
    raise dist.DistStoreError(cause) from outcome.exception()


def _raise_cause(group: rdzv.Group, error: RuntimeError) -> None:
    """The relay may have heard of a failure a moment before this member's own session."""
    try:
        group.store.check([], timeout=CAUSE_SECONDS)
    except rdzv.Timeout:
        return
    except rdzv.Error as cause:
        raise cause from error


def _forget_last_process_group() -> None:
    finish_last_hand_off()
    destroy_process_groups()
    # Each start wraps the hook in another "[rank0]:" prefix.
    sys.excepthook = _excepthooks.pop(sys.excepthook, sys.excepthook)
