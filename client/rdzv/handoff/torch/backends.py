"""The backends of PyTorch's process groups, and what each can do when a peer is lost.

gloo tells only the ranks that were exchanging with a dead peer, and nobody of a frozen one. It has no abort, but any
operation that times out closes all connections of its process group. NCCL may tell nobody, and has an abort.

This module holds the hand-off's uses of PyTorch's private names. `tests/handoff/test_torch_contract.py` checks them.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_UNUSED_TAG = 2**31 - 1


class Backend:
    """One backend of one process group."""

    def __init__(self, process_group: Any, backend: Any) -> None:
        # The wrapper of TORCH_DISTRIBUTED_DEBUG=DETAIL passes no abort on in some releases.
        self._backend = getattr(backend, "wrapped_pg", backend)
        self.is_wrapped = self._backend is not backend
        self.name: str = self._backend.name()
        self.is_gloo = self.name == "gloo"
        self.key = (process_group.group_name, self.name)
        self.device: torch.device | None = process_group.bound_device_id

    @property
    def can_abort(self) -> bool:
        """Every backend has `abort`, but by default it does nothing. Those that implement it also have `get_error`."""
        return self._state() is not None

    @property
    def error(self) -> str | None:
        """What its watchdog has found, such as `TIMEOUT`."""
        state = self._state()
        return None if state == "SUCCESS" else state

    def abort(self) -> None:
        """It may wait for the GPU, and so for the other backends' aborts."""
        self._backend.abort()

    def close_gloo_connections(self) -> None:
        for peer in range(self._backend.size()):  # a peer whose connection is closed fails at once, with no timeout
            if peer != self._backend.rank():
                with suppress(RuntimeError):
                    self._backend.recv([torch.zeros(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))

    def set_global_ranks(self, ranks: list[int]) -> None:
        with suppress(AttributeError, RuntimeError):  # not every backend has options
            self._backend.options.global_ranks_in_group = ranks

    def _state(self) -> str | None:
        if not self.is_gloo:
            with suppress(AttributeError, RuntimeError):
                return str(self._backend.get_error().name)
        return None


def can_abort_nccl() -> bool:
    """Before PyTorch 2.7, Python cannot read NCCL's errors. With its watchdog off, nobody would act on a timeout."""
    return hasattr(torch._C._distributed_c10d, "ErrorType")


def backends_over(is_own_store: Callable[[Any], bool]) -> list[Backend]:
    """The backends of every process group on a matching store: the default group and all its subgroups."""
    stores = list(dist.distributed_c10d._world.pg_map.items())
    return [backend for each, (_, store) in stores if is_own_store(store) for backend in _backends_of(each)]


def _backends_of(process_group: Any) -> list[Backend]:
    """One backend may serve several devices. A process group that is written in Python is its own backend."""
    by_device = [process_group._get_backend(device) for device in process_group._device_types]
    found = [Backend(process_group, each) for each in by_device or [process_group]]
    return list({backend.key: backend for backend in found}.values())


def set_default_group_ranks() -> None:
    """Some releases set the ranks only for a process's first backend, and crash when a later one is split."""
    if world := dist.group.WORLD:
        for backend in _backends_of(world):
            backend.set_global_ranks(list(range(world.size())))


def destroy_process_groups() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
    reset_group_count()


def reset_group_count() -> None:
    """Store keys contain the count of process groups. A failed start raises it, and it must match a newcomer's."""
    if not dist.is_initialized():
        dist.distributed_c10d._world.group_count = 0


def restore_group_count() -> None:
    """Count the default group again, since `rdzv://` resets the count in the middle of a start."""
    if dist.is_initialized() and not dist.distributed_c10d._world.group_count:
        dist.distributed_c10d._world.group_count = 1
