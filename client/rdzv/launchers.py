"""What the program that started this process has said about it, through the environment."""

from __future__ import annotations

import os
import socket
from contextlib import suppress

from rdzv.protocol.endpoints import is_loopback

# Innermost first. `rdzv run` sets the same pair as torchrun.
_RANK_AND_SIZE = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
)
_ANCESTORS_SEARCHED = 8


def rank_and_size() -> tuple[int, int] | None:
    pairs = list(_RANK_AND_SIZE)
    if _read("SLURM_STEP_ID"):  # A batch script has a rank and a count too, but it is one process.
        pairs += [("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), ("SLURM_PROCID", "SLURM_NTASKS")]
    for rank, size in pairs:
        if _read(rank) and _read(size):
            return _number(rank), _number(size)
    return None


def job_name() -> str | None:
    """A name that all processes of this launch share, and no other launch does."""
    if run_id := _read("TORCHELASTIC_RUN_ID"):
        return torchrun_job_name(run_id, _read("MASTER_ADDR"), _read("MASTER_PORT"))
    if _read("OMPI_COMM_WORLD_RANK") and (namespace := _read("PMIX_NAMESPACE")):
        return f"mpirun-{namespace}"
    if _read("PMI_RANK") and (control_port := _hydra_control_port()):
        return f"mpirun-{control_port}"
    return slurm_job_name()


def torchrun_job_name(run_id: str, master: str, port: int | str) -> str:
    if run_id != "none":
        return f"torchrun-{run_id}"
    return f"torchrun-{socket.gethostname() if is_loopback(master) else master}-{port}"


def slurm_job_name() -> str | None:
    if job_id := _read("SLURM_JOB_ID"):
        step_id = _read("SLURM_STEP_ID")
        return f"slurm-{job_id}.{step_id}" if step_id else f"slurm-{job_id}"
    return None


def agent_generation(job: str) -> int:
    """The generation whose agent started this process, if `job` is that agent's; else 0."""
    return _number("RDZV_GENERATION") if _read("RDZV_GENERATION") and _read("RDZV_JOB") == job else 0


def topology() -> list[str]:
    """Slurm's path from the top switch down to this node, without the node."""
    parts = _read("SLURM_TOPOLOGY_ADDR").split(".")
    levels = _read("SLURM_TOPOLOGY_ADDR_PATTERN").lower().split(".")
    depth = levels.index("node") if "node" in levels else len(parts) - 1  # A node's own name may hold dots.
    return [part for part in parts[:depth] if part]


def _hydra_control_port() -> str | None:
    """MPICH's launcher names its job in no variable, but its proxy on each host is told where mpirun listens."""
    pid = os.getppid()
    with suppress(OSError, ValueError, IndexError):
        for _ in range(_ANCESTORS_SEARCHED):
            with open(f"/proc/{pid}/cmdline", errors="replace") as file:
                arguments = file.read().split("\0")
            if arguments[0].endswith("hydra_pmi_proxy"):
                return arguments[arguments.index("--control-port") + 1]
            with open(f"/proc/{pid}/stat", errors="replace") as file:
                pid = int(file.read().rpartition(")")[2].split()[1])
    return None


def _read(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _number(variable: str) -> int:
    text = _read(variable)
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"the variable {variable} must hold a number, not {text!r}")
    return int(text)
