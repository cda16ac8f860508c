"""`rdzv cordon`, `uncordon`, `restart` and `abort`: an operator's word on where and when a job runs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import click

from rdzv.session.operation import Operation
from rendezvous import operations
from rendezvous.cli.common import check_is_known, client_options, session_on
from rendezvous.terminal import escape_controls

_reason_option = click.option("--reason", default="", metavar="TEXT", help="What the agents are told.")


@click.command()
@click.argument("job")
@click.argument("host")
@_reason_option
@client_options(timeout=10)
def cordon(job: str, host: str, reason: str, **connection: Any) -> None:
    """Give HOST no seat in JOB. If it holds one, a planned restart replaces it."""
    _ask(job, partial(operations.cordon, host, reason), connection)


@click.command()
@click.argument("job")
@click.argument("host")
@client_options(timeout=10)
def uncordon(job: str, host: str, **connection: Any) -> None:
    """Let HOST take a seat in JOB again, whether it was cordoned or benched."""
    _ask(job, partial(operations.uncordon, host), connection)


@click.command()
@click.argument("job")
@_reason_option
@client_options(timeout=10)
def restart(job: str, reason: str, **connection: Any) -> None:
    """Restart JOB's workers. Those that call should_stop first save at one step. It spends no restart."""
    _ask(job, partial(operations.restart_job, reason), connection)


@click.command()
@click.argument("job")
@click.option("--reason", default="", metavar="TEXT", help="What its members are told.")
@click.option("--drop", is_flag=True, help="End its sessions too, to free all that it holds on the server.")
@client_options(timeout=10)
def abort(job: str, reason: str, drop: bool, **connection: Any) -> None:
    """Close JOB as failed, and free its keys. Its members are told, its agents end their workers, nothing restarts."""
    with session_on(job, **connection, is_operator=True) as link:
        link.call(operations.abort_job(reason, drop=drop), None)


def _ask(job: str, operation: Callable[[], Operation[str]], connection: dict[str, Any]) -> None:
    with session_on(job, **connection, is_operator=True) as link:
        check_is_known(link.call(operations.get_summary(), None))
        click.echo(escape_controls(link.call(operation(), None)))
