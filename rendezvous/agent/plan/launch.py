"""The plan of `rdzv run`."""

from __future__ import annotations

import os
import resource
import signal
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from rdzv.tls import chosen_tls, tls_variables
from rendezvous.agent.plan.agent import AgentPlan, plan_agent
from rendezvous.agent.plan.environment import default_variables, inherited_variables, with_access
from rendezvous.agent.plan.flags import RunFlags
from rendezvous.agent.plan.job_name import choose_names
from rendezvous.agent.plan.meeting import Meeting, choose_meeting
from rendezvous.agent.plan.output import OutputPlan, plan_output
from rendezvous.agent.plan.slots import Slot, plan_slots
from rendezvous.agent.plan.synonyms import is_store_unshared, merge_synonyms
from rendezvous.agent.private_files import guarded_folder

_DESCRIPTORS_MIN = 32
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)


@dataclass(frozen=True, kw_only=True)
class LaunchPlan:
    agent: AgentPlan
    notices: tuple[str, ...]  # of settings that have no effect, or that the user may not expect
    meeting: Meeting
    hints: tuple[str, ...]  # what may explain a long wait for the first generation
    token_file: Path | None
    run_id: str
    slots: tuple[Slot, ...]
    environment: Mapping[str, str]  # the workers' variables that are known before the join
    output: OutputPlan
    temporary_folder: Path
    probes_folder: Path  # for the small files that workers find by their path
    stop_signals: tuple[signal.Signals, ...]
    warm: bool


def plan_launch(flags: RunFlags) -> LaunchPlan:
    """Raises `ValueError` for a mistake, and names the flag or the variable."""
    if 0 <= (descriptors := resource.getrlimit(resource.RLIMIT_NOFILE)[0]) < _DESCRIPTORS_MIN:
        raise ValueError(f"the limit of {descriptors} open files is too low for an agent: raise it with ulimit -n")
    notices: list[str] = []
    say = notices.append
    flags = merge_synonyms(flags, say)
    if flags.warm and flags.no_probe:
        raise ValueError(f"--warm works through the probe, so it cannot go with {flags.sources['no_probe']}")
    if flags.spare and not flags.max_restarts:
        say("without --max-restarts a failure ends the job, so a spare replaces only a host that is told to leave")
    slots, meeting = plan_slots(flags), choose_meeting(flags, say)
    if meeting.style != "static" and "store" not in flags.sources and is_store_unshared():
        flags = replace(flags, store="rank0")
    if meeting.style == "static" and flags.store != "agent" and flags.master_port:
        say(f"the job's server takes {flags.sources['master_port']}, so with this store MASTER_PORT is another port")
    names = choose_names(flags, meeting, say)
    tls = None if meeting.serves == "private" else chosen_tls(flags.tls)  # The variables are meant for another server.
    if flags.tls is not None and tls is None:
        say("the TLS options have no effect: this job has a private server on loopback")
    flags = replace(
        flags, job=names.job, name=names.agent, endpoint=meeting.endpoint, size=meeting.size, rank=meeting.rank
    )
    stop_signals = _STOP_SIGNALS if flags.signals_to_handle is None else flags.signals_to_handle
    environment = {
        **default_variables(flags.slots),
        **inherited_variables(keeps_rank=flags.slots == 1 and not flags.mpi),
        **tls_variables(tls),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(each.name for each in stop_signals),
        "TORCHELASTIC_RUN_ID": names.run_id,
    }
    first_host_serves = meeting.style != "rdzv" or flags.serve
    hints = ["the first host's agent runs the server, so it must have started"] * first_host_serves
    hints += ["with no --rdzv-id, only hosts whose script has the same name meet"] * names.is_scripts
    agent, temporary_folder = plan_agent(flags, tls, say, flags.command, flags.spare), _temporary_folder(flags.log_dir)
    return LaunchPlan(
        agent=agent,
        output=plan_output(flags, say),
        notices=tuple(notices),
        meeting=meeting,
        hints=tuple(hints),
        token_file=flags.token_file,
        run_id=names.run_id,
        slots=slots,
        environment=with_access(environment, agent.join),
        temporary_folder=temporary_folder,
        probes_folder=guarded_folder(temporary_folder),
        stop_signals=stop_signals,
        warm=flags.warm,
    )


def _temporary_folder(log_dir: Path | None) -> Path:
    """A container with a read-only root may have a volume for its logs alone."""
    try:
        return Path(tempfile.gettempdir())
    except OSError:
        if log_dir in (None, Path(os.devnull)):
            raise ValueError("no temporary folder can be written: set TMPDIR, or pass --log-dir") from None
        return Path(str(log_dir)).absolute()
