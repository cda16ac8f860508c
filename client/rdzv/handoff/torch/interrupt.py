"""Ends PyTorch's collectives when the group fails, and the process if it cannot be freed from them."""

from __future__ import annotations

import math
import sys
import threading
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

import rdzv
from rdzv.handoff.helpers import run_into_future, wait_for_any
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
)
from rdzv.handoff.torch.backends import Backend, backends_over, can_abort_nccl, destroy_process_groups
from rdzv.session.causes import CAUSE_SECONDS
from rdzv.threads import run_in_thread

_ERROR_POLL_SECONDS = 1.0
_GLOO_YIELD_SECONDS = 0.1
# Where Python code enters a call that may connect to its peers, or wait for them.
_COMMUNICATING_MODULES = {
    "torch._ops",
    "torch.autograd.graph",
    "torch.distributed.distributed_c10d",
    "torch.distributed.utils",
    "torch.nn.parallel.distributed",
    Backend.__module__,
}
_WAITING_MODULES = {"torch.accelerator", "torch.cuda", "torch.cuda.streams"}
_READS_OF_GPU = {"cpu", "copy_", "item", "numpy", "synchronize", "to", "tolist"}
_POLLS = {"is_completed", "query"}
_OTHER_STREAM_SECONDS = 10.0  # Only the default stream can be asked from here, so a wait for another is a guess.

_inside_pytorch = threading.Lock()


def keep_threads_out_of_pytorch() -> None:
    """Call at exit. The process aborts if a thread in PyTorch's C++ asks for the GIL while Python is finalizing.

    A lock keeps our threads out. gloo's threads free a collective's tensors just after it ends, so they get a moment.
    """
    _inside_pytorch.acquire(timeout=1)
    time.sleep(_GLOO_YIELD_SECONDS)


