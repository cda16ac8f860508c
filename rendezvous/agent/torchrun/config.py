"""torchrun's flags and `--rdzv-conf`, as the arguments of a join."""

from __future__ import annotations

import logging
import math
import os
import sys
import traceback
from dataclasses import dataclass, replace
from typing import Any

from torch.distributed.elastic.rendezvous.api import RendezvousParameters

from rdzv.protocol.messages import HANG_WARNING_SECONDS
from rdzv.tls import Tls
from rendezvous.agent.plan import synonyms
from rendezvous.agent.plan.agent import HangTimes, JoinOptions, agreement
from rendezvous.agent.plan.job_name import inherited_name, names_under_launcher

# While one handler's workers run, RDZV_TOKEN holds their token. Another handler in this process needs the real one.
TOKENS_BEHIND: dict[str, str] = {}


def say(text: str) -> None:
    logging.getLogger("rdzv").warning("rdzv: %s", text)


@dataclass(frozen=True)
class Config:
    join: JoinOptions
    store: str
    serves: bool
    is_host: bool
    read_timeout: float
    close_timeout: float
    finish_timeout: float
    hang_times: HangTimes
    with_probe: bool
    peer_port: int


def read_config(parameters: RendezvousParameters) -> Config:
    given = synonyms.read_keys(parameters.config, say)
    serves, store = given.get("serve", False), given.get("store", "rank0" if synonyms.is_store_unshared() else "agent")
    if given.get("is_host") and not serves:
        say("is_host has no effect: no agent hosts the rendezvous without --rdzv-conf serve=1")
    size, command, name = (parameters.min_nodes, parameters.max_nodes), tuple(_workers_command()), None
    job = inherited_name() if parameters.run_id.strip() in ("", "none") else parameters.run_id.strip()
    if job is None:  # torchrun's default id is `none`, under which two jobs on one server would meet.
        job, name = names_under_launcher(size, size == (1, 1), command, "--rdzv-id", say)
    arguments: dict[str, Any] = {
        "job": job,
        "name": name,
        "size": size,
        "endpoint": _endpoint(parameters.endpoint),
        "address": parameters.local_addr or None,
        "slots": _launch_setting("nproc_per_node") or 1,
        "max_restarts": _launch_setting("max_restarts"),
        "command": command,
        "agree_on": agreement(store),
        "stop_timeout": 0,  # torchrun takes an exit with 0 for the job's end, so its workers cannot stop at a step.
    } | synonyms.join_arguments(given)
    if any(files := Tls(*map(given.get, synonyms.TLS_KEYS))):
        arguments["tls"] = files
    hang_times = HangTimes(given.get("hang_warning", HANG_WARNING_SECONDS), given.get("hang_timeout", math.inf))
    if not given.get("probe", True) and (notice := hang_times.notice_without_probe()):
        say(notice)
    if not arguments.get("insecure"):
        arguments.setdefault("token", TOKENS_BEHIND.get(os.environ.get("RDZV_TOKEN", "")))
    join = JoinOptions(**arguments)
    if "RDZV_GENERATION" in os.environ and (token := join.session.token):  # The outer job's variables are about to go.
        join = replace(join, token=token.text)
    return Config(
        join,
        store=store,
        serves=serves and given.get("is_host") is not False,
        is_host=given.get("is_host", False),
        read_timeout=given.get("read_timeout", math.inf),
        close_timeout=given.get("close_timeout", 30),
        finish_timeout=given.get("finish_timeout", 300),
        hang_times=hang_times,
        with_probe=given.get("probe", True),
        peer_port=given.get("peer_port", 0),
    )


def _workers_command() -> list[str]:
    """torchrun does not pass the command to a backend. Its own flags are left out, since hosts may differ in them."""
    main = getattr(sys.modules["__main__"].__spec__, "name", os.path.basename(sys.argv[0]))
    if main in ("torchrun", "torch.distributed.run", "rdzv.handoff.torchrun.__main__"):
        from torch.distributed.run import get_args_parser

        arguments = get_args_parser().parse_args()
    elif main in ("accelerate", "accelerate-launch", "accelerate.commands.launch"):
        from accelerate.commands.launch import launch_command_parser

        arguments = launch_command_parser().parse_args(sys.argv[2 if main == "accelerate" else 1 :])
    else:
        return sys.argv
    return [arguments.training_script, *arguments.training_script_args]


def _launch_setting(name: str) -> int | None:
    """torchrun does not pass its workers or its restarts to a backend either, so they are read from its frame."""
    launches = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name == "launch_agent")
    return next((getattr(frame.f_locals.get("config"), name, None) for frame in launches), None)


def _endpoint(given: str | None) -> str | None:
    """With no --main_process_ip, `accelerate launch` passes the host `None`."""
    endpoint = (given or "").strip()
    return endpoint if endpoint and not endpoint.startswith("None:") else None
