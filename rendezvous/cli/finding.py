"""Finds a job by the name that a user has typed, when no endpoint says where it is."""

from __future__ import annotations

import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast

import rdzv
from rdzv.blocking.link import Link
from rdzv.protocol.endpoints import parse_endpoints
from rdzv.protocol.messages import NO_JOB
from rdzv.session.arguments import DEFAULT_ENDPOINT, given_or_environment
from rdzv.session.credentials import read_token
from rdzv.session.options import SessionOptions, session_options
from rdzv.tls import Tls, chosen_tls
from rendezvous import operations, saved_jobs
from rendezvous.core.views.shapes import Summary
from rendezvous.exit_codes import UnknownJob
from rendezvous.saved_jobs import Entry

LOOK_SECONDS = 2.0  # for a server that the user has not named
_CHOICES_SHOWN, _THREADS_MAX = 10, 32


@dataclass(frozen=True)
class Connection:
    """As the flags give it."""

    endpoint: str | None
    token_file: Path | None
    insecure: bool
    timeout: float
    tls: Tls | None

    @property
    def has_endpoint(self) -> bool:
        return given_or_environment(self.endpoint, "RDZV_ENDPOINT") is not None

    def options(self, job: str | None, is_operator: bool = True) -> SessionOptions:
        token, tls = read_token(self.token_file), chosen_tls(self.tls) or False
        options = session_options(job, self.endpoint, token, tls, self.timeout, insecure=self.insecure)
        return options._replace(is_operator=is_operator)

    def to(self, entry: Entry) -> Connection:
        """The flags still outrank what the job's agent has noted."""
        if (place := entry.place) is None:
            return self
        has_access, file = self.token_file or self.insecure, place.token_file and Path(place.token_file)
        access = self if has_access else replace(self, token_file=file or None, insecure=place.insecure)
        return replace(access, endpoint=place.endpoint, tls=self.tls or (Tls(*place.tls) if place.tls else None))


@dataclass(frozen=True)
class Found:
    job: str
    connection: Connection
    entry: Entry | None = None

    @property
    def is_on_other_loopback(self) -> bool:
        place = None if self.entry is None else self.entry.place
        return place is not None and place.is_loopback and place.host != socket.gethostname()

    def why_out_of_reach(self) -> str | None:
        """Of the server of an entry, as far as that shows at once."""
        if self.entry is None:
            return None
        place = self.entry.place
        if place is None:
            return "that is a log folder: give the job's name"
        if place.is_in_agent and self.entry.stamp["is_final"]:
            return f"it has {self.entry.job['state']}, and its server has gone with it"
        if self.is_on_other_loopback:
            return f"its server listens only on {place.host} itself, so run this command there"
        return None if _is_listening(place.endpoint) else f"its server at {place.endpoint} does not answer"


def find(typed: str, connection: Connection, *, looks_only: bool, is_for_script: bool = False) -> Found:
    """Raises `UnknownJob`, or `ValueError` if several fit.

    A script's job need not exist yet, so it is never taken for one that has ended. With an endpoint, a prefix counts
    only for a command that `looks_only`, since scripts abort a name that may not be in use.
    """
    typed = typed.strip()
    entries = [] if connection.has_endpoint else saved_jobs.entries()
    entries = [each for each in entries if each.is_live or not is_for_script]
    exact = [each for each in entries if typed in (each.job["job"], each.id, _full_name(each))]
    if any(each.is_live for each in exact):
        return _one_of(typed, exact, connection)
    if looks_only and not exact and ("/" in typed or not connection.has_endpoint) and (entry := _log_folder(typed)):
        return Found(entry.job["job"], connection, entry)
    has_server = connection.has_endpoint or _is_listening(DEFAULT_ENDPOINT)
    if has_server and (is_for_script or (connection.has_endpoint and not looks_only)):
        return Found(typed, connection)
    if has_server and _is_known(typed, connection):
        return Found(typed, connection)
    if exact:
        return _one_of(typed, exact, connection)
    fitting = [each for each in entries if typed and _full_name(each).startswith(typed)]
    fitting = [each for each in fitting if each.is_live] or fitting
    on_server = {each["job"] for each in (_jobs_on(connection) if has_server and typed else ())}
    names = {each.job["job"] for each in fitting} | {each for each in on_server if each.startswith(typed)}
    if len(names) > 1:
        raise ValueError(f"{typed!r} could be any of these jobs: {', '.join(sorted(names)[:_CHOICES_SHOWN])}")
    if fitting:
        return _one_of(typed, fitting, connection)
    if names or has_server or is_for_script:
        return Found(names.pop() if names else typed, connection)
    if looks_only and typed and Path(typed).is_dir():
        raise UnknownJob(f"the folder {typed} has no record of a job: node rank 0 writes one, once the job has started")
    raise UnknownJob(
        f"you have no job {typed!r} here, and no server runs at {DEFAULT_ENDPOINT}: `rdzv status` lists your jobs, "
        "and for one on other hosts pass --endpoint"
    )


