"""Backends for CPUs that answer as NCCL's do. They communicate through gloo, which rdzv is not told."""

import os
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

can_split = pytest.mark.needs_torch("2.13")  # earlier ones split only a backend for GPUs
made = []  # C++ does not keep the Python half alive


class Unabortable(dist.ProcessGroupGloo):
    def name(self):
        return "custom"

    def get_error(self):
        raise RuntimeError("Backend custom does not support getError")


class Abortable(Unabortable):
    state = "SUCCESS"

    def get_error(self):
        return SimpleNamespace(name=self.state)

    def abort(self):
        os.write(1, b"<abort>")
        for peer in set(range(self.size())) - {self.rank()}:
            with suppress(RuntimeError):
                self.recv([torch.zeros(1)], peer, 2**30).wait(timedelta(milliseconds=1))


def register(kind):
    """As the backend "custom"."""

    def create(store, rank, size, timeout):
        made.append(kind(store, rank, size, timeout))
        return made[-1]

    dist.Backend.register_backend("custom", create, devices=["cpu"])


def split_as_on_gpus():
    """gloo can split a group, but PyTorch asks that only of a backend that is bound to an accelerator.

    The default group must be "cpu:gloo". Plain "gloo" would be split once for each device, under the same keys.
    """
    dist.ProcessGroupGloo.supports_splitting = True
    dist.ProcessGroupGloo._Options.__deepcopy__ = lambda options, _: options
    dist.group.WORLD.bound_device_id = torch.device("cpu", 0)
    torch.accelerator.is_available = torch.cuda.is_available = lambda: True
    torch.accelerator.current_accelerator = lambda: torch.device("cpu")
