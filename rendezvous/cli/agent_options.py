"""The options that `rdzv run` and `rdzv sidecar` share. Each sets a field in agent/plan/flags.py."""

from __future__ import annotations

from functools import partial
from typing import Any

import click
from click.core import ParameterSource

from rdzv.protocol.messages import RESTARTS_WITHOUT_LIMIT
from rendezvous.agent.plan.agent import parse_hang_seconds
from rendezvous.agent.plan.devices import count_workers
from rendezvous.agent.plan.synonyms import STORES, one_of
from rendezvous.cli.common import Decorator, tls_flags, tls_options, together, token_options
from rendezvous.cli.common import seconds_option as _seconds

UNDERSCORES_TOO: dict[str, Any] = {"token_normalize_func": lambda flag: flag.replace("_", "-")}

option = partial(click.option, show_default=True)


def node_range(text: str) -> tuple[int, int]:
    bounds = [bound.strip() for bound in text.split(":")]
    if len(bounds) > 2 or not all(bound.isdecimal() for bound in bounds):
        raise ValueError(f"{text!r} is not a number of hosts, or MIN:MAX")
    least, most = int(bounds[0]), int(bounds[-1])
    if not 1 <= least <= most:
        raise ValueError(f"{text!r} must have 1 <= MIN <= MAX")
    return least, most


def worker_count(text: str) -> int:
    word = text.strip().lower()
    return int(word) if word.isdecimal() and int(word) else count_workers(word)


def _restart_count(text: str) -> int:
    word = text.strip().lower()
    if not (word.isdecimal() or word in ("inf", "infinity", "unlimited")):
        raise ValueError(f"{text!r} is not a number from 0 up, or 'inf'")
    return min(int(word), RESTARTS_WITHOUT_LIMIT) if word.isdecimal() else RESTARTS_WITHOUT_LIMIT


def _exit_codes(text: str) -> frozenset[int]:
    words = text.replace(",", " ").split()
    if wrong := [word for word in words if not (word.isdecimal() and 0 < int(word) < 256)]:
        raise ValueError(f"{wrong[0]!r} is not an exit code from 1 to 255")
    return frozenset(map(int, words))


def _shell_command(text: str) -> str:
    if not text.strip():
        raise ValueError("the command is empty")
    return text.strip()


def _count(flag: str, least: int, text: str, *names: str, **settings: Any) -> Decorator:
    return option(flag, *names, type=click.IntRange(min=least), metavar="N", help=text, **settings)


def _hang_seconds(flag: str, default: str, text: str) -> Decorator:
    return option(
        flag, type=parse_hang_seconds, default=default, show_default=default != "inf", metavar="TIME", help=text
    )


def store_option(default: str) -> Decorator:
    text = "Who hosts the workers' TCPStore: rank 0, the server through each host's agent, or rank 0's agent."
    return option("--store", type=one_of(*STORES), default=default, metavar="|".join(STORES), help=text)


def with_sources(flags: dict[str, Any]) -> dict[str, Any]:
    """The current command's values, as the arguments of `AgentFlags`."""
    context, sources = click.get_current_context(), {}
    for each in context.command.params:
        source = context.get_parameter_source(str(each.name))
        if source in (ParameterSource.COMMANDLINE, ParameterSource.ENVIRONMENT):
            sources[each.name] = each.opts[0] if source is ParameterSource.COMMANDLINE else each.envvar
    return flags | {"sources": sources, "tls": tls_flags()}


gang_options = together(
    token_options,
    tls_options,
    option("--nnodes", "size", type=node_range, default="1", metavar="N|MIN:MAX", help="Hosts in the job."),
    option(
        "--max-restarts",
        type=_restart_count,
        default="0",
        metavar="N|inf",
        help="Failures after which the whole job starts again. The script must resume from its own checkpoint.",
    ),
    _count("--multiple-of", 1, "Run on a multiple of this many hosts.", default=1),
    _count("--node-rank", 0, "A rank for this host. Needs a fixed --nnodes.", "rank"),
    option("--address", help="Where other hosts reach this one.  [default: its address towards the server]"),
    option(
        "--peer-port",
        type=click.IntRange(0, 65535),
        default=0,
        show_default=False,
        metavar="PORT",
        help="Where other agents reach this one.  [default: any free port]",
    ),
    option("--role", default="default", help="Workers are also numbered within their role."),
    option("--mpi", is_flag=True, help="Run an MPI program with no mpirun: MPICH, or a relative such as Intel MPI."),
    option(
        "--no-probe", is_flag=True, help="Put nothing into Python workers, so their exceptions and hangs are not seen."
    ),
)

recovery_options = together(
    option(
        "--check", type=_shell_command, metavar="COMMAND", help="Take a seat only when this shell command succeeds."
    ),
    _seconds("--check-timeout", None, "The check fails if it takes longer.  [default: 30]"),
    option(
        "--on-event",
        type=_shell_command,
        metavar="COMMAND",
        help="Run this once, with JSON on stdin, when the job fails, hangs, restarts, benches a host or finishes.",
    ),
    _seconds("--on-event-timeout", None, "That command is killed if it takes longer.  [default: 30]"),
    option(
        "--no-bench",
        "bench_hosts",
        flag_value=False,
        default=True,
        show_default=False,
        help="Do not replace a host that keeps failing.",
    ),
    option(
        "--final-exit-codes", type=_exit_codes, metavar="N,N", help="A worker's exit with one fails the job at once."
    ),
    _seconds("--restart-backoff", "0", "Pause when failures come in quick succession. It doubles, up to 8 times this."),
    _seconds("--restart-window", None, "Count only the restarts within this time."),
)

timing_options = together(
    _hang_seconds("--hang-warning", "60", "Report a hang when ranks wait and nothing has moved for this long."),
    _hang_seconds("--hang-timeout", "inf", "Restart the job when a hang has lasted this long.  [default: never]"),
    _seconds("--last-call", "5", "Wait this long for more hosts before starting or growing."),
    _seconds("--join-timeout", "600", "Wait this long for enough hosts.", "timeout"),
    _seconds("--rejoin-timeout", "60", "Keep a live host's seat this long after a failure."),
    _seconds("--stop-timeout", None, "Time between TERM and KILL, and to stop at an agreed step.  [default: 30, 10m]"),
    _seconds("--linger-timeout", None, "Time for a Python worker to exit after it has failed.  [default: 300; MPI: 4]"),
    _seconds("--ttl", "15", "A host that is silent this long is dead.", envvar="RDZV_TTL"),
    _seconds(
        "--reconnect-grace", "1", "A host whose connection is down this long is dead.", envvar="RDZV_RECONNECT_GRACE"
    ),
    _seconds("--server-timeout", None, "Give up without a server.  [default: never]"),
    _seconds("--finish-timeout", "300", "Once the workers here have succeeded, wait this long for an absent server."),
)
