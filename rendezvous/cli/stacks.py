"""`rdzv stacks`: where is every worker now?"""

from __future__ import annotations

import json
from typing import Any

import click

from rdzv.session.status_operations import get_stacks, get_status
from rendezvous.cli.common import check_is_known, client_options, session_on
from rendezvous.text.hangs import stack_lines


@click.command()
@click.argument("job")
@client_options(timeout=30)
@click.option("--all", "whole", is_flag=True, help="Show every stack and every frame.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every stack and every frame.")
def stacks(job: str, whole: bool, as_json: bool, **connection: Any) -> None:
    """Show the Python stacks of JOB's workers and their data loaders. Equal ones are merged, the rarest first."""
    with session_on(job, **connection, is_operator=True) as link:
        check_is_known(link.call(get_status("job"), None))
        found = link.call(get_stacks(), None)
    click.echo(json.dumps(found) if as_json else "\n".join(stack_lines(found, whole)))
