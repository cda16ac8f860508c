"""How a member's own exception or exit is reported to the others, and how the first cause is added to it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import NamedTuple

from rdzv.protocol.errors import Error, GroupFailed, Timeout
from rdzv.protocol.messages import DETAIL_LENGTH_MAX, REASON_LENGTH_MAX, Fault
from rdzv.session.arguments import clipped, without_middle
from rdzv.session.symptoms import Raised, symptom_of

CAUSE_SECONDS = 3.0  # how long a member that is failing or leaving waits to hear the first cause
_CHAIN_LENGTH_MAX = 16


def is_normal_exit(exception: BaseException | None) -> bool:
    if isinstance(exception, SystemExit):
        return exception.code is None or (isinstance(exception.code, int) and exception.code % 256 == 0)
    return exception is None


def describe_exception(exception: BaseException) -> str:
    name, text = type(exception).__name__, _text_of(exception)
    return clipped(f"{name}: {text}" if text else name, REASON_LENGTH_MAX)


def fault_of(exception: BaseException, detail: str = "") -> Fault:
    return Fault("raised", describe_exception(exception), detail, symptom_of(_chain(exception)))


def format_traceback(exception: BaseException) -> str:
    import traceback

    return "".join(traceback.format_exception(exception))


def to_wire(fault: Fault) -> list[object]:
    reason, detail = clipped(fault.reason, REASON_LENGTH_MAX), without_middle(fault.detail, DETAIL_LENGTH_MAX)
    return list(fault._replace(reason=reason, detail=detail))


def fault_being_handled() -> Fault | None:
    """For a `rejoin()` that is called from an `except` block."""
    exception = sys.exc_info()[1]
    return None if exception is None or isinstance(exception, GroupFailed) else fault_of(exception)


def note_first_cause(exception: BaseException, cause: Error, own_rank: int) -> None:
    """A backend's error is often only a result of a peer's failure, so name that failure under the traceback."""
    if isinstance(cause, GroupFailed) and cause.rank != own_rank and not isinstance(exception, GroupFailed):
        exception.__dict__["rdzv_first_cause"] = cause
        add_note(exception, f"the first cause is elsewhere: {cause}")


def add_note(exception: BaseException, text: str) -> None:
    exception.__dict__.setdefault("__notes__", []).append(f"rdzv: {text}")  # Python 3.10 has no `add_note`


def _text_of(exception: BaseException) -> str:
    try:
        return str(exception)
    except Exception:
        return ""


def _chain(exception: BaseException | None) -> Iterator[Raised]:
    import traceback

    for _ in range(_CHAIN_LENGTH_MAX):
        if exception is None:
            return
        kind, frames = type(exception), [frame for frame, _ in traceback.walk_tb(exception.__traceback__)]
        origin = frames[-1].f_code.co_filename if frames else ""
        yield Raised(f"{kind.__module__}.{kind.__qualname__}", origin, _text_of(exception))
        exception = exception.__cause__ if exception.__suppress_context__ else exception.__context__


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
