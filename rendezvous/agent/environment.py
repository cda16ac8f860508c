"""The variables that a worker is started with."""

from __future__ import annotations

import os

import rdzv.aio
from rendezvous.agent import relay


def shared_variables(slots: int, joining: dict[str, object]) -> dict[str, str]:
    """The agent's own, with torchrun's defaults beneath and what a bare `rdzv.join()` needs on top."""
    return default_variables(slots) | os.environ | client_variables(joining)


def default_variables(slots: int) -> dict[str, str]:
    defaults = {
        "GLOO_ENABLE_STORE_V2_API": "1",  # gloo then reads its peers' addresses in batches
        "PYTHONUNBUFFERED": "1",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1",
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
    }
    if slots > 1:  # else each worker would start a thread for every core
        defaults["OMP_NUM_THREADS"] = "1"
    return defaults


def client_variables(joining: dict[str, object]) -> dict[str, str]:
    return {f"RDZV_{name.upper()}": str(value) for name, value in joining.items() if value is not None}


def worker_variables(group: rdzv.aio.Group, slot: int, relay_port: int | None = None) -> dict[str, str]:
    """As under torchrun, a node is an agent, even where two of them share a host."""
    own = {
        "LOCAL_RANK": slot,
        "LOCAL_WORLD_SIZE": len(group.worker_ranks),
        "GROUP_RANK": group.rank,
        "GROUP_WORLD_SIZE": group.size,
        "RDZV_JOB": group.job,
        "RDZV_GENERATION": group.generation,
    }
    if relay_port is not None:
        own |= {"MASTER_ADDR": relay.HOST, "MASTER_PORT": relay_port, "TORCHELASTIC_USE_AGENT_STORE": True}
    return group.env(slot) | {name: str(value) for name, value in own.items()}
