"""Every error of rdzv, and its form on the wire."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from rdzv.protocol.ranges import from_ranges

FailureKind = Literal["died", "raised", "aborted", "left", "resize", "hung"]
PLANNED_KINDS = ("left", "resize")  # These spend no restart.
# A member that only gave up on another, or lost it, is not the cause of the failure that it reports.
Symptom = Literal["timed_out", "lost_peer", "waited", "lost_server"]
Outage = Literal["dns", "refused", "silence"]
WireError = tuple[str, str, dict[str, Any]]


class Absentee(NamedTuple):
    """A member that a barrier or a collective still waits for."""

    rank: int
    name: str
    host: str
    silent_seconds: float
    activity: str


class Error(Exception):
    """The root of rdzv's errors."""

    def to_wire(self) -> WireError:
        return type(self).__name__, str(self), self._details()

    def _details(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _DETAILS.get(type(self), ())}

    def copy(self) -> Error:
        """A copy without a traceback, since one instance must not be raised in several places."""
        twin = type(self)(*self.args)
        twin.__dict__.update(self.__dict__)
        twin.__dict__.pop("__notes__", None)
        return twin


class Timeout(Error, TimeoutError):
    """The server answered, but what the call waited for did not happen in time.

    `missing` is the sorted list of absent ranks, and `absent` describes the first 32 of them.
    """

    def __init__(self, message: str, ranges: Sequence[int] = (), absent: Sequence[Absentee] = ()) -> None:
        super().__init__(message)
        self._ranges = ranges
        self.absent = list(absent)

    @property
    def missing(self) -> list[int]:
        return from_ranges(self._ranges)

    def _details(self) -> dict[str, Any]:
        return {"missing": self._ranges, "absent": self.absent}


class GroupFailed(Error):
    """The generation has ended. The attributes describe the first cause, the same for every member."""

    def __init__(
        self,
        message: str,
        rank: int = -1,
        member: str = "",
        host: str = "",
        kind: FailureKind = "died",
        reason: str = "",
        detail: str = "",
        generation: int = 0,
        symptom: Symptom | None = None,
    ) -> None:
        super().__init__(message)
        self.rank = rank
        self.member = member
        self.host = host
        self.kind = kind
        self.generation = generation
        self.symptom = symptom
        self.reason = reason
        self.detail = detail


class JobClosed(Error):
    """The job is over: it finished, or it `failed` for `reason`. `exit_code` is a worker's, if that closed the job."""

    def __init__(
        self, message: str, failed: bool = False, reason: str = "", detail: str = "", exit_code: int | None = None
    ) -> None:
        super().__init__(message)
        self.failed = failed
        self.reason = reason
        self.detail = detail
        self.exit_code = exit_code


class Conflict(Error):
    """Members disagree, or a name or rank is taken."""


class OtherLaunch(Conflict):
    """The job's name is, or just was, in use by a launch that this host is not known to belong to."""


class Unavailable(Error, ConnectionError):
    """No server answered. `outage` says how: "dns", "refused" or "silence"."""

    def __init__(self, message: str, outage: Outage = "silence") -> None:
        super().__init__(message)
        self.outage = outage


class StateLost(Error):
    """The server no longer knows this session, so nothing it said before can be relied on."""


class AuthError(Error):
    """The client and the server do not have the same token, or do not agree on TLS."""


class LimitError(Error):
    """A limit was reached. The message names the setting."""


class InvalidRequest(Error, ValueError):
    """The server could not make sense of a request."""


# What they are made with, after `self` and the message.
_DETAILS: dict[type[Error], tuple[str, ...]] = {
    cls: cls.__init__.__code__.co_varnames[2:] for cls in (GroupFailed, JobClosed)
}
_CLASSES: list[type[Error]] = [Error, OtherLaunch, *Error.__subclasses__()]
_BY_NAME = {cls.__name__: cls for cls in _CLASSES}
for _cls in _CLASSES:
    _cls.__module__ = "rdzv"  # tracebacks show the name that users catch


def error_from_wire(wire: Sequence[Any]) -> Error:
    """An error from a stored state may lack details that were added later."""
    name, message, details = wire
    cls = _BY_NAME[name]
    if cls is Timeout:
        absent = [Absentee(*row) for row in details["absent"]]
        return Timeout(message, details["missing"], absent)
    return cls(message, *(details.get(field) for field in _DETAILS.get(cls, ())))
