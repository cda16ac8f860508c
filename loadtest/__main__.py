"""`python -m loadtest`."""

from __future__ import annotations

import json
from dataclasses import asdict

import click

import rdzv
from loadtest.hosts import CheckFailed, Plan
from loadtest.run import run


@click.command(context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.option("--hosts", type=click.IntRange(min=1), default=4000, help="Each has a connection and a session.")
@click.option("--slots", type=click.IntRange(min=1), default=Plan.slots, help="Workers on each host.")
@click.option("--barriers", type=click.IntRange(min=0), default=Plan.barriers, help="Before the exit barrier.")
@click.option("--endpoint", help="A running server of yours; its token is RDZV_TOKEN.  [default: start one]")
@click.option("--timeout", type=click.FloatRange(min=0), default=Plan.timeout, help="Seconds for each call.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of the table.")
@click.option("--quiet", is_flag=True, help="Show no progress.")
def main(
    hosts: int, slots: int, barriers: int, endpoint: str | None, timeout: float, as_json: bool, quiet: bool
) -> None:
    """Have many hosts join a job, check their ranks, pass barriers and leave through the exit barrier."""
    try:
        report = run(Plan(hosts, slots, barriers, timeout, quiet), endpoint)
    except (rdzv.Error, CheckFailed, ChildProcessError, ValueError) as error:
        raise click.ClickException(str(error)) from None
    click.echo(json.dumps(asdict(report), indent=2) if as_json else report.as_table())


if __name__ == "__main__":
    main(prog_name="python -m loadtest")
