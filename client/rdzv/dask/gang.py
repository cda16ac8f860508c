"""A gang: a function on several workers as one group, run again until an attempt succeeds."""

from __future__ import annotations

import logging
import sys
import uuid
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any, TypeVar

from distributed import Client

from rdzv.dask.attempt import Attempt
from rdzv.dask.health import LingeringMembers
from rdzv.dask.local import HeldPartitions, LocalPartitions
from rdzv.dask.member import GangOptions
from rdzv.dask.server import Server, private_server
from rdzv.dask.workers import WorkerChooser
from rdzv.session.arguments import Duration, integer, seconds, size_range
from rdzv.session.causes import add_note, describe_exception
from rdzv.session.options import session_options
from rdzv.tls import TlsArgument

T = TypeVar("T")

log = logging.getLogger("rdzv.dask")


def run_gang(
    client: Client,
    function: Callable[..., T],
    /,
    *arguments: Any,
    size: int | tuple[int, int] | None = None,
    max_restarts: int = 3,
    timeout: Duration = 600,
    stop_grace: Duration = 10,
    ttl: Duration | None = None,
    endpoint: str | None = None,
    token: str | None = None,
    insecure: bool = False,
    tls: TlsArgument = None,
) -> list[T]:
    """Call `function(group, *arguments)` on `size` workers (default: all), and return the results by rank.

    If a member raises or its worker dies, all stop and the gang runs again on the live workers. After `max_restarts`
    of those, the first cause is raised. Of an argument from `local_partitions` or `read_ahead`, each member gets its
    share. Without an `endpoint`, the gang has a server of its own. See docs/dask.md.
    """
    _check_call(client, function)
    bounds = (1, sys.maxsize) if size is None else size_range(size)
    if integer("max_restarts", max_restarts) < 0:
        raise ValueError(f"max_restarts must be 0 or more, not {max_restarts}")
    if endpoint is None and (token is not None or insecure or tls):
        raise ValueError("a token, insecure or TLS needs its endpoint: pass that too, or none for a private server")
    stop_grace = seconds("stop_grace", stop_grace)
    name = f"gang-{uuid.uuid4().hex[:12]}"
    # They are checked here, and not on every attempt.
    session = session_options(name, endpoint, token, False, timeout, ttl, insecure=insecure)

    with ExitStack() as stack:
        if endpoint is None:
            server = stack.enter_context(private_server(client))
        else:  # With no token given, each worker takes its own.
            given = session.token.text if session.token and session.token.is_given else None
            server = Server(endpoint, given, tls, insecure=session.token is None)
        options = GangOptions(server, session.timeout, ttl, stop_grace)
        passed = [each.hold(client) if isinstance(each, LocalPartitions) else each for each in arguments]
        held = [each for each in passed if isinstance(each, HeldPartitions)]
        for partitions in held:
            stack.callback(partitions.release)
        lingering = stack.enter_context(closing(LingeringMembers(client)))
        chooser = WorkerChooser(client, *bounds, held, lingering, session.timeout, session.ttl, stop_grace)

        def run_attempt(number: int) -> list[T] | Exception:
            attempt = Attempt(client, f"{name}.attempt{number}", chooser.choose(), options, held)
            try:
                attempt.start(function, passed)
                return attempt.outcome()
            finally:
                for worker in attempt.stop(lingering):
                    log.warning("the member of %s on %s does not stop, and keeps that worker out", name, worker)

        return _retry(name, run_attempt, max_restarts + 1)


def _check_call(client: Client, function: object) -> None:
    if not isinstance(client, Client):
        raise TypeError(f"the first argument must be a distributed.Client, not {type(client).__name__}")
    if client.asynchronous:
        raise ValueError("run_gang blocks, so it needs a client with asynchronous=False")
    if client.status != "running":
        raise ValueError(f"the Dask client is {client.status}")
    if not callable(function):
        raise TypeError(f"the second argument must be a function of the group, not {type(function).__name__}")


def _retry(name: str, run_attempt: Callable[[int], list[T] | Exception], attempts: int) -> list[T]:
    causes: list[Exception] = []
    for number in range(1, attempts + 1):
        try:
            outcome = run_attempt(number)
        except Exception as problem:
            if causes:
                raise problem from causes[0]
            raise
        if not isinstance(outcome, Exception):
            return outcome
        causes.append(outcome)
        log.warning("attempt %d of %d of %s failed: %s", number, attempts, name, describe_exception(outcome))
    first, *later = causes
    for number, cause in enumerate(later, 2):
        add_note(first, f"attempt {number}: {describe_exception(cause)}")
    raise first
