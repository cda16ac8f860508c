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
from rendezvous.agent.endpoint import Meeting
from rendezvous.agent.options import RunOptions

_SUFFIX_LENGTH = 12


def choose_names(
    options: RunOptions, meeting: Meeting, command: Sequence[str], say: Callable[[str], None]
) -> tuple[dict[str, str], str]:
    """Returns the argument `job` of the join, with `name` where this agent needs a fixed one; and torchrun's run id."""
    if os.environ.pop("RDZV_GENERATION", None):  # A worker has started this agent, which must not join the outer job.
        os.environ.pop("RDZV_JOB", None)
    typed, rdzv_id = options.join_arguments["job"], None if options.rdzv_id in ("", "none") else options.rdzv_id
    is_id_typed = rdzv_id is not None and options.sources["rdzv_id"].startswith("-")
    if typed and is_id_typed and typed.strip() != rdzv_id:
        raise ValueError("--job and --rdzv-id are one setting, and differ: drop one")
    if job := (rdzv_id if is_id_typed else given_or_environment(typed or None, "RDZV_JOB") or rdzv_id):
        return {"job": job}, job
    if meeting.serves == "private":
        return {"job": "local"}, "none" if options.rdzv_endpoint and not options.standalone else "local"
    if meeting.size[1] > 1 and (meeting.style in ("static", "c10d") or options.master_addr):
        return {"job": _name_without_id(options, meeting, say)}, "none"
    names = _name_under_launcher(options.join_arguments | {"size": meeting.size}, command, say)
    return names, "none" if meeting.style in ("static", "c10d") else names["job"]


def _name_without_id(options: RunOptions, meeting: Meeting, say: Callable[[str], None]) -> str:
    """torchrun calls every such job `none`, so two that are sent to one endpoint would mix."""
    if meeting.style == "static":  # Its hosts' arguments often differ. The server refuses a second holder of a rank.
        return f"static-{_checksum(os.path.basename(options.command[0]))}"
    if meeting.style == "rdzv":  # The server is shared, and the master's address is this job's own.
        return f"static-{_checksum([options.master_addr, options.master_port])}"
    job = f"c10d-{_checksum(options.command)}"
    say(f"with no --rdzv-id, the job is {job!r}, which only hosts with the very same command will join")
    return job


def _name_under_launcher(given: dict[str, Any], command: Sequence[str], say: Callable[[str], None]) -> dict[str, str]:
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
    job = f"{outer}-{_checksum(command)}"
    say(f"with no --job, the job is {job!r}, which only hosts with the very same command will join")
    return {"job": job}


def _checksum(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:_SUFFIX_LENGTH]


def _is_slurm_task() -> bool:
    """Whether srun started this very process, so that the step holds no other launch."""
    return "SLURM_STEP_ID" in os.environ and os.environ.get("SLURM_TASK_PID") == str(os.getpid())
