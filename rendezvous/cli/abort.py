"""`rdzv abort`: ending a job from outside."""

from __future__ import annotations

from typing import Any

import click

from rdzv.session.status_operations import abort_job
from rendezvous.cli.common import client_options, session_on


@click.command()
@click.argument("job")
@click.option("--reason", default="", metavar="TEXT", help="What its members are told.")
@click.option("--drop", is_flag=True, help="End its sessions too, to free all that it holds on the server.")
@client_options(timeout=10)
def abort(job: str, reason: str, drop: bool, **connection: Any) -> None:
    """Close JOB as failed, and free its keys. Its members are told, its agents end their workers, nothing restarts."""
    with session_on(job, **connection, is_operator=True) as link:
        link.call(abort_job(reason, drop=drop), None)
