"""The options of a session, from arguments and the environment."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from rdzv.launchers import job_name
from rdzv.protocol.endpoints import Endpoint, parse_endpoints
from rdzv.protocol.messages import OPERATOR, VERSION, Hello, Open
from rdzv.protocol.operations import check_arguments
from rdzv.session.arguments import (
    DEFAULT_ENDPOINT,
    Duration,
    given_or_environment,
    seconds,
    seconds_or_environment,
)
from rdzv.session.credentials import Token, choose_token
from rdzv.tls import Tls, TlsArgument, read_tls


class SessionOptions(NamedTuple):
    job: str
    endpoints: list[Endpoint]
    token: Token | None  # None for a server that is open
    timeout: float
    ttl: float = 15.0
    reconnect_grace: float = 1.0
    server_timeout: float = math.inf
    workers_of: int = 0  # for a worker of `rdzv run`, the generation of its agent
    on_wait: Callable[[str], object] | None = None
    on_spare: Callable[[bool], object] | None = None  # is told whether a join waits as a spare
    tls: Tls | None = None
    is_operator: bool = False  # a server at its limit of sessions still admits an operator
    outlives_server: bool = False  # it claims its seat again from a server that has lost its state

    def opening(self, proof: bytes | None, session: bytes, attempt: int, resume: bool, address: str) -> Open:
        lease, address = (self.ttl, self.reconnect_grace), OPERATOR if self.is_operator else address
        return Open(proof, session, attempt, resume, *lease, address, self.workers_of)


def session_options(
    job: str | None,
    endpoint: str | None,
    token: str | None,
    tls: TlsArgument,
    timeout: Duration,
    ttl: Duration | None = None,
    reconnect_grace: Duration | None = None,
    server_timeout: Duration | None = None,
    insecure: bool = False,
) -> SessionOptions:
    job = given_or_environment(job, "RDZV_JOB") or job_name()
    if job is None:
        raise ValueError("the job has no name: pass one as the first argument, or set RDZV_JOB")
    check_arguments("hello", Hello(VERSION, job, 0, None))
    endpoint = given_or_environment(endpoint, "RDZV_ENDPOINT")
    options = SessionOptions(
        job,
        parse_endpoints(DEFAULT_ENDPOINT if endpoint is None else endpoint),
        choose_token(job, token, insecure),
        seconds("timeout", timeout),
        seconds_or_environment("ttl", ttl, "15"),
        seconds_or_environment("reconnect_grace", reconnect_grace, "1"),
        math.inf if server_timeout is None else seconds("server_timeout", server_timeout),
        tls=read_tls(tls),
    )
    if options.server_timeout == 0:
        raise ValueError("server_timeout must be above 0, or None to keep trying")
    check_arguments("open", options.opening(None, bytes(16), 1, False, "-"))
    return options
