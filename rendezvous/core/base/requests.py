"""A request is either answered at once, or parked on a `Wait` until another request or a timer answers it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from rdzv.protocol.errors import Absentee, Error
from rendezvous.core.base.limits import Limits

_ITEM_BYTES = 5  # msgpack's header for a string or for bytes, at most
_ENVELOPE_BYTES = 32


class Reply:
    """What the server says. Send one object to many clients, and it is encoded, counted and stored only once."""

    __slots__ = ("__weakref__", "kind", "payload", "size")

    def __init__(self, kind: str, payload: Any = None, size: int = 0) -> None:
        self.kind = kind
        self.payload = payload
        self.size = size  # roughly the payload's bytes, where they may be many

    @classmethod
    def of_error(cls, error: Error) -> Reply:
        return cls("error", error.to_wire(), len(str(error)) + len(getattr(error, "detail", "")))

    @classmethod
    def of_list(cls, items: list[str] | list[bytes], content_bytes: int, limits: Limits) -> Reply:
        size = _ENVELOPE_BYTES + content_bytes + _ITEM_BYTES * len(items)
        limits.check("max_frame_bytes", size, "the size of the reply")
        return cls("ok", items, size)


OK = Reply("ok")
PONG = Reply("pong")


class Request(ABC):
    __slots__ = ("wait",)

    wait: Wait | None

    @abstractmethod
    def answer(self, reply: Reply) -> None:
        """Reply to a request that changed nothing, so that a retry may simply run again."""

    @abstractmethod
    def commit(self, reply: Reply) -> None:
        """Reply to a request that took effect, and keep the reply for a retry."""


class WaitReport(NamedTuple):
    """Why a request is still waiting."""

    text: str
    missing: Sequence[int] = ()  # ranks, as ranges
    absent: Sequence[Absentee] = ()


class Wait(ABC):
    """Whatever a request is parked on."""

    __slots__ = ()

    outlasts_caller = False  # whether a request still counts after its caller has timed out or disconnected
    is_for_keys = False

    @abstractmethod
    def describe(self) -> str:
        """Completes the sentence "waiting ...", for timeouts and for the status."""

    def withdraw(self, request: Request) -> None:  # noqa: B027
        """Forget a request whose caller has disconnected or moved on."""

    def time_out(self, request: Request) -> None:
        """Forget a request whose caller's time is up."""
        self.withdraw(request)

    def explain(self) -> WaitReport:
        return WaitReport(f"waiting {self.describe()}")


class WaitList(Wait):
    """Requests that all wait for one event."""

    def __init__(self, description: str) -> None:
        self._description = description
        self.requests: dict[Request, None] = {}

    def add(self, request: Request) -> None:
        self.requests[request], request.wait = None, self

    def take_all(self) -> list[Request]:
        requests, self.requests = self.requests, {}
        return list(requests)

    def answer_all(self, reply: Reply) -> None:
        for request in self.take_all():
            request.answer(reply)

    def withdraw(self, request: Request) -> None:
        del self.requests[request]

    def describe(self) -> str:
        return self._description
