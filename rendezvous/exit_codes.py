"""The exit codes of all commands."""

from __future__ import annotations

import rdzv

JOB_FAILED, USAGE, TIMED_OUT, UNAVAILABLE, REFUSED, NOT_ALLOWED, UNKNOWN_JOB, OTHER_LAUNCH = range(1, 9)


class UnknownJob(rdzv.Error):
    pass


_EXIT_CODES: dict[type[rdzv.Error], int] = {
    rdzv.Timeout: TIMED_OUT,
    rdzv.Unavailable: UNAVAILABLE,
    rdzv.StateLost: UNAVAILABLE,
    rdzv.Conflict: REFUSED,
    rdzv.OtherLaunch: OTHER_LAUNCH,
    rdzv.LimitError: REFUSED,
    rdzv.InvalidRequest: REFUSED,
    rdzv.AuthError: NOT_ALLOWED,
    UnknownJob: UNKNOWN_JOB,
}


def exit_code(error: rdzv.Error) -> int:
    if isinstance(error, rdzv.JobClosed) and error.exit_code:
        return error.exit_code
    return _EXIT_CODES.get(type(error), JOB_FAILED)
