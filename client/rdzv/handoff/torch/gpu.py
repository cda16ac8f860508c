"""What PyTorch's NCCL backends need: a GPU of its own for each rank, and settings that suit how the process fails."""

from __future__ import annotations

import os

import torch
import torch.distributed as dist

import rdzv
from rdzv.handoff.checks import device_index, was_given_one_gpu

_ERROR_HANDLING = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
_PROCESS_IS_KEPT = ("0", "2")  # with 1, and with the default of 3, PyTorch ends the process at NCCL's first error

_own_variables: dict[str, str] = {}  # the environment variables that were set here, not by the user or a launcher


def uses_nccl(backend: str | None, device: torch.device | int | None = None) -> bool:
    """With no backend named, PyTorch takes that of `device`, or NCCL where it finds a GPU."""
    if backend is not None:
        return "nccl" in backend.lower()
    if isinstance(device, torch.device) and device.type != "cuda":
        return False
    return torch.cuda.is_available() and dist.is_nccl_available()


def ignores_current_device(backend: str | None) -> bool:
    """Newer NCCL backends need a `device_id`. The older one must not get it: it changes how subgroups connect."""
    name = (backend or "nccl").lower()
    if "nccl2" in name or "nccl-lazy" in name:
        return True
    choice = os.environ.get("TORCH_DIST_USE_NCCL2")
    is_chosen = choice != "0" if torch.__version__ >= "2.15" else choice == "1"
    return "nccl-legacy" not in name and (is_chosen or torch.__version__ >= "2.16")


def select_gpu(group: rdzv.Group, chosen: torch.device | int | None) -> torch.device:
    """Make this member's GPU the current device. Otherwise every rank would use GPU 0."""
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
    _set_default("LOCAL_RANK", "0" if was_given_one_gpu() else str(group.local_rank))


def pytorch_keeps_process() -> bool | None:
    """Whether the environment has PyTorch leave the process alive after an error of NCCL. None if it does not say."""
    setting = os.environ.get(_ERROR_HANDLING) or os.environ.get(_ERROR_HANDLING.removeprefix("TORCH_"))
    return setting.strip() in _PROCESS_IS_KEPT if setting else None


def prepare_to_outlive_nccl() -> None:
    """PyTorch's watchdog can see a death before the server announces it, and must then leave the process alone."""
    if pytorch_keeps_process() is None:
        _set_default(_ERROR_HANDLING, "0")
    # Up to 2.14, the watchdog blocks its process group after an error for four times the wait that is set below. After
    # a dump, the monitor sleeps for eight minutes, and destroying the process group waits for that.
    _set_default("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")
    _set_default("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "250")


def unset_own_variables() -> None:
    """Unset the variables that were set here, so that the next hand-off does not take them for the user's."""
    while _own_variables:
        name, value = _own_variables.popitem()
        if os.environ.get(name) == value:
            del os.environ[name]


def _set_default(name: str, value: str) -> None:
    if not os.environ.get(name):
        os.environ[name] = _own_variables[name] = value
