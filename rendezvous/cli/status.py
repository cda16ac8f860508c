"""`rdzv status`, `stacks` and `hostfile`: who are we waiting for, and where is every worker now?"""

from __future__ import annotations

import json
import re
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, cast

import click

import rdzv
from rdzv.blocking.link import Link
from rdzv.protocol.messages import NO_JOB, Member
from rdzv.protocol.tokens import is_job_token
from rdzv.session.calls import Operation, T
from rendezvous.cli.common import check_is_known, client_options, say, session_on
from rendezvous.operations import Ask, fetch_job, fetch_jobs, get_stacks, get_summary, live_members
from rendezvous.text.hangs import stack_lines
from rendezvous.text.status import describe_job, describe_jobs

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
    """List the jobs, or say whether JOB is hung, whom it waits for, and how each of its generations went."""
    while True:
        with session_on(NO_JOB if job is None else job, **connection, is_operator=True) as link:
            if job is None and (token := link.session.options.token) and is_job_token(token.text):
                raise click.UsageError("a job's token cannot list the jobs: name the job")
            if job is None and whole:
                raise click.UsageError("--all is for one job: name it")
            if not watch:
                click.echo(_status_text(link, job, as_json, whole, must_exist=True))
                return
            _watch(link, job, as_json, whole)


@click.command()
@click.argument("job")
@client_options(timeout=30)
@click.option("--all", "whole", is_flag=True, help="Show every stack and every frame.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON, with every stack and every frame.")
def stacks(job: str, whole: bool, as_json: bool, **connection: Any) -> None:
    """Show the Python stacks of JOB's workers and their data loaders. Equal ones are merged, the rarest first."""
    with session_on(job, **connection, is_operator=True) as link:
        check_is_known(link.call(get_summary(), None))
        found = link.call(get_stacks(), None)
    click.echo(json.dumps(found) if as_json else "\n".join(stack_lines(found, whole)))


def _watch(link: Link, job: str | None, as_json: bool, whole: bool) -> None:
    """Returns when the server is lost, so that the caller can open a new session."""
    try:
        while True:
            text = _status_text(link, job, as_json, whole, must_exist=False)
            if not as_json and sys.stdout.isatty():
                click.clear()
                text = "\n".join(text.splitlines()[: shutil.get_terminal_size().lines - 1])
            click.echo(text)
            time.sleep(_WATCH_SECONDS)
    except (rdzv.StateLost, rdzv.Unavailable) as error:
        say(str(error))
        time.sleep(_WATCH_SECONDS)


def _status_text(link: Link, job: str | None, as_json: bool, whole: bool, must_exist: bool) -> str:
    if job is None:
        jobs = _fetch(link, fetch_jobs)
        return json.dumps({"items": jobs}) if as_json else describe_jobs(jobs)
    found = _fetch(link, partial(fetch_job, whole=whole or as_json))
    if must_exist:
        check_is_known(found)
    return json.dumps(found) if as_json else describe_job(found, whole)


def _fetch(link: Link, fetch: Callable[[Ask], Coroutine[None, None, T]]) -> T:
    """The link blocks, so the coroutine never pauses and needs no event loop."""

    async def ask(operation: Operation[T]) -> T:
        return link.call(operation, None)

    try:
        fetch(ask).send(None)
    except StopIteration as done:
        return cast(T, done.value)
    raise AssertionError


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
