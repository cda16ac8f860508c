"""`rdzv doctor`: checks the way to the server and its limits, in the order in which a client meets each problem."""

from __future__ import annotations

import json
import socket
import sys
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import click

import rdzv
from rdzv import host
from rdzv.blocking.link import Link
from rdzv.protocol.endpoints import Endpoint, is_loopback, parse_endpoints
from rdzv.protocol.messages import NO_JOB
from rdzv.protocol.tokens import is_job_token
from rdzv.session.arguments import DEFAULT_ENDPOINT, given_or_environment
from rdzv.session.credentials import read_token
from rdzv.session.options import SessionOptions, session_options
from rdzv.tls import Tls, chosen_tls
from rendezvous.cli.common import client_options, found_job, tls_flags, told_errors
from rendezvous.cli.finding import Connection
from rendezvous.core.base.limits import RESERVED_DESCRIPTORS
from rendezvous.core.base.wording import counted
from rendezvous.core.views.shapes import ServerView
from rendezvous.exit_codes import NOT_ALLOWED, REFUSED, UNAVAILABLE, USAGE, exit_code
from rendezvous.operations import get_server
from rendezvous.text.terminal import one_line


class Finding(NamedTuple):
    check: str
    text: str
    remedy: str = ""
    exit_code: int = 0

    @property
    def verdict(self) -> str:
        return "failed" if self.exit_code else "warning" if self.remedy else "ok"


class _Reached(NamedTuple):
    own_address: str
    facts: ServerView


class Doctor:
    def __init__(self, job: str | None, token: str | None, insecure: bool, tls: Tls | None, timeout: float) -> None:
        self._job = given_or_environment(job, "RDZV_JOB") or NO_JOB
        self._token, self._insecure = token, insecure
        self._tls = tls  # as the flags give it
        self._timeout = timeout
        self._findings: list[Finding] = []

    def run(self, endpoint: str | None, address: str | None, size: int) -> list[Finding]:
        given = given_or_environment(endpoint, "RDZV_ENDPOINT")
        endpoints = self._check_settings(DEFAULT_ENDPOINT if given is None else given)
        reached = [server for each in endpoints if (server := self._reach(each))]
        if not reached:
            return self._findings
        return [
            # While one server is active, another that is down is only a warning.
            *(each._replace(exit_code=0) if each.exit_code == UNAVAILABLE else each for each in self._findings),
            _check_version(reached[0].facts["version"]),
            _check_address(given_or_environment(address, "RDZV_ADDRESS"), reached[0]),
            *_check_limits(reached[0].facts, size),
        ]

    def _note(self, check: str, text: str, remedy: str = "", code: int = 0) -> None:
        self._findings.append(Finding(check, text, remedy, code))

    def _check_settings(self, endpoint_text: str) -> list[Endpoint]:
        """Returns the endpoints to try, which are none after a mistake."""
        check, remedy = "endpoint", "correct --endpoint, or RDZV_ENDPOINT"
        try:
            endpoints = parse_endpoints(endpoint_text)
            self._note("endpoint", ", ".join(map(str, endpoints)))
            check, remedy = "TLS", "correct the --tls options, or the RDZV_TLS variables"
            self._tls = chosen_tls(self._tls)
            check, remedy = "settings", "correct that option, variable or file"
            self._options(endpoint_text)
        except ValueError as problem:
            self._note(check, str(problem), remedy, USAGE)
            return []
        return endpoints

    def _options(self, endpoint: str) -> SessionOptions:
        tls = self._tls or False
        return session_options(self._job, endpoint, self._token, tls, self._timeout, insecure=self._insecure)

    def _reach(self, endpoint: Endpoint) -> _Reached | None:
        if not (addresses := self._resolve(endpoint)) or not (ends := self._connect(endpoint, addresses)):
            return None
        options = self._options(str(endpoint))
        try:
            with closing(Link(options)) as link:
                facts = link.call(get_server(), None)
        except rdzv.Error as error:
            self._findings.append(self._explain(error, options))
            return None
        is_exposed = options.tls is None and not is_loopback(ends[1])
        remedy = "on a network that you do not trust, start the server with --tls-cert and pass --tls-ca" * is_exposed
        self._note("TLS", "not in use" if options.tls is None else "the server's certificate is trusted", remedy)
        self._note("token", "accepted" if options.token else "the server asks for none")
        return _Reached(ends[0], facts)

    def _resolve(self, endpoint: Endpoint) -> list[host.Address]:
        if addresses := host.literal_address(endpoint):
            self._note("DNS", f"{endpoint.host} needs no look-up")
            return addresses
        found = host.look_up(endpoint)
        if not wait([found], min(self._timeout, 3600)).done:
            trouble = f"got no answer within {self._timeout:g} s"
        elif error := found.exception():
            trouble = f"failed: {error}"
        else:
            self._note("DNS", f"{endpoint.host} is {', '.join(a[0] for _, a in found.result())}")
            return found.result()
        remedy = "check the name and this host's resolver, or use the server's address"
        self._note("DNS", f"the look-up of {endpoint.host} {trouble}", remedy, UNAVAILABLE)
        return []

    def _connect(self, endpoint: Endpoint, addresses: list[host.Address]) -> tuple[str, str] | None:
        """Returns the addresses of both ends."""
        for family, address in addresses:
            try:
                with socket.socket(family) as probe:
                    probe.settimeout(min(self._timeout, 3600))
                    probe.connect(address)
                    ends = host.local_address(probe.getsockname(), address), address[0]
            except OSError as error:
                failure = error
            else:
                self._note("connection", f"{endpoint} accepts it")
                return ends
        remedy = "open the port in the firewalls and network policies on the way, and check that the machine is up"
        if isinstance(failure, ConnectionRefusedError):
            remedy = "start rdzv-server there, on that port, and with --host :: if it is on another machine"
        self._note("connection", f"{endpoint}: {failure.strerror or failure}", remedy, UNAVAILABLE)
        return None

    def _explain(self, error: rdzv.Error, options: SessionOptions) -> Finding:
        text = str(error)
        if isinstance(error, rdzv.AuthError) and "token" in text.lower():
            remedy = "give the server's token, or one from `rdzv token JOB`, in RDZV_TOKEN or --token-file"
            if self._job == NO_JOB and options.token and is_job_token(options.token.text):
                text, remedy = "it is a job's token", "pass --job with the name of that job"
            return Finding("token", text, remedy, NOT_ALLOWED)
        if isinstance(error, rdzv.AuthError):
            remedy = "make the --tls options here agree with those of the server"
            if "RDZV_TLS_SERVER_NAME" in text:
                remedy = "use a name from the server's certificate, in the endpoint or in RDZV_TLS_SERVER_NAME"
            return Finding("TLS", text, remedy, NOT_ALLOWED)
        if isinstance(error, rdzv.InvalidRequest):
            return Finding("version", text, "install the same rdzv here and on the server", REFUSED)
        if "is not active" in text:
            return Finding(
                "server", text, "list every server in the endpoint; if none is active, read their logs", UNAVAILABLE
            )
        return Finding("server", text, "check that this is the server's --port, and read its log", exit_code(error))


