"""The plan of a pod's agent, from its flags and the pod's variables."""

from __future__ import annotations

import os
import socket
from dataclasses import dataclass, replace
from pathlib import Path

from rdzv.tls import chosen_tls
from rendezvous.agent.plan.agent import AgentPlan, plan_agent
from rendezvous.agent.plan.flags import SidecarFlags


@dataclass(frozen=True, kw_only=True)
class SidecarPlan:
    agent: AgentPlan
    notices: tuple[str, ...]
    once: bool
    join_at_once: bool
    folder: Path
    http_port: int
    probe_address: str


def plan_sidecar(flags: SidecarFlags) -> SidecarPlan:
    """Raises `ValueError` for a mistake."""
    if flags.mpi and flags.slots > 1:
        raise ValueError("with --mpi a pod's command is one rank, so --nproc-per-node must be 1")
    has_topology = bool((flags.topology or "").strip("/ "))
    rank = _rank_from_index(*flags.size) if flags.rank is None and not has_topology else flags.rank
    notices: list[str] = []
    settled = replace(flags, name=flags.name or socket.gethostname(), rank=rank)
    return SidecarPlan(
        agent=plan_agent(settled, chosen_tls(flags.tls), notices.append),
        notices=tuple(notices),
        once=flags.once,
        join_at_once=flags.join_at_once,
        folder=flags.folder.absolute(),
        http_port=flags.http_port,
        probe_address=(flags.probe_address or "").strip(),
    )


def _rank_from_index(least: int, most: int) -> int | None:
    """Pods whose index is past the size are spares, and take whichever rank becomes free."""
    index = os.environ.get("JOB_COMPLETION_INDEX", "").strip()
    if index and not index.isdecimal():
        raise ValueError(f"JOB_COMPLETION_INDEX must hold a number, not {index!r}")
    return int(index) if index and least == most and int(index) < most else None
