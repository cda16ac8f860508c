"""What srun's variables say of a launch with one agent in each task."""

from __future__ import annotations

import os
import re
import socket

from rdzv.protocol.endpoints import Endpoint
from rdzv.session.arguments import given_or_environment
from rendezvous.agent.plan.devices import output_of

_FIRST_PORT, _PORTS = 20_000, 9000  # below torchrun's ports, and below those that Linux gives to outgoing connections
_PORTS_A_JOB = 61  # so that neighbouring jobs' steps differ
_SCONTROL_SECONDS = 30
# Another launcher's workers, and the commands of an interactive shell, only inherit a task's variables.
_NOT_A_TASK = {"TORCHELASTIC_RUN_ID", "OMPI_COMM_WORLD_RANK", "SLURM_PTY_PORT"}


def task_count() -> int | None:
    """None unless this is one of several tasks of a step."""
    if "SLURM_STEP_ID" not in os.environ or os.environ.keys() & _NOT_A_TASK:
        return None
    count = _number("SLURM_STEP_NUM_TASKS", default="1")
    return count if count > 1 else None


def is_first_node() -> bool:
    """By name. In a heterogeneous step the list is sorted, while the nodes' ids follow the components."""
    if name := given_or_environment(None, "SLURMD_NODENAME"):
        return name == first_node(_text("SLURM_STEP_NODELIST"))
    return _number("SLURM_NODEID") == 0


def endpoint() -> Endpoint:
    port = _FIRST_PORT + (_number("SLURM_JOB_ID") * _PORTS_A_JOB + _number("SLURM_STEP_ID")) % _PORTS
    if _number("SLURM_STEP_NUM_NODES") == 1:
        return Endpoint("127.0.0.1", port)
    return Endpoint(_address_of(first_node(_text("SLURM_STEP_NODELIST"))), port)


def first_node(nodes: str) -> str:
    """`gpu[07-09,12],login1` starts with `gpu07`."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).partition(",")[0]


def _address_of(node: str) -> str:
    """A node's name need not be known to the resolver. Slurm is asked only then, since every agent would ask."""
    try:
        socket.getaddrinfo(node, None)
    except OSError:
        shown = output_of("scontrol", "show", "node", node, timeout=_SCONTROL_SECONDS)
        return found[1] if (found := re.search(r"\bNodeAddr=(\S+)", shown)) else node
    return node


def _text(variable: str, default: str | None = None) -> str:
    if (text := given_or_environment(None, variable) or default) is None:
        raise ValueError(f"the variable {variable} is missing under srun: pass --nnodes and --endpoint")
    return text


def _number(variable: str, default: str | None = None) -> int:
    if not (text := _text(variable, default)).isdecimal():
        raise ValueError(f"the variable {variable} must hold a number, not {text!r}")
    return int(text)
