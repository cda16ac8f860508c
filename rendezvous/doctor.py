"""The checks of `rdzv doctor`, in the order in which a client would meet each trouble."""

from __future__ import annotations

import socket
from collections.abc import Iterator
from concurrent.futures import wait
from typing import Any, NamedTuple

import rdzv
from rdzv import host
from rdzv.blocking.link import Link
from rdzv.protocol.endpoints import Endpoint, is_loopback, parse_endpoints
from rdzv.protocol.messages import NO_JOB
from rdzv.session.options import session_options
from rdzv.session.status_operations import get_status
from rdzv.tls import read_tls
from rendezvous.core.access import is_job_token
from rendezvous.core.limits import RESERVED_DESCRIPTORS
from rendezvous.core.wording import counted
from rendezvous.exit_codes import NOT_ALLOWED, REFUSED, UNAVAILABLE, USAGE, exit_code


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
    facts: dict[str, Any]


class Doctor:
    def __init__(self, job: str, token: str | None, timeout: float) -> None:
        self._job = job
        self._token = token
        self._timeout = timeout

    def run(self, endpoint_text: str, address: str | None, size: int) -> Iterator[Finding]:
        try:
            endpoints = parse_endpoints(endpoint_text)
        except ValueError as problem:
            yield Finding("endpoint", str(problem), "correct --endpoint, or RDZV_ENDPOINT", USAGE)
            return
        yield Finding("endpoint", ", ".join(map(str, endpoints)))
        try:
            uses_tls = read_tls(None) is not None
        except ValueError as problem:
            yield Finding("TLS", str(problem), "correct the --tls options, or the RDZV_TLS variables", USAGE)
            return
        try:
            session_options(self._job, endpoint_text, self._token, None, self._timeout)
        except ValueError as problem:
            yield Finding("settings", str(problem), "correct that option, or its RDZV_ variable", USAGE)
            return

        findings: list[Finding] = []
        reached = [self._reach(endpoint, uses_tls, findings) for endpoint in endpoints]
        active = next(filter(None, reached), None)
        for finding in findings:  # While one server is active, another that is down is only a warning.
            yield finding._replace(exit_code=0) if active and finding.exit_code == UNAVAILABLE else finding
        if active is not None:
            yield _check_version(active.facts["version"])
            yield _check_address(address, active)
            yield from _check_limits(active.facts, size)

    def _reach(self, endpoint: Endpoint, uses_tls: bool, findings: list[Finding]) -> _Reached | None:
        if not (addresses := self._resolve(endpoint, findings)):
            return None
        if (ends := self._connect(endpoint, addresses, findings)) is None:
            return None
        if (facts := self._ask_server(endpoint, findings)) is None:
            return None
        is_exposed = not uses_tls and not is_loopback(ends[1])
        remedy = "on a network that you do not trust, start the server with --tls-cert and pass --tls-ca" * is_exposed
        findings.append(Finding("TLS", "the server's certificate is trusted" if uses_tls else "not in use", remedy))
        findings.append(Finding("token", "accepted" if facts["needs_token"] else "the server asks for none"))
        return _Reached(ends[0], facts)

    def _resolve(self, endpoint: Endpoint, findings: list[Finding]) -> list[host.Address]:
        if addresses := host.literal_address(endpoint):
            findings.append(Finding("DNS", f"{endpoint.host} needs no look-up"))
            return addresses
        found = host.look_up(endpoint)
        if not wait([found], min(self._timeout, 3600)).done:
            trouble = f"got no answer within {self._timeout:g} s"
        elif error := found.exception():
            trouble = f"failed: {error}"
        else:
            findings.append(Finding("DNS", f"{endpoint.host} is {', '.join(a[0] for _, a in found.result())}"))
            return found.result()
        remedy = "check the name and this host's resolver, or use the server's address"
        findings.append(Finding("DNS", f"the look-up of {endpoint.host} {trouble}", remedy, UNAVAILABLE))
        return []

    def _connect(
        self, endpoint: Endpoint, addresses: list[host.Address], findings: list[Finding]
    ) -> tuple[str, str] | None:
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
                findings.append(Finding("connection", f"{endpoint} accepts it"))
                return ends
        remedy = "open the port in the firewalls and network policies on the way, and check that the machine is up"
        if isinstance(failure, ConnectionRefusedError):
            remedy = "start rdzv-server there, on that port, and with --host :: if it is on another machine"
        findings.append(Finding("connection", f"{endpoint}: {failure.strerror or failure}", remedy, UNAVAILABLE))
        return None

    def _ask_server(self, endpoint: Endpoint, findings: list[Finding]) -> dict[str, Any] | None:
        link = Link(session_options(self._job, str(endpoint), self._token, None, self._timeout))
        try:
            return link.call(get_status("server"), None)
        except rdzv.Error as error:
            findings.append(self._explain(error))
            return None
        finally:
            link.close()

    def _explain(self, error: rdzv.Error) -> Finding:
        text = str(error)
        if isinstance(error, rdzv.AuthError) and "token" in text:
            remedy = "give the server's token, or one from `rdzv token JOB`, in RDZV_TOKEN or --token-file"
            if self._job == NO_JOB and is_job_token(self._token or ""):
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
    return Finding(
        "version", f"{rdzv.__version__} here, {version} on the server", "upgrade the older one, the server first"
    )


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


def _check_limits(facts: dict[str, Any], size: int) -> Iterator[Finding]:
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
