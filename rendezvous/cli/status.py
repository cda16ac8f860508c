"""`rdzv status`, `stacks` and `hostfile`: who are we waiting for, and where is every worker now?"""

from __future__ import annotations

import json
import re
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import Any

import click

import rdzv
from rdzv.blocking.link import Link
from rdzv.protocol.messages import NO_JOB, Member
from rdzv.protocol.tokens import is_job_token
from rendezvous.cli.common import (
    check_is_known,
    client_options,
    connection_from,
    found_job,
    say,
    session_on,
    told_errors,
)
from rendezvous.cli.finding import Connection, own_jobs
from rendezvous.cli.viewer import Viewer
from rendezvous.exit_codes import UnknownJob
from rendezvous.operations import fetch_jobs, fetch_now, get_stacks, get_summary, live_members
from rendezvous.text.hangs import stack_lines
from rendezvous.text.status import describe_job, describe_jobs, describe_own_jobs

_WATCH_SECONDS = 1.0
_LINES = {"openmpi": "{host} slots={slots}", "mpich": "{host}:{slots}"}
_HOST = re.compile(r"\w[\w.%:-]*|::[\w.:]+", re.ASCII)  # Anything else could pass for an option of mpirun or ssh.


@click.command()
@click.argument("job", required=False)
@client_options(timeout=10)
@click.option("--watch", is_flag=True, help="Look again every second, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON: with --watch, one line for each look.")
@click.option("--all", "whole", is_flag=True, help="Show every member, generation, host, traceback and stack.")
def status(job: str | None, watch: bool, whole: bool, as_json: bool, **connection: Any) -> None:
    """List your jobs, or say whether JOB is hung, whom it waits for, and how each of its generations went.

    JOB is a name, the start of one, or a folder of --log-dir. With --endpoint, the jobs are that server's.
    """
    if job is None and whole:
        raise click.UsageError("--all is for one job: name it")
    look = partial(_list_jobs, as_json) if job is None else partial(_describe, job, whole, as_json, watch)
    with told_errors():
        looks = partial(look, connection_from(connection))
        if watch:
            _watch(looks, clears=not as_json and sys.stdout.isatty())
        with closing(looks()) as texts:
            click.echo(next(texts))


@click.command()
@click.argument("job")
@client_options(timeout=30)
@click.option("--all", "whole", is_flag=True, help="Show every stack and every frame.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every stack and every frame.")
def stacks(job: str, whole: bool, as_json: bool, **connection: Any) -> None:
    """Show the Python stacks of JOB's workers and their data loaders. Equal ones are merged, the rarest first."""
    with session_on(job, **connection, is_operator=True, looks_only=True) as link:
        check_is_known(link.call(get_summary(), None))
        found = link.call(get_stacks(), None)
    click.echo(json.dumps(found) if as_json else "\n".join(stack_lines(found, whole)))


def _watch(looks: Callable[[], Generator[str, None, None]], clears: bool) -> None:
    """It outlasts a server that is lost, and waits for a job that has not begun."""
    said = ""
    while True:
        try:
            with closing(looks()) as texts:
                for text in texts:
                    if clears:
                        click.clear()
                    click.echo("\n".join(text.splitlines()[: shutil.get_terminal_size().lines - 1]) if clears else text)
                    time.sleep(_WATCH_SECONDS)
        except (rdzv.StateLost, rdzv.Unavailable, UnknownJob) as error:
            if said != (said := str(error)):
                say(said)
            time.sleep(_WATCH_SECONDS)


def _list_jobs(as_json: bool, connection: Connection) -> Generator[str, None, None]:
    while not connection.has_endpoint:
        own = own_jobs(connection)
        yield json.dumps({"items": [each for _, each in own]}) if as_json else describe_own_jobs(own)
    options = connection.options(NO_JOB)._replace(on_wait=say)
    if options.token and is_job_token(options.token.text):
        raise click.UsageError("a job's token cannot list the jobs: name the job")
    with closing(Link(options)) as link:
        while True:
            jobs = fetch_now(partial(link.call, timeout=None), fetch_jobs)
            yield json.dumps({"items": jobs}) if as_json else describe_jobs(jobs)


def _describe(
    job: str, whole: bool, as_json: bool, is_watching: bool, connection: Connection
) -> Generator[str, None, None]:
    """It ends if the job must be found anew."""
    with closing(Viewer(found_job(job, connection, looks_only=True), say)) as viewer:
        while True:
            found = viewer.job(whole or as_json)
            if not is_watching:
                check_is_known(found)
            if notice := viewer.notice:
                say(notice)
            yield json.dumps(found) if as_json else describe_job(found, whole)
            if viewer.link is None or (viewer.entry is not None and not viewer.link.session.is_connected):
                return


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
