"""How a member's own exception is reported to the others, and how the first cause is added to it."""

from __future__ import annotations

import sys

from rdzv.protocol.errors import Error, GroupFailed
from rdzv.protocol.messages import REASON_LENGTH_MAX
from rdzv.session.arguments import clipped

CAUSE_SECONDS = 3.0  # how long a member that is failing or leaving waits to hear the first cause


def is_normal_exit(exception: BaseException | None) -> bool:
    return exception is None or (isinstance(exception, SystemExit) and exception.code in (None, 0))


def describe_exception(exception: BaseException) -> str:
    name = type(exception).__name__
    try:
        text = str(exception)
    except Exception:
        text = ""
    return clipped(f"{name}: {text}" if text else name, REASON_LENGTH_MAX)


def format_traceback(exception: BaseException) -> str:
    import traceback

    return "".join(traceback.format_exception(exception))


def reason_for_rejoining() -> str | None:
    """The exception being handled, if `rejoin()` is called from an `except` block."""
    exception = sys.exc_info()[1]
    return None if exception is None or isinstance(exception, GroupFailed) else describe_exception(exception)


def note_first_cause(exception: BaseException, cause: Error, own_rank: int) -> None:
    """A backend's error is often only a result of a peer's failure, so name that failure under the traceback."""
    if isinstance(cause, GroupFailed) and cause.rank != own_rank and not isinstance(exception, GroupFailed):
        add_note(exception, f"the first cause is elsewhere: {cause}")


def add_note(exception: BaseException, text: str) -> None:
    exception.__dict__.setdefault("__notes__", []).append(f"rdzv: {text}")  # Python 3.10 has no `add_note`
