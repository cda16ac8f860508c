"""Starts jobs on a server, and reads their status."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from contextlib import closing

from loadtest.hosts import CheckFailed
from rdzv.blocking.link import Link
from rdzv.session.calls import Operation, T
from rdzv.session.options import session_options
from rendezvous.operations import get_summary

_PATIENCE_SECONDS, _POLL_SECONDS = 120, 0.1


def agent_command(endpoint: str, *arguments: str) -> tuple[str, list[str]]:
    """A new job's name, and the command that runs it."""
    job = f"job-{os.urandom(4).hex()}"
    return job, [
        sys.executable,
        "-m",
        "rendezvous.cli.main",
        "run",
        f"--job={job}",
        f"--endpoint={endpoint}",
        "--prefix",
        *arguments,
    ]


def status_of(endpoint: str, job: str, view: Callable[[], Operation[T]]) -> T:
    with closing(Link(session_options(job, endpoint, None, False, _PATIENCE_SECONDS))) as link:
        return link.call(view(), None)


def wait_for_hang(endpoint: str, job: str, suspect: int) -> None:
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    while (hang := status_of(endpoint, job, get_summary)["hang"]) is None and time.monotonic() < give_up_at:
        time.sleep(_POLL_SECONDS)
    if hang is None or [each["rank"] for each in hang["suspects"]] != [suspect]:
        raise CheckFailed(f"rank {suspect} hangs the job, but the status has {hang}")
