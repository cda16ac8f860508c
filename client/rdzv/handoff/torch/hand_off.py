"""What both routes into PyTorch set up around its `init_process_group`: a store, and an answer to a failure."""

from __future__ import annotations

import atexit
import os
from datetime import timedelta

import torch

import rdzv
from rdzv.handoff.lifetime import GPU_FAILURE_GRACE
from rdzv.handoff.torch.backends import list_default_groups_ranks
from rdzv.handoff.torch.gpu import prepare_to_outlive_nccl, pytorch_keeps_process, unset_own_variables
from rdzv.handoff.torch.interrupt import Interrupter, keep_threads_out_of_pytorch
from rdzv.handoff.torch.store import prefer_batched_reads
from rdzv.handoff.torch.store_source import open_source

_latest: dict[int, HandOff] = {}  # by process, since a forked child must leave its parent's alone


class HandOff:
    """`may_rejoin` says that the program expects to outlive an abort. PyTorch's own setting for that outranks it."""

    def __init__(
        self,
        group: rdzv.Group,
        timeout: timedelta,
        *,
        nccl: bool,
        may_rejoin: bool,
        grace: float | None,
        gpu: torch.device | None = None,
    ) -> None:
        unset_own_variables()
        setting = pytorch_keeps_process()
        aborts = may_rejoin if setting is None else setting
        if nccl and aborts:
            prepare_to_outlive_nccl()
        prefer_batched_reads()
        self.source = open_source(group, timeout, warn=nccl)
        self.interrupter = Interrupter(group, self.source.owns, nccl=nccl, aborts=aborts, grace=grace, gpu=gpu)
        if (limit := self.interrupter.limit) is not None:
            self.source.guard(limit, self.interrupter.may_end_process)
        if last := _latest.get(os.getpid()):
            last.source.release()
        _latest[os.getpid()] = self

    def after_start(self) -> None:
        """For `rdzv://` this also follows a start that failed, and late if the program has kept the exception."""
        self.interrupter.is_starting = False
        if _latest.get(os.getpid()) is self and self.interrupter.inspect_backends():
            list_default_groups_ranks()
            if self.interrupter.has_only_gloo:
                unset_own_variables()
            if pytorch_keeps_process():
                self.interrupter.watch_for_errors()


def end_last_start() -> None:
    if last := _latest.get(os.getpid()):
        last.interrupter.is_starting = False


def finish_last_hand_off() -> None:
    if last := _latest.get(os.getpid()):
        last.interrupter.finish()


@atexit.register
def _at_exit() -> None:
    if last := _latest.get(os.getpid()):
        last.source.flush()
        last.interrupter.wait_for_aborts(GPU_FAILURE_GRACE)
    keep_threads_out_of_pytorch()
