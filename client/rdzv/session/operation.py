"""A request, checked and encoded in the caller's own thread, and the way to read its reply."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from rdzv.protocol.framing import encode_request
from rdzv.protocol.operations import check_arguments

T = TypeVar("T")


def nothing(payload: Any) -> None:
    return None


class Operation(Generic[T]):
    """`resumes` names a call that may take effect after its caller has stopped waiting. The next call of that
    name and `variant` then takes over the same request. `stands` says that this holds even after the server
    has answered with a timeout. A `quiet` call is made for someone else, so `on_wait` does not hear of it."""

    __slots__ = (
        "decode",
        "encoded",
        "generation",
        "if_too_large",
        "name",
        "quiet",
        "resumes",
        "stands",
        "variant",
        "with_age",
    )

    def __init__(
        self,
        name: str,
        arguments: Sequence[Any],
        decode: Callable[[Any], T],
        *,
        generation: int = 0,
        resumes: Hashable = None,
        variant: Hashable = None,
        stands: bool = False,
        quiet: bool = False,
    ) -> None:
        check_arguments(name, arguments)
        self.name = name
        self.encoded = encode_request(name, arguments)
        self.decode = decode
        self.generation = generation
        self.resumes = resumes
        self.variant = variant
        self.stands = stands
        self.quiet = quiet
        self.if_too_large: Callable[[int], bytes] | None = None  # what to send in its place, given its length
        self.with_age: Callable[[float], bytes] | None = None  # the same, given how long the call has waited
