"""`rdzv status`: who are we waiting for, and why?"""

from __future__ import annotations

import json
import shutil
import sys
import time
from typing import Any

import click

import rdzv
from rdzv.blocking.link import Link
from rdzv.protocol.messages import NO_JOB
from rdzv.session.status_operations import get_status
from rendezvous.cli.common import client_options, say, session_on
from rendezvous.cli.status_text import View, describe_job, describe_jobs
from rendezvous.core.sessions.access import is_job_token
from rendezvous.exit_codes import UnknownJob

_WATCH_SECONDS = 1.0


@click.command()
@click.argument("job", required=False)
@client_options(timeout=10)
@click.option("--watch", is_flag=True, help="Look again every second, until Ctrl-C.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON: with --watch, one line for each look.")
def status(job: str | None, watch: bool, as_json: bool, **connection: Any) -> None:
    """List the jobs, or say whom JOB is waiting for, who is often late, and why its generations ended."""
    while True:
        with session_on(NO_JOB if job is None else job, **connection, is_operator=True) as link:
            if job is None and is_job_token(link.session.options.token or ""):
                raise click.UsageError("a job's token cannot list the jobs: name the job")
            if not watch:
                click.echo(_status_text(link, job, as_json, must_exist=True))
                return
            _watch(link, job, as_json)


def _watch(link: Link, job: str | None, as_json: bool) -> None:
    """Returns when the server is lost, so that the caller can open a new session."""
    try:
        while True:
            text = _status_text(link, job, as_json, must_exist=False)
            if not as_json and sys.stdout.isatty():
                click.clear()
                text = "\n".join(text.splitlines()[: shutil.get_terminal_size().lines - 1])
            click.echo(text)
            time.sleep(_WATCH_SECONDS)
    except (rdzv.StateLost, rdzv.Unavailable) as error:
        say(str(error))
        time.sleep(_WATCH_SECONDS)


def _status_text(link: Link, job: str | None, as_json: bool, must_exist: bool) -> str:
    if job is None:
        found = _all_jobs(link)
        return json.dumps(found) if as_json else describe_jobs(found["items"])
    found = link.call(get_status("job"), None)
    if must_exist and found["state"] == "unknown":
        raise UnknownJob(f"this server does not know job {found['job']!r}: `rdzv status` lists those that it does")
    return json.dumps(found) if as_json else describe_job(found)


def _all_jobs(link: Link) -> View:
    jobs, offset = {}, 0
    while offset is not None:
        page = link.call(get_status("jobs", offset=offset), None)
        jobs.update({job["job"]: job for job in page["items"]})
        offset = page["next"]
    return {"items": list(jobs.values())}
