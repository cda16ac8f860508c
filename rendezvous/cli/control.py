"""`rdzv cordon`, `uncordon`, `restart`, `abort` and `token`: an operator's word on a job."""

from __future__ import annotations

import json
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click

from rdzv.protocol.messages import NO_JOB
from rdzv.protocol.operations import OPERATIONS
from rdzv.protocol.tokens import is_job_token, job_token
from rdzv.session.arguments import parse_seconds
from rdzv.session.calls import Operation
from rdzv.session.credentials import default_token, read_token
from rendezvous import operations
from rendezvous.cli.common import EXISTING_FILE, check_is_known, client_options, session_on, usage_errors
from rendezvous.text.terminal import escape_controls

_reason_option = click.option("--reason", default="", metavar="TEXT", help="What the agents are told.")
_LIFETIME_SECONDS_MAX = 10**14  # longer is for ever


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
    click.echo("the job is aborted" + ", and all that it held is freed" * drop)


def _ask(job: str, operation: Callable[[], Operation[str]], connection: dict[str, Any]) -> None:
    with session_on(job, **connection, is_operator=True) as link:
        check_is_known(link.call(operations.get_summary(), None))
        click.echo(escape_controls(link.call(operation(), None)))


def _lifetime(text: str) -> float:
    if not (seconds := parse_seconds(text)):
        raise ValueError(f"{text!r} is not a time above 0")
    return seconds


@click.command()
@click.argument("job")
@click.option("--token-file", type=EXISTING_FILE, help="The server's token.  [default: RDZV_TOKEN, else your own]")
@click.option(
    "--expires", type=_lifetime, default="inf", metavar="TIME", help="Such as 30m, 12h or 7d.  [default: never]"
)
@click.option("--json", "as_json", is_flag=True, help="Print the job, the token and its expiry in Unix seconds.")
def token(job: str, token_file: Path | None, expires: float, as_json: bool) -> None:
    """Print a token that opens JOB and no other. It is derived from the server's token, with no call to the server."""
    with usage_errors():
        server_token = read_token(token_file) or default_token(NO_JOB).text
    job, rule = job.strip(), OPERATIONS["hello"]["job"]
    if not rule.accepts(job):
        raise click.UsageError(f"JOB must be {rule.expected}")
    if is_job_token(server_token):
        raise click.UsageError("this needs the server's token, and was given a job's")
    expiry = None if expires > _LIFETIME_SECONDS_MAX else math.ceil(time.time() + expires)
    derived = job_token(server_token, job, expiry or 0)
    click.echo(json.dumps({"job": job, "token": derived, "expiry": expiry}) if as_json else derived)
