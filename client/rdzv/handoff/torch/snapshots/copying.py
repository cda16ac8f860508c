"""Copies a state into a slot. From a GPU that goes on after `save` has returned.

An optimizer's own tensors change only in its step, so they are copied on a stream of their own, beside the next forward
and backward pass, and that step waits for them. Any code may change the others, through `.data` with no trace. So
those are queued on the program's own stream, ahead of its next kernels.
"""

from __future__ import annotations

import ctypes
import mmap
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from io import FileIO
from typing import Any

import torch

from rdzv.handoff.torch.snapshots.packing import is_sharded, local_part
from rdzv.threads import run_in_thread

Copy = tuple[torch.Tensor, torch.Tensor]  # a target and its source
OnCopied = Callable[[float, float, bool], object]  # the seconds on each of the two streams, and whether it is whole

_POLL_SECONDS = 0.001


class MappedSlot:
    def __init__(self, file: FileIO, capacity: int) -> None:
        memory = mmap.mmap(file.fileno(), capacity, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        memory.madvise(mmap.MADV_DONTFORK)  # A loader's workers have no use for it, and would fork more slowly.
        self.bytes = torch.frombuffer(memory, dtype=torch.uint8)
        self._is_pinned: bool | None = None

    def pin(self, device: torch.device) -> bool:
        """Only into pinned memory does a GPU copy in the background."""
        if self._is_pinned is None:
            self._is_pinned = not int(_runtime().cudaHostRegister(self.bytes.data_ptr(), self.bytes.numel(), 0))
            if not self._is_pinned:
                with suppress(RuntimeError):  # CUDA would report the refusal at the program's next kernel.
                    torch.zeros(1, device=device).add_(1)
        return self._is_pinned

    def close(self) -> None:
        if self._is_pinned:
            torch.cuda.synchronize()
            _runtime().cudaHostUnregister(self.bytes.data_ptr())


def _runtime() -> Any:
    return torch.cuda.cudart()  # type: ignore[no-untyped-call]


class Copier:
    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._optimizers = optimizers
        self._gpu: _GpuCopier | None = None

    def copy(self, slot: MappedSlot, copies: Iterable[Copy], on_copied: OnCopied) -> None:
        """`on_copied` may be called later, on another thread."""
        from_gpu = []
        for target, source in copies:
            if source.is_cuda:
                from_gpu.append((target, source))
            elif source.is_cpu and torch.get_num_threads() == 1:  # On one thread, PyTorch takes a third longer.
                ctypes.memmove(target.data_ptr(), source.data_ptr(), source.numel())
            else:
                target.copy_(source)
        devices = {source.device for _, source in from_gpu}
        if len(devices) == 1 and slot.pin(device := devices.pop()):
            self._gpu = self._gpu or _GpuCopier(device, self._optimizers)
            self._gpu.copy(from_gpu, on_copied)
            return
        for target, source in from_gpu:
            target.copy_(source)
        on_copied(0, 0, True)

    def close(self) -> None:
        if self._gpu is not None:
            self._gpu.close()


class _GpuCopier:
    def __init__(self, device: torch.device, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        self._hooks = [each.register_step_pre_hook(self._before_step) for each in optimizers]
        self._stepped: dict[torch.optim.Optimizer, None] = {}  # since the last snapshot, where the hook could see it
        self._may_overlap = True
        self._unfenced: set[torch.optim.Optimizer] = set()
        # The GPU sets these as it gets on. Asking CUDA from a thread would spoil a graph capture.
        self._flags = torch.zeros(3, dtype=torch.uint8).pin_memory()
        self._one = torch.ones(1, dtype=torch.uint8).to(device)

    def copy(self, copies: Sequence[Copy], on_copied: OnCopied) -> None:
        owners = {
            local_part(value).data_ptr(): (optimizer, value)
            for optimizer in (self._stepped if self._may_overlap else ())
            if not any(group.get("capturable") for group in optimizer.param_groups)
            for state in optimizer.state.values()
            if isinstance(state, dict)
            for value in state.values()
            if type(value) is torch.Tensor or is_sharded(value)
        }
        self._stepped, self._unfenced = {}, {optimizer for optimizer, _ in owners.values()}
        versions = [(optimizer, value, value._version) for optimizer, value in owners.values()]
        self._flags.zero_()
        self._queue([], 0)
        self._queue([each for each in copies if each[1].data_ptr() not in owners], 1)
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            self._queue([each for each in copies if each[1].data_ptr() in owners], 2)

        def finish(sources: object = copies) -> None:  # The sources must live until the end.
            began_at, ordered_at, ended_at = map(self._wait_for, range(3))
            is_whole = all(value._version == version for its, value, version in versions if its in self._unfenced)
            self._may_overlap &= is_whole
            on_copied(ordered_at - began_at, ended_at - ordered_at, is_whole)

        run_in_thread("rdzv-snapshot", finish)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        torch.cuda.current_stream(self._device).wait_stream(self._stream)

    def _queue(self, copies: Iterable[Copy], flag: int) -> None:
        for target, source in (*copies, (self._flags[flag : flag + 1], self._one)):
            target.copy_(source, non_blocking=True)

    def _wait_for(self, flag: int) -> float:
        while not self._flags[flag]:
            time.sleep(_POLL_SECONDS)
        return time.monotonic()

    def _before_step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        """A compiled or a replayed step does not get here, so such an optimizer's tensors are copied in order."""
        if torch.compiler.is_compiling():
            return
        if torch.cuda.is_current_stream_capturing():
            self._may_overlap = False
        elif optimizer in self._unfenced:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
            self._unfenced.discard(optimizer)
        self._stepped[optimizer] = None
