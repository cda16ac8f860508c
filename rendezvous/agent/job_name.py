"""The name of a job that nobody has named.

An outer launcher's name, such as Slurm's job and step, is inherited by all that runs beneath it. Two launches that took
it as it is would meet on a shared server, and one would wait as the other's spare and report its outcome.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Sequence

from rdzv import launchers

_SUFFIX_LENGTH = 12


def for_one_host() -> str:
    """No other agent needs to arrive at it."""
    outer = launchers.job_name()
    if outer is not None and _is_slurm_task() and os.environ.get("SLURM_STEP_NUM_TASKS") == "1":
        return outer
    return f"{outer or 'local'}-{os.urandom(_SUFFIX_LENGTH // 2).hex()}"


def for_several_hosts(command: Sequence[str]) -> str | None:
    """A launcher that starts one task for each host has named this launch. The hosts' commands may then differ."""
    outer = launchers.job_name()
    if outer is None or _is_slurm_task() or _is_one_of_several_tasks():
        return outer
    return f"{outer}-{hashlib.sha256(json.dumps(command).encode()).hexdigest()[:_SUFFIX_LENGTH]}"


def member_name() -> str | None:
    """With the launcher's name for the job, this one makes a second launch in the same task fail, and not merge."""
    place = launchers.rank_and_size()
    return f"task-{place[0]}" if place is not None and place[1] > 1 and not _is_slurm_task() else None


def _is_one_of_several_tasks() -> bool:
    if "SLURM_STEP_ID" in os.environ and os.environ.get("SLURM_STEP_NUM_TASKS") != "1":
        return True
    return member_name() is not None


def _is_slurm_task() -> bool:
    """srun has started this very process, so the step is this launch and no other."""
    return "SLURM_STEP_ID" in os.environ and os.environ.get("SLURM_TASK_PID") == str(os.getpid())
