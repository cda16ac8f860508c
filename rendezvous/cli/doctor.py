"""`rdzv doctor`: checks the way from this host to the server, and the server's limits."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import click

from rdzv.session.arguments import read_token
from rendezvous.cli.common import client_options, tls_flags, usage_errors
from rendezvous.doctor import Doctor
from rendezvous.text.terminal import one_line


@click.command()
@click.option("--job", help="Needed if the token is a job's.  [default: RDZV_JOB]")
@click.option("--size", type=click.IntRange(min=1), metavar="N", default=1, help="Check the limits for N connections.")
@click.option("--address", help="The address that this host would advertise.  [default: RDZV_ADDRESS, else found]")
@client_options(timeout=5)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def doctor(job: str | None, token_file: Path | None, timeout: float, as_json: bool, **checked: Any) -> None:
    """Check the way from this host to the server, and the server's limits, and say how to mend what is wrong.

    It exits with the code that a job would meet first. A warning alone exits with 0.
    """
    if not timeout:
        raise click.UsageError("--timeout must be above 0")
    with usage_errors():
        token = read_token(token_file)
    findings = Doctor(job, token, tls_flags(), timeout).run(**checked)
    if as_json:
        rows = [{"check": f.check, "verdict": f.verdict, "text": f.text, "mend": f.remedy} for f in findings]
        click.echo(json.dumps(rows))
    else:
        for finding in findings:
            click.echo(one_line(f"{finding.verdict:8} {finding.check:12} {finding.text}"))
            if finding.remedy:
                click.echo(one_line(f"{'':21} to mend: {finding.remedy}"))
    sys.exit(next((finding.exit_code for finding in findings if finding.exit_code), 0))
