"""The variables that a worker, or a pod's command, is started with.

Each outranks those before it: defaults, the agent's own, the client's, the group's, the launcher's, the slot's, and
those of the probe and of PMI.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping

import rdzv.aio
from rdzv.handoff import open_mpi
from rdzv.protocol.tokens import narrowed
from rdzv.session.credentials import Token
from rdzv.session.masking import hide
from rendezvous.agent.plan.agent import JoinOptions

# An outer agent or MPI launcher set these for the agent. They name descriptors and files that the workers do not get.
# The plan sets those of TLS anew.
_OUTER_LAUNCH = re.compile(r"RDZV_(PROBE_.*|SNAPSHOTS)|PMI_FD|HYDI_CONTROL_FD|RDZV_TLS(_CA|_CERT|_KEY|_SERVER_NAME)?")
# Libraries take a process's rank from these, and several workers must not all claim their agent's.
_OUTER_RANK = re.compile(
    r"PMI_(RANK|SIZE|PORT|ID|JOBID|KVS|SPAWNED)|MPI_LOCAL(RANKID|NRANKS)|(OMPI|MV2)_COMM_WORLD_.*"
    r"|PMIX_(RANK|NAMESPACE|ID|SERVER_URI.*)|OMPI_MCA_(ess|ess_base_.*|pmix|orte_(ess_.*|launch|.*_uri))"
)
ACCESS_VARIABLES = ("RDZV_TOKEN", "RDZV_INSECURE")
# PyTorch's own default. torchrun's 1 aborts NCCL before it ends the process, so the program gets undefined data.
NCCL_ERROR_HANDLING = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "3"}
# A standby cannot know these.
GENERATION_VARIABLES = (
    *("RANK", "WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "ROLE_RANK", "ROLE_WORLD_SIZE"),
    *("MASTER_ADDR", "MASTER_PORT", "RDZV_JOB", "RDZV_GENERATION", "TORCHELASTIC_RESTART_COUNT"),
)


def inherited_variables(keeps_rank: bool) -> dict[str, str]:
    """A lone worker may take its agent's rank in an outer MPI job."""
    inherited = dict(os.environ)
    if open_mpi.REFUSE_TO_START.items() <= inherited.items():  # They are from an outer `rdzv run --mpi`.
        inherited = {name: value for name, value in inherited.items() if name not in open_mpi.REFUSE_TO_START}
    patterns = [_OUTER_LAUNCH] if keeps_rank else [_OUTER_LAUNCH, _OUTER_RANK]
    return {name: value for name, value in inherited.items() if not any(each.fullmatch(name) for each in patterns)}


def default_variables(slots: int) -> dict[str, str]:
    defaults = {
        "GLOO_ENABLE_STORE_V2_API": "1",  # gloo then reads its peers' addresses in batches.
        "PYTHONFAULTHANDLER": "1",  # A crash in native code then prints the Python stack.
        **NCCL_ERROR_HANDLING,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
    }
    if slots > 1:  # Each worker would otherwise start a thread for every core.
        defaults["OMP_NUM_THREADS"] = "1"
    return defaults


def client_variables(join: JoinOptions, names: Iterable[str]) -> dict[str, str]:
    """What a bare `rdzv.join()` needs."""
    return {f"RDZV_{name.upper()}": str(value) for name in names if (value := getattr(join, name)) is not None}


def access_variables(token: Token | None, job: str) -> dict[str, str]:
    """What an agent starts gets its job's token only."""
    if token is None:
        return {"RDZV_INSECURE": "1"}
    hide(its_token := narrowed(token.text, job))
    return {"RDZV_TOKEN": its_token}


def with_access(variables: Mapping[str, str], join: JoinOptions) -> dict[str, str]:
    others = {name: value for name, value in variables.items() if name not in ACCESS_VARIABLES}
    return others | access_variables(join.session.token, join.job)


def worker_variables(group: rdzv.aio.Group, slot: int) -> dict[str, str]:
    """As under torchrun, a node is an agent, even where two of them share a host."""
    own = {
        "LOCAL_RANK": slot,
        "LOCAL_WORLD_SIZE": len(group.worker_ranks),
        "GROUP_RANK": group.rank,
        "GROUP_WORLD_SIZE": group.size,
        "RDZV_JOB": group.job,
        "RDZV_GENERATION": group.generation,
    }
    return group.env(slot) | {name: str(value) for name, value in own.items()}


def command_variables(group: rdzv.aio.Group) -> dict[str, str]:
    """For a pod's command: those of its first worker, and the flags with which a bare `torchrun` starts all of them."""
    flags = {
        "PET_NNODES": group.size,
        "PET_NODE_RANK": group.rank,
        "PET_NPROC_PER_NODE": len(group.worker_ranks),
        "PET_MASTER_ADDR": group.master_addr,
        "PET_MASTER_PORT": group.master_port,
        "PET_RDZV_ID": group.job,
    }
    return worker_variables(group, 0) | {name: str(value) for name, value in flags.items()}
