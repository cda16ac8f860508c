"""Why a session is closed from this side: what the server is told, and what later calls raise."""

from __future__ import annotations

from typing import NamedTuple

from rdzv.protocol.errors import Error, Timeout
from rdzv.protocol.messages import Fault
from rdzv.session.causes import fault_of


class CloseReason(NamedTuple):
    """Without a `fault`, the member has left for `reason`, unless it has already arrived in the exit barrier."""

    error: Error  # later calls raise a copy of it
    fault: Fault | None = None
    reason: str = ""


CLOSED = CloseReason(Error("this client is closed"), None, "it ended its session")


def process_exited(uncaught: BaseException | None) -> CloseReason:
    return CLOSED._replace(reason="it exited without close()") if uncaught is None else raised(uncaught)


def raised(exception: BaseException) -> CloseReason:
    return CLOSED._replace(fault=fault_of(exception))


def exit_barrier_raised(exception: BaseException) -> CloseReason:
    """A timeout is not reported as a failure, since the member's arrival in the exit barrier still counts."""
    return CLOSED if isinstance(exception, Timeout) else raised(exception)
