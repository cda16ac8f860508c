"""`rdzv abort`: ending a job from outside."""

from __future__ import annotations

from pathlib import Path

import click

from rdzv.session.status_operations import abort_job
from rendezvous.cli.common import client_options, session_on


@click.command()
@click.argument("job")
@click.option("--reason", default="", metavar="TEXT", help="What its members are told.")
@client_options(timeout=10)
def abort(job: str, reason: str, endpoint: str | None, token_file: Path | None, timeout: float) -> None:
    """Close JOB as failed. Its members are told, its agents end their workers, and nothing restarts."""
    with session_on(job, endpoint, token_file, timeout) as link:
        link.call(abort_job(reason), None)
