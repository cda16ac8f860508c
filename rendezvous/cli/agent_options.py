"""The options that `rdzv run` and `rdzv sidecar` share."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from typing import Any

import click

from rdzv.session.arguments import parse_seconds
from rendezvous.cli.common import EXISTING_FILE, tls_options
from rendezvous.cli.run_options import node_range

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

UNDERSCORES_TOO: dict[str, Any] = {"token_normalize_func": lambda flag: flag.replace("_", "-")}


def linger_seconds(given: float | None, mpi: bool = False) -> float:
    """A thread may still be writing a checkpoint. But an MPI rank waits for the others, and so would never exit."""
    return given if given is not None else 4 if mpi else 300


def option(flag: str, *names: str, **settings: Any) -> Decorator:
    return click.option(flag, *names, show_default=True, **settings)


def _count(flag: str, least: int, text: str, *names: str, **settings: Any) -> Decorator:
    return option(flag, *names, type=click.IntRange(min=least), metavar="N", help=text, **settings)


def _seconds(flag: str, default: str | None, text: str, *names: str) -> Decorator:
    return option(flag, *names, type=parse_seconds, default=default, metavar="SECONDS", help=text)


def _together(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda decorated, each: each(decorated), reversed(options), command)


gang_options = _together(
    option("--token-file", type=EXISTING_FILE, help="File with the server's secret.  [default: RDZV_TOKEN]"),
    tls_options,
    option("--nnodes", "size", type=node_range, default="1", metavar="N|MIN:MAX", help="Hosts in the job."),
    _count("--max-restarts", 0, "Failures that the whole job survives.", default=3),
    _count("--multiple-of", 1, "Run on a multiple of this many hosts.", default=1),
    _count("--node-rank", 0, "A rank for this host. Needs a fixed --nnodes.", "rank"),
    option("--address", help="Where other hosts reach this one.  [default: its address towards the server]"),
    option("--role", default="default", help="Workers are also numbered within their role."),
    option("--no-probe", is_flag=True, help="Put nothing into Python workers, so their exceptions are not known."),
)

timing_options = _together(
    _seconds("--last-call", "5", "Wait this long for more hosts before starting or growing."),
    _seconds("--join-timeout", "600", "Wait this long for enough hosts.", "timeout"),
    _seconds("--rejoin-timeout", "60", "Keep a live host's seat this long after a failure."),
    _seconds("--stop-timeout", "10", "Time for workers between TERM and KILL."),
    _seconds("--linger-timeout", None, "Time for a Python worker to exit after it has failed.  [default: 300; MPI: 4]"),
    _seconds("--ttl", "15", "A host that is silent this long is dead."),
    _seconds("--reconnect-grace", "1", "A host whose connection is down this long is dead."),
    _seconds("--server-timeout", None, "Give up without a server.  [default: never]"),
    _seconds("--finish-timeout", "300", "Once the workers here have succeeded, wait this long for an absent server."),
)
