"""Chooses the name of a job when the user gives none.

All that runs under an outer launcher inherits its name, such as Slurm's job and step. If two launches took that name as
it is, they would meet on a shared server, and one would wait as the other's spare and report the other's outcome.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from typing import Any

from rdzv import launchers
from rdzv.session.arguments import given_or_environment

_SUFFIX_LENGTH = 12


def choose_names(
    given: dict[str, Any], command: Sequence[str], has_private_server: bool, say: Callable[[str], None]
) -> dict[str, str]:
    """Returns the argument `job` of the join, and `name` where this agent needs a fixed one."""
    if os.environ.pop("RDZV_GENERATION", None):  # A worker has started this agent, which must not join the outer job.
        os.environ.pop("RDZV_JOB", None)
    if job := given_or_environment(given["job"] or None, "RDZV_JOB"):
        return {"job": job}
    if has_private_server:
        return {"job": "local"}
    outer, step_tasks = launchers.job_name(), os.environ.get("SLURM_STEP_NUM_TASKS")
    if given["size"] == (1, 1) and given["job"] is None:  # An empty --job is a mistake, such as an unset variable.
        if outer is not None and _is_slurm_task() and step_tasks == "1":
            return {"job": outer}
        return {"job": f"{outer or 'local'}-{os.urandom(_SUFFIX_LENGTH // 2).hex()}"}
    if outer is None:
        raise ValueError("the job has no name: give every host the same --job, or set RDZV_JOB")
    if _is_slurm_task():
        return {"job": outer}

    # An outer launcher that starts one task on each host has named this launch, and the hosts' commands may differ.
    rank, size = launchers.rank_and_size() or (0, 1)
    if size > 1:
        say(f"with no --job, the job is {outer!r}, so another launch beside this one must have a --job")
        return {"job": outer, "name": given["name"] or f"task-{rank}"}  # The server refuses a second one of that name.
    if "SLURM_STEP_ID" in os.environ and step_tasks != "1":
        return {"job": outer}
    job = f"{outer}-{hashlib.sha256(json.dumps(command).encode()).hexdigest()[:_SUFFIX_LENGTH]}"
    say(f"with no --job, the job is {job!r}, which only hosts with the very same command will join")
    return {"job": job}


def _is_slurm_task() -> bool:
    """Whether srun started this very process, so that the step holds no other launch."""
    return "SLURM_STEP_ID" in os.environ and os.environ.get("SLURM_TASK_PID") == str(os.getpid())
