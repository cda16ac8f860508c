"""`rdzv token`: a token that opens one job."""

from __future__ import annotations

import json
import math
import time
from pathlib import Path

import click

from rdzv.protocol.operations import OPERATIONS
from rdzv.session.arguments import parse_seconds, read_token
from rendezvous.cli.common import EXISTING_FILE, usage_errors
from rendezvous.core.sessions.access import is_job_token, job_token

_LIFETIME_SECONDS_MAX = 10**14  # longer is for ever


def _lifetime(text: str) -> float:
    if not (seconds := parse_seconds(text)):
        raise ValueError(f"{text!r} is not a time above 0")
    return seconds


@click.command()
@click.argument("job")
@click.option("--token-file", type=EXISTING_FILE, help="File with the server's token.  [default: RDZV_TOKEN]")
@click.option(
    "--expires", type=_lifetime, default="inf", metavar="TIME", help="Such as 30m, 12h or 7d.  [default: never]"
)
@click.option("--json", "as_json", is_flag=True, help="Print the job, the token and its expiry in Unix seconds.")
def token(job: str, token_file: Path | None, expires: float, as_json: bool) -> None:
    """Print a token that opens JOB and no other. It is derived from the server's token, with no call to the server."""
    with usage_errors():
        server_token = read_token(token_file)
    job, rule = job.strip(), OPERATIONS["hello"]["job"]
    if not rule.accepts(job):
        raise click.UsageError(f"JOB must be {rule.expected}")
    if server_token is None:
        raise click.UsageError("this needs the server's token: pass --token-file, or set RDZV_TOKEN")
    if is_job_token(server_token):
        raise click.UsageError("this needs the server's token, and was given a job's")
    expiry = None if expires > _LIFETIME_SECONDS_MAX else math.ceil(time.time() + expires)
    derived = job_token(server_token, job, expiry or 0)
    click.echo(json.dumps({"job": job, "token": derived, "expiry": expiry}) if as_json else derived)
