"""What PyTorch's NCCL backends need: a GPU of its own for each rank, and settings that suit how the process fails."""

from __future__ import annotations

import os

import torch
import torch.distributed as dist

import rdzv
from rdzv.handoff.checks import device_index

_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_PROCESS_IS_KEPT = ("0", "2")  # with 1, and with the default of 3, PyTorch ends the process at NCCL's first error

_local_rank_set: list[str] = []  # the value that LOCAL_RANK has from here, and not from a launcher


def uses_nccl(backend: str | None, device: torch.device | int | None = None) -> bool:
    """With no backend named, PyTorch takes that of `device`, or NCCL where it finds a GPU."""
    if backend is not None:
        return "nccl" in backend.lower()
    if isinstance(device, torch.device) and device.type != "cuda":
        return False
    return torch.cuda.is_available() and dist.is_nccl_available()


def take_gpu(group: rdzv.Group, chosen: torch.device | int | None) -> torch.device:
    """Make it the current device. PyTorch must be told of it too: from 2.15 on, NCCL ignores the current device."""
    if not dist.is_nccl_available():
        raise RuntimeError(f"PyTorch {torch.__version__} was built without NCCL: install a CUDA build, or use gloo")
    if isinstance(chosen, torch.device) and chosen.type != "cuda":
        raise ValueError(f"device_id must be a GPU for NCCL, not {chosen}")
    index = chosen.index if isinstance(chosen, torch.device) else chosen
    gpu = torch.device("cuda", device_index(group, torch.cuda.device_count(), index))
    torch.cuda.set_device(gpu)
    return gpu


def publish_local_rank(group: rdzv.Group) -> None:
    """For a script that names no device. Without `LOCAL_RANK`, NCCL takes the rank modulo the number of GPUs."""
    if "LOCAL_RANK" not in os.environ or [os.environ["LOCAL_RANK"]] == _local_rank_set:
        os.environ["LOCAL_RANK"] = str(group.local_rank)
        _local_rank_set[:] = [os.environ["LOCAL_RANK"]]


def pytorch_keeps_process() -> bool | None:
    """Whether the environment has PyTorch leave the process alive after an error of NCCL. None if it does not say."""
    setting = os.environ.get(_ERROR_HANDLING) or os.environ.get(_ERROR_HANDLING.removeprefix("TORCH_"))
    return setting.strip() in _PROCESS_IS_KEPT if setting else None


def prepare_to_outlive_nccl() -> None:
    """PyTorch's watchdog can see a death before the server announces it, and must then leave the process alone."""
    if pytorch_keeps_process() is None:
        os.environ[_ERROR_HANDLING] = "0"
    if pytorch_keeps_process():
        # Up to 2.14, an error makes the watchdog hold up its process group for four times the second of these. After a
        # dump the monitor sleeps for eight minutes, which the end of the process group waits for.
        os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
        os.environ.setdefault("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "250")
