"""What both routes into PyTorch set up around its `init_process_group`: a store, and failure handling."""

from __future__ import annotations

import atexit
import math
import os
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

import rdzv
from rdzv.handoff.helpers import run_into_future, wait_for_any
from rdzv.handoff.lifetime import GPU_FAILURE_GRACE
from rdzv.handoff.torch.backends import can_abort_nccl, set_default_group_ranks
from rdzv.handoff.torch.gpu import prepare_to_outlive_nccl, pytorch_keeps_process, unset_own_variables
from rdzv.handoff.torch.interrupt import Interrupter, keep_threads_out_of_pytorch
from rdzv.handoff.torch.store import prefer_batched_reads
from rdzv.handoff.torch.store_source import open_source
from rdzv.threads import WAIT_SLICE_SECONDS, run_in_thread

_TIMEOUT_SLACK_SECONDS = 1.0  # PyTorch's own timeout should come first, as it names the missing key

_latest: dict[int, HandOff] = {}  # by pid, since a forked child must not touch its parent's


class HandOff:
    """`may_rejoin` says that the program expects to survive an abort. PyTorch's setting, if given, overrides it."""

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
        if nccl and aborts and can_abort_nccl():
            prepare_to_outlive_nccl()
        prefer_batched_reads()
        self.source = open_source(group, timeout, warn=nccl)
        self._interrupter = Interrupter(group, self.source.owns, nccl=nccl, aborts=aborts, grace=grace, gpu=gpu)
        if (limit := self._interrupter.limit) is not None:
            self.source.guard(limit, self._interrupter.may_end_process)
        if last := _latest.get(os.getpid()):
            last.source.release()
        _latest[os.getpid()] = self

    def run_start(self, start: Callable[[], None], limit: float) -> None:
        """Run `start` on another thread, since PyTorch ignores Ctrl-C there and NCCL has no timeout to connect.

        Unlike a `LibraryThread`, it waits for a start that timed out, which could otherwise replace a later group.
        """
        outcome: Future[None] = Future()
        outcome.add_done_callback(lambda _: self._interrupter.start_ended())
        run_in_thread("rdzv-torch-start", partial(run_into_future, outcome, start))
        try:
            is_in_time = wait_for_any([outcome], limit + _TIMEOUT_SLACK_SECONDS)
        except BaseException:
            self.source.cut_off()
            wait_for_any([outcome], WAIT_SLICE_SECONDS)
            raise
        if is_in_time:
            return outcome.result()
        cause = f"timed out after {limit:g} s in PyTorch's init_process_group"
        self.source.cut_off()
        run_in_thread("rdzv-torch-timeout", partial(self._interrupter.fail, cause))
        wait_for_any([outcome], math.inf)
        raise dist.DistStoreError(cause) from outcome.exception()

    def after_start(self) -> None:
        """With `rdzv://` this also runs after a failed start, once the program has let go of the exception."""
        self._interrupter.start_ended()
        if _latest.get(os.getpid()) is self and self._interrupter.inspect_backends():
            set_default_group_ranks()
            if self._interrupter.has_only_gloo:
                unset_own_variables()
            if pytorch_keeps_process():
                self._interrupter.watch_for_errors()


def end_last_start() -> None:
    """For a failed `rdzv://` start whose `after_start` has not run yet."""
    if last := _latest.get(os.getpid()):
        last._interrupter.start_ended()


def finish_last_hand_off() -> None:
    if last := _latest.get(os.getpid()):
        last._interrupter.finish()


@atexit.register
def _at_exit() -> None:
    if last := _latest.get(os.getpid()):
        last.source.flush()
        last._interrupter.finish_at_exit(GPU_FAILURE_GRACE)
    keep_threads_out_of_pytorch()