def own_jobs(connection: Connection) -> list[tuple[str, Summary]]:
    """Those that run first, and each with a name that finds it. A server at the default endpoint adds its own."""
    entries = saved_jobs.entries()
    with ThreadPoolExecutor(_THREADS_MAX) as threads:
        on_default = threads.submit(lambda: _jobs_on(connection) if _is_listening(DEFAULT_ENDPOINT) else [])
        entries = list(threads.map(lambda each: _up_to_date(each, connection), entries))
    entries.sort(key=lambda each: not each.is_live)
    jobs = []
    for entry in entries:
        namesakes = [each for each in entries if each.job["job"] == entry.job["job"]]
        is_meant = entry is namesakes[0] and sum(each.is_live for each in namesakes) <= 1
        jobs.append((entry.job["job"] if is_meant else _full_name(entry), cast(Summary, {**entry.job, "id": entry.id})))
    listed = {(each.job["job"], None if each.is_live else each.job["started_at"]) for each in entries}
    others = (
        each for each in on_default.result() if not {(each["job"], None), (each["job"], each["started_at"])} & listed
    )
    return jobs + [(each["job"], each) for each in others]


def is_same_launch(entry: Entry, job: Summary) -> bool:
    if entry.stamp["state"] == "forming":
        return job["state"] not in ("unknown", "idle")
    return job["state"] != "unknown" and job["started_at"] == entry.job["started_at"]


def _full_name(entry: Entry) -> str:
    return f"{entry.job['job']}@{entry.id}"


def _script_of(entry: Entry) -> str:
    return entry.job["about"]["script"] if entry.job["about"] else "no script"


def _one_of(typed: str, entries: Sequence[Entry], connection: Connection) -> Found:
    """The one that runs, or else the latest."""
    live = [each for each in entries if each.is_live]
    if len({(each.job["job"], each.place and each.place[:2]) for each in live}) > 1:
        choices = (f"{_full_name(each)} ({_script_of(each)})" for each in live[:_CHOICES_SHOWN])
        raise ValueError(f"{typed!r} could be any of these jobs: {', '.join(choices)}")
    entry = (live or entries)[0]
    return Found(entry.job["job"], connection.to(entry), entry)


def _log_folder(typed: str) -> Entry | None:
    try:
        return saved_jobs.read_log_folder(Path(typed).expanduser()) if typed else None
    except (OSError, ValueError, RuntimeError) as error:
        raise ValueError(f"cannot read the record in {typed}: {error}") from None


def _is_listening(endpoints: str) -> bool:
    """A client would keep trying until its time is up."""
    for endpoint in parse_endpoints(endpoints):
        with suppress(OSError), socket.create_connection(endpoint, LOOK_SECONDS / 2):
            return True
    return False


def _patience(connection: Connection) -> float | None:
    return None if connection.has_endpoint else min(LOOK_SECONDS, connection.timeout)


def _is_known(job: str, connection: Connection) -> bool:
    """What a named server refuses is left for the command to meet, and to tell."""
    try:
        with closing(Link(connection.options(job))) as link:
            overview = link.call(operations.get_overview(), min(LOOK_SECONDS, connection.timeout))
            return overview["state"] != "unknown"
    except (rdzv.Error, ValueError):
        return connection.has_endpoint


def _jobs_on(connection: Connection) -> list[Summary]:
    with suppress(rdzv.Error, ValueError), closing(Link(connection.options(NO_JOB))) as link:
        return operations.fetch_now(
            lambda operation: link.call(operation, _patience(connection)), operations.fetch_jobs
        )
    return []


def _up_to_date(entry: Entry, connection: Connection) -> Entry:
    found = Found(entry.job["job"], connection.to(entry), entry)
    is_over = entry.stamp["is_final"] or (not entry.is_live and entry.place is not None and entry.place.is_in_agent)
    if not is_over and found.why_out_of_reach() is None:
        with suppress(rdzv.Error, ValueError), closing(Link(found.connection.options(found.job))) as link:
            if is_same_launch(entry, job := link.call(operations.get_summary(), LOOK_SECONDS / 2)):
                return entry._replace(job={**job, "about": job["about"] or entry.job["about"]})
    return entry