class Interrupter:
    """Interrupts the process groups of one store. Create it before them, since a peer can die while they connect.

    An aborted collective leaves undefined data and raises nothing. So with `aborts`, the abort waits until the program
    knows of the failure, or is stuck and can be made to raise it. Work that needs no peer, such as a save, goes on.
    With a `grace` of None, a process that uses only gloo is never ended, because gloo's own timeout frees it.
    """

    def __init__(
        self,
        group: rdzv.Group,
        is_own_store: Callable[[Any], bool],
        *,
        nccl: bool,
        aborts: bool,
        grace: float | None,
        gpu: torch.device | None,
    ) -> None:
        self._group = group
        self._backends = partial(backends_over, is_own_store)
        self.has_only_gloo = not nccl
        self._aborts = aborts
        self._grace = grace
        self._owner = Owner(group)
        self._is_starting = True
        self._gpus = {gpu} if gpu else set()
        self._first_cause = threading.Lock()
        self._cause: str | None = None
        self._has_warned = self._has_waited = False
        self._interrupted: set[tuple[str, str]] = set()
        self._aborts_done: list[threading.Event] = []
        on_group_failed(group, lambda error: self.fail(str(error)))

    @property
    def limit(self) -> float | None:
        """How long the process may be stuck before it is ended."""
        if self._grace is None:
            return None if self.has_only_gloo else GPU_FAILURE_GRACE
        return None if self._grace == math.inf else self._grace

    def start_ended(self) -> None:
        """PyTorch's `init_process_group` has returned or raised. Until then, its backends cannot be found."""
        self._is_starting = False

    def may_end_process(self) -> bool:
        return self.limit is not None and (self._is_starting or dist.is_initialized())

    def inspect_backends(self) -> bool:
        """Warn of each backend that cannot be interrupted. Returns whether there is any backend at all."""
        if found := self._backends():
            self.has_only_gloo = all(backend.is_gloo for backend in found)
        for backend in found:
            if not (backend.is_gloo or backend.can_abort):
                problem = f"PyTorch's backend {backend.name!r}"
                if backend.name == "nccl" and not can_abort_nccl():
                    problem += " before PyTorch 2.7"
            elif backend.is_wrapped:
                problem = "the checks of TORCH_DISTRIBUTED_DEBUG=DETAIL"
            else:
                continue
            outcome = "reported" if self.limit is None else "ended"
            message = f"rdzv cannot interrupt {problem}: if the group fails, a process that is stuck there is {outcome}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return bool(found)

    def watch_for_errors(self) -> None:
        """Fail the group when a collective times out, for when PyTorch is configured to do nothing then."""
        run_in_thread("rdzv-torch-errors", self._watch_for_errors)

    def fail(self, cause: str) -> None:
        """Interrupt the backends, and watch for stuck threads until the process groups are destroyed."""
        if not self._first_cause.acquire(blocking=False):
            return
        self._cause = cause
        stuck, reading = StuckThreads(self._may_be_stuck), StuckThreads(_may_read_gpu)
        has_reported = False
        while True:
            with _inside_pytorch:
                is_starting = self._is_starting
                seconds, function = stuck.longest()
                aborts = self._aborts and self._prepare_abort(cause, stuck, reading)
                if not (self._interrupt(cause, aborts) or is_starting or self._is_aborting()):
                    return
            limit = self.limit
            if limit is not None and function and seconds >= limit:
                end_process(f"it is stuck in {function}() and PyTorch cannot be interrupted there", cause)
            elif limit is None and seconds >= GPU_FAILURE_GRACE and not has_reported:
                has_reported = True
                say(f"this process is stuck in {function}(), perhaps until PyTorch's timeout: {cause}")
            time.sleep(STUCK_POLL_SECONDS)

    def finish(self) -> None:
        """Call before destroying the process groups, which would otherwise wait for a lost peer's collectives."""
        ended = self._group._state.ended
        if cause := self._cause or (isinstance(ended, rdzv.GroupFailed) and str(ended)):
            with _inside_pytorch:
                self._interrupt(cause, True)
        self._wait_for_aborts(math.inf)

    def finish_at_exit(self, seconds: float) -> None:
        """After an error, NCCL's watchdog needs Python for a traceback, and aborts the process if that goes.

        Only the end of its process group waits for it.
        """
        if self._cause and self._aborts:
            with _inside_pytorch:
                self._interrupt(self._cause, True)
        self._wait_for_aborts(seconds)
        if self._aborts_done and not self._is_aborting() and any(backend.error for backend in self._backends()):
            outcome: Future[None] = Future()
            run_in_thread("rdzv-torch-destroy", partial(run_into_future, outcome, destroy_process_groups))
            wait_for_any([outcome], seconds)

    def _wait_for_aborts(self, seconds: float) -> None:
        give_up_at = time.monotonic() + seconds
        while self._is_aborting() and time.monotonic() < give_up_at:
            time.sleep(0.01)

    def _is_aborting(self) -> bool:
        return not all(done.is_set() for done in self._aborts_done)

    def _prepare_abort(self, cause: str, stuck: StuckThreads, reading: StuckThreads) -> bool:
        """Returns whether it is time. Each thread that could get undefined data is then made to raise."""
        if self._aborts_done or not any(each.can_abort for each in self._backends()):
            return bool(self._aborts_done)
        owner, waiting = self._owner.thread, stuck.threads()
        seconds, _ = reading.longest()
        frame = sys._current_frames().get(owner)
        waits = frame is not None and (module_of(frame) in _WAITING_MODULES or _POLLS & set(frame.f_code.co_names))
        is_waiting = waiting or (waits and self._has_waited) or (seconds >= _OTHER_STREAM_SECONDS and reading.threads())
        self._has_waited, knows = bool(waits), self._owner.knows_of_failure()
        if not (knows or is_waiting or frame is None):
            return False
        ended = self._group._state.ended
        failure = (
            ended if isinstance(ended, rdzv.GroupFailed) else rdzv.GroupFailed(cause, kind="aborted", reason=cause)
        )
        for thread in {owner, *waiting, *reading.threads()} - ({owner} if knows else set()):
            raise_in(thread, failure)
        return True

    def _interrupt(self, cause: str, aborts: bool) -> bool:
        """Interrupt each backend once. Returns whether there is any."""
        found = self._backends()
        for backend in found:
            if backend.key in self._interrupted:
                continue
            if backend.is_gloo:
                backend.close_gloo_connections()
            else:
                self.has_only_gloo = False
                if backend.device is not None and backend.device.type == "cuda":
                    self._gpus.add(backend.device)
                self._warn_once(cause, backend, (aborts or self._aborts) and backend.can_abort)
                if not (aborts and backend.can_abort):
                    continue
                self._aborts_done.append(done := threading.Event())
                run_in_thread("rdzv-torch-abort", partial(_abort, [backend], done))  # one abort may wait for another
            self._interrupted.add(backend.key)
        return bool(found)

    def _warn_once(self, cause: str, backend: Backend, aborts: bool) -> None:
        if not self._has_warned:
            self._has_warned = True
            if aborts:
                say(f"aborting {backend.name}, so the results of its unfinished collectives are undefined: {cause}")
            else:
                say(f"collectives of {backend.name} may never finish: {cause}")

    def _may_be_stuck(self, thread: int, frame: FrameType) -> bool:
        """A GPU collective returns at once, so while the GPU is busy the program may be waiting at any line."""
        return module_of(frame) in _COMMUNICATING_MODULES or (
            thread == self._owner.thread and any(map(_is_busy, self._gpus))
        )

    def _watch_for_errors(self) -> None:
        while self._cause is None:
            time.sleep(_ERROR_POLL_SECONDS)
            with _inside_pytorch:
                errors = [(backend.name, backend.error) for backend in self._backends()]
            if not errors:
                return
            if failed := [f"PyTorch's backend {name} reported {error}" for name, error in errors if error]:
                self._fail_group(failed[0])
                return

    def _fail_group(self, reason: str) -> None:
        group = self._group
        with suppress(rdzv.Error):
            group.abort(reason, timeout=CAUSE_SECONDS)
        # Also fail it locally, in case the server is away. A later barrier must not pass on undefined results.
        failure = rdzv.GroupFailed(reason, group.rank, group.name, kind="aborted", generation=group.generation)
        group._state.end(failure, failed=True)
        self.fail(str(ended) if isinstance(ended := group._state.ended, rdzv.GroupFailed) else reason)


def _abort(backend: list[Backend], done: threading.Event) -> None:
    """The backend comes in a list so that it is released before `done`: its destructor calls PyTorch too."""
    try:
        backend.pop().abort()
    finally:
        done.set()


def _may_read_gpu(thread: int, frame: FrameType) -> bool:
    return module_of(frame) in _WAITING_MODULES or not _READS_OF_GPU.isdisjoint(frame.f_code.co_names)


def _is_busy(gpu: torch.device) -> bool:
    with suppress(RuntimeError):  # after an error of CUDA, every wait for the GPU raises
        return not torch.cuda.default_stream(gpu).query()
    return False
