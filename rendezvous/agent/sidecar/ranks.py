"""What a pod's command is told about its ranks."""

from __future__ import annotations

import rdzv.aio
from rendezvous.agent.environment import worker_variables


def describe_ranks(group: rdzv.aio.Group) -> dict[str, object]:
    return {
        "job": group.job,
        "name": group.name,
        "generation": group.generation,
        "restarts": group.restarts,
        "rank": group.rank,
        "size": group.size,
        "worker_ranks": list(group.worker_ranks),
        "world_size": group.world_size,
        "master_addr": group.master_addr,
        "master_port": group.master_port,
    }


def command_variables(group: rdzv.aio.Group) -> dict[str, str]:
    """Those of the pod's first worker, and the flags with which a bare `torchrun` starts all of them."""
    flags = {
        "PET_NNODES": group.size,
        "PET_NODE_RANK": group.rank,
        "PET_NPROC_PER_NODE": len(group.worker_ranks),
        "PET_MASTER_ADDR": group.master_addr,
        "PET_MASTER_PORT": group.master_port,
        "PET_RDZV_ID": group.job,
    }
    return worker_variables(group, 0) | {name: str(value) for name, value in flags.items()}
