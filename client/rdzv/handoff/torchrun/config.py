"""torchrun's flags and `--rdzv-conf`, as the arguments of a join."""

from __future__ import annotations

import logging
import math
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.distributed.elastic.rendezvous.api import RendezvousParameters

from rdzv import launchers
from rdzv.agents.join_options import JoinOptions, read_token
from rdzv.session.arguments import parse_seconds
from rdzv.tls import Tls

log = logging.getLogger("rdzv")

_KEEP_ALIVE_INTERVAL, _KEEP_ALIVE_MAX_ATTEMPT = 5.0, 3  # c10d's defaults, whose product is our default ttl


def _store_mode(text: str) -> str:
    if text.lower() not in ("rank0", "relay"):
        raise ValueError(f"{text!r} is not rank0 or relay")
    return text.lower()


def _positive_seconds(text: str) -> float:
    if not (number := parse_seconds(text)):
        raise ValueError("it must be above 0, or 'inf' for no limit")
    return number


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


# Each key of --rdzv-conf: how to read it, and the argument of `join` that it sets, if any.
KEYS: dict[str, tuple[Callable[[str], object], str | None]] = {
    "join_timeout": (parse_seconds, "timeout"),
    "last_call_timeout": (parse_seconds, "last_call"),
    "keep_alive_interval": (parse_seconds, None),
    "keep_alive_max_attempt": (_count, None),
    "read_timeout": (parse_seconds, None),
    "close_timeout": (parse_seconds, None),
    "heartbeat_timeout": (parse_seconds, None),
    "timeout": (str, None),  # torchrun always adds this, and c10d ignores it too
    "is_host": (str, None),
    "store_type": (str, None),
    "store": (_store_mode, None),
    "token_file": (read_token, "token"),
    "tls_ca": (str, None),
    "tls_cert": (str, None),
    "tls_key": (str, None),
    "name": (str, "name"),
    "host": (str, "host"),
    "topology": (str, "topology"),
    "rank": (_count, "rank"),
    "multiple_of": (_count, "multiple_of"),
    "ttl": (parse_seconds, "ttl"),
    "reconnect_grace": (parse_seconds, "reconnect_grace"),
    "rejoin_timeout": (parse_seconds, "rejoin_timeout"),
    "server_timeout": (parse_seconds, "server_timeout"),
    "exit_timeout": (parse_seconds, "exit_timeout"),
    "finish_timeout": (_positive_seconds, None),
}


@dataclass(frozen=True)
class Config:
    join: JoinOptions
    relay: bool
    read_timeout: float
    close_timeout: float
    finish_timeout: float


def read_config(parameters: RendezvousParameters) -> Config:
    given = _read_keys(parameters.config)
    if given.get("is_host", "").lower() in ("1", "true", "t", "yes", "y"):
        log.warning("rdzv: is_host has no effect: no agent hosts the rendezvous, so start rdzv-server at the endpoint")
    store = given.get("store", "rank0")
    arguments = {
        "job": _job(parameters.run_id, parameters.max_nodes),
        "size": (parameters.min_nodes, parameters.max_nodes),
        "endpoint": (parameters.endpoint or "").strip() or None,
        "address": parameters.local_addr or None,
        "ttl": given.get("keep_alive_interval", _KEEP_ALIVE_INTERVAL)
        * given.get("keep_alive_max_attempt", _KEEP_ALIVE_MAX_ATTEMPT),
    }
    arguments |= {argument: value for key, value in given.items() if (argument := KEYS[key][1])}
    if any(files := Tls(*map(given.get, ("tls_ca", "tls_cert", "tls_key")))):
        arguments["tls"] = files
    return Config(
        JoinOptions(arguments, store),
        relay=store == "relay",
        read_timeout=given.get("read_timeout", math.inf),
        close_timeout=given.get("close_timeout", 30),
        finish_timeout=given.get("finish_timeout", 300),
    )


def workers_command() -> list[str]:
    """torchrun does not pass the command to a backend. Its own flags are left out, since hosts may differ in them."""
    main = getattr(sys.modules["__main__"].__spec__, "name", os.path.basename(sys.argv[0]))
    if main not in ("torchrun", "torch.distributed.run", "rdzv.handoff.torchrun.__main__"):
        return sys.argv
    from torch.distributed.run import get_args_parser

    arguments = get_args_parser().parse_args()
    return [arguments.training_script, *arguments.training_script_args]


def _read_keys(config: dict[str, Any]) -> dict[str, Any]:
    given = {}
    for typed, value in config.items():
        key = typed.strip().lower().replace("-", "_")
        if key not in KEYS:
            from difflib import get_close_matches

            advice = "".join(f" (did you mean {match}?)" for match in get_close_matches(key, KEYS, n=1))
            log.warning("rdzv: ignoring the unknown key %r in --rdzv-conf%s", typed, advice)
            continue
        try:
            given[key] = KEYS[key][0](str(value).strip())
        except ValueError as problem:
            raise ValueError(f"--rdzv-conf {key}: {problem}") from None
    return given


def _job(run_id: str, max_nodes: int) -> str:
    """torchrun's default id is `none`, under which two jobs on one server would meet."""
    if run_id.strip() not in ("", "none"):
        return run_id.strip()
    job = launchers.slurm_job_name()
    if max_nodes == 1:  # No other host needs the name, and other launches may share the Slurm job and step.
        return f"{job or 'torchrun'}-{os.urandom(6).hex()}"
    if job is None:
        raise ValueError("the job has no name: give every agent the same --rdzv-id, and no other job that one")
    if os.environ.get("SLURM_TASK_PID") != str(os.getpid()):  # A script has started this agent, and may start others.
        log.warning("rdzv: with no --rdzv-id the job is %r, so another launch beside this one must have an id", job)
    return job
