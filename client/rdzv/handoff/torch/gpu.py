"""What PyTorch's NCCL backend needs: a GPU of its own for each rank."""

from __future__ import annotations

import torch
import torch.distributed as dist

import rdzv
from rdzv.handoff.checks import device_index


def uses_nccl(backend: str | None) -> bool:
    """With no backend named, PyTorch takes NCCL where it finds a GPU."""
    return torch.cuda.is_available() and dist.is_nccl_available() if backend is None else "nccl" in backend.lower()


def take_gpu(group: rdzv.Group, chosen: torch.device | int | None) -> None:
    """Make it the current device. Otherwise every rank would use GPU 0."""
    if not dist.is_nccl_available():
        raise RuntimeError(f"PyTorch {torch.__version__} was built without NCCL: install a CUDA build, or use gloo")
    index = chosen.index if isinstance(chosen, torch.device) else chosen
    torch.cuda.set_device(device_index(group, torch.cuda.device_count(), index))
