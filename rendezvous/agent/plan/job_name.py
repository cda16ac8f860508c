"""Chooses the name of a job when the user gives none.

All that runs under an outer launcher inherits its name, such as Slurm's job and step. If two launches took that name as
it is, they would meet on a shared server, and one would be refused or wait as the other's spare.
"""

from __future__ import annotations

import hashlib
import json
import os
import uuid
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rdzv import launchers
from rdzv.session.arguments import given_or_environment
from rendezvous.agent.plan.flags import RunFlags
from rendezvous.agent.plan.meeting import Meeting

_SUFFIX_LENGTH = 12
_SCRIPT_NAME_LENGTH_MAX = 200


class Names(NamedTuple):
    job: str
    run_id: str  # as torchrun would give it to the workers
    agent: str | None
    is_scripts: bool = False  # whether the job has its script's name


def choose_names(flags: RunFlags, meeting: Meeting, say: Callable[[str], None]) -> Names:
    rdzv_id = None if flags.rdzv_id in ("", "none") else flags.rdzv_id
    is_id_typed = rdzv_id is not None and flags.sources["rdzv_id"].startswith("-")
    if flags.job and is_id_typed and flags.job.strip() != rdzv_id:
        raise ValueError("--job and --rdzv-id are one setting, and differ: drop one")
    if job := (rdzv_id if is_id_typed else (flags.job or "").strip() or inherited_name() or rdzv_id):
        return Names(job, job, flags.name)
    if meeting.serves == "private":
        has_port_0 = (flags.rdzv_endpoint or flags.master_port is not None) and not flags.standalone
        return Names("local", "none" if has_port_0 else str(uuid.uuid4()), flags.name)
    # torchrun calls every job without an id `none`, so two that are sent to one endpoint would mix.
    if meeting.size[1] > 1 and meeting.style in ("static", "c10d"):
        script = os.path.basename(flags.command[0].rstrip("/"))[:_SCRIPT_NAME_LENGTH_MAX].strip()
        return Names(script if script and script.isprintable() else ascii(script), "none", flags.name, is_scripts=True)
    if meeting.size[1] > 1 and flags.master_addr:  # The server is shared, and the master's address is this job's own.
        return Names(":".join(map(str, filter(None, [flags.master_addr, flags.master_port]))), "none", flags.name)
    # An empty --job is a mistake, such as an unset variable.
    is_alone = meeting.size == (1, 1) and flags.job is None and not flags.spare
    job, agent = names_under_launcher(meeting.size, is_alone, flags.command, "--job", say)
    return Names(job, "none" if meeting.style in ("static", "c10d") else job, flags.name or agent)


def inherited_name() -> str | None:
    """An agent that a worker has started must not join the outer job."""
    return None if os.environ.get("RDZV_GENERATION") else given_or_environment(None, "RDZV_JOB")


def names_under_launcher(
    hosts: tuple[int, int], is_alone: bool, command: Sequence[str], flag: str, say: Callable[[str], object]
) -> tuple[str, str | None]:
    """The job's, and the agent's where it needs a fixed one. `flag` is how the user could have named the job."""
    outer, step_tasks = launchers.job_name(), os.environ.get("SLURM_STEP_NUM_TASKS")
    if is_alone:
        if outer is not None and _is_slurm_task() and step_tasks == "1":
            return outer, None
        return f"{outer or 'local'}-{os.urandom(_SUFFIX_LENGTH // 2).hex()}", None
    if outer is None or hosts == (1, 1):
        raise ValueError(f"the job has no name: give every host the same {flag}, or set RDZV_JOB")
    if _is_slurm_task():
        return outer, None

    # An outer launcher that starts one task on each host has named this launch, and the hosts' commands may differ.
    rank, size = launchers.rank_and_size() or (0, 1)
    if size > 1:
        say(f"with no {flag}, the job is {outer!r}, so another launch beside this one must have a {flag}")
        return outer, f"task-{rank}"  # The server refuses a second one of that name.
    if "SLURM_STEP_ID" in os.environ and step_tasks != "1":
        return outer, None
    job = f"{outer}-{hashlib.sha256(json.dumps(command).encode()).hexdigest()[:_SUFFIX_LENGTH]}"
    say(f"with no {flag}, the job is {job!r}, which only hosts with the very same command will join")
    return job, None


def _is_slurm_task() -> bool:
    """Whether srun started this very process, so that the step holds no other launch."""
    return "SLURM_STEP_ID" in os.environ and os.environ.get("SLURM_TASK_PID") == str(os.getpid())
