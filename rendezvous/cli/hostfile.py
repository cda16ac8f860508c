"""`rdzv hostfile`: a job's hosts, for mpirun."""

from __future__ import annotations

import json
import re
from collections import Counter
from typing import Any

import click

from rdzv.protocol.messages import Member
from rendezvous.cli.common import client_options, session_on
from rendezvous.operations import live_members

_LINES = {"openmpi": "{host} slots={slots}", "mpich": "{host}:{slots}"}
_HOST = re.compile(r"\w[\w.%:-]*|::[\w.:]+", re.ASCII)  # Anything else could pass for an option of mpirun or ssh.


@click.command()
@click.argument("job", required=False)
@client_options(timeout=600)
@click.option(
    "--format",
    "dialect",
    type=click.Choice(list(_LINES), case_sensitive=False),
    default="openmpi",
    show_default=True,
    help="Whose mpirun reads it.",
)
@click.option(
    "--slots", type=click.IntRange(min=1), metavar="N", help="Processes on each host.  [default: its workers]"
)
@click.option("--addresses", is_flag=True, help="List the hosts by address, not by name.")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def hostfile(
    job: str | None, dialect: str, slots: int | None, addresses: bool, as_json: bool, **connection: Any
) -> None:
    """Print the hosts of JOB in the order of their ranks, as a hostfile for mpirun.

    It waits until the job has a live generation, and does not join it. JOB defaults to RDZV_JOB.
    """
    with session_on(job, **connection) as link:
        members = link.call(live_members(), None)
    workers: Counter[str] = Counter()
    for member in members:
        workers[_host_of(member, addresses)] += member.slots
    hosts = [{"host": host, "slots": slots or count} for host, count in workers.items()]
    click.echo(json.dumps(hosts) if as_json else "\n".join(_LINES[dialect].format(**host) for host in hosts))


def _host_of(member: Member, by_address: bool) -> str:
    host = member.address if by_address else member.host
    if not _HOST.fullmatch(host):
        advice = "" if by_address else ": try --addresses"
        raise click.ClickException(f"the host {host!r} cannot stand in a hostfile{advice}")
    return host