def _check_version(version: str) -> Finding:
    if version == rdzv.__version__:
        return Finding("version", f"{version}, here and on the server")
    return Finding("version", f"{rdzv.__version__} here, {version} on the server", "install the same rdzv on both")


def _check_address(given: str | None, reached: _Reached) -> Finding:
    address = reached.own_address if given is None else given.strip("[]")
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
    except (OSError, UnicodeError):
        remedy = "unless it is forwarded here, drop --address and RDZV_ADDRESS, or give one of this host's own"
        return Finding("address", f"{address} is no address of this host", remedy)
    if is_loopback(address) and not reached.facts["loopback_only"]:
        remedy = "if the job has other hosts, reach the server by its outside address, or set RDZV_ADDRESS"
        return Finding("address", f"other hosts could not reach this one at {address}", remedy)
    return Finding("address", f"peers are told to reach this host at {address}")


def _check_limits(facts: ServerView, size: int) -> Iterator[Finding]:
    needed = size + facts["connections"] - 1 + RESERVED_DESCRIPTORS
    text = f"the server may open {facts['descriptors']}, and needs {needed} with {counted(size, 'more client')}"
    if needed > facts["descriptors"]:
        remedy = f"raise its hard limit to {needed} or more: ulimit -Hn, or LimitNOFILE under systemd"
        yield Finding("descriptors", text, remedy, REFUSED)
    else:
        yield Finding("descriptors", text)
    remedy = f"run sysctl net.core.somaxconn={size} on the server, and restart it with no --backlog, for a quick start"
    yield Finding("backlog", f"the server queues {facts['backlog']} connections", remedy * (facts["backlog"] < size))
    if size > facts["max_job_members"]:
        text = f"a job may have {facts['max_job_members']} members"
        yield Finding("size", text, f"start the server with --max-job-members {size}", REFUSED)


@click.command()
@click.option("--job", help="Needed if the token is a job's.  [default: RDZV_JOB]")
@click.option("--size", type=click.IntRange(min=1), metavar="N", default=1, help="Check the limits for N connections.")
@click.option("--address", help="The address that this host would advertise.  [default: RDZV_ADDRESS, else found]")
@client_options(timeout=5)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def doctor(
    job: str | None, token_file: Path | None, insecure: bool, timeout: float, as_json: bool, **checked: Any
) -> None:
    """Check the way from this host to the server, and the server's limits, and say how to mend what is wrong.

    It exits with the code that a job would meet first. A warning alone exits with 0.
    """
    if not timeout:
        raise click.UsageError("--timeout must be above 0")
    with told_errors():
        connection = Connection(checked.pop("endpoint"), token_file, insecure, timeout, tls_flags())
        if job:
            found = found_job(job, connection, looks_only=False, is_for_script=True)
            job, connection = found.job, found.connection
        token = read_token(connection.token_file)
    findings = Doctor(job, token, connection.insecure, connection.tls, timeout).run(connection.endpoint, **checked)
    if as_json:
        rows = [{"check": f.check, "verdict": f.verdict, "text": f.text, "mend": f.remedy} for f in findings]
        click.echo(json.dumps(rows))
    else:
        for finding in findings:
            click.echo(one_line(f"{finding.verdict:8} {finding.check:12} {finding.text}"))
            if finding.remedy:
                click.echo(one_line(f"{'':21} to mend: {finding.remedy}"))
    sys.exit(next((finding.exit_code for finding in findings if finding.exit_code), 0))
