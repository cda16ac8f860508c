"""A request, checked and encoded in the caller's own thread, with the function that decodes its reply."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

from rdzv.protocol.framing import encode_request
from rdzv.protocol.operations import check_arguments

T = TypeVar("T")


def nothing(payload: Any) -> None:
    return None


class Operation(Generic[T]):
    """Some requests can take effect after their caller has stopped waiting. Those have a `resume_key`: the next call
    with the same key and `variant` takes over the request, and does not make a second one."""

    def __init__(
        self,
        name: str,
        arguments: Sequence[Any],
        decode: Callable[[Any], T],
        *,
        generation: int = 0,
        resume_key: Hashable = None,
        quiet: bool = False,
    ) -> None:
        check_arguments(name, arguments)
        self.name = name
        self.arguments = arguments if resume_key == "join" else ()  # for claiming the seat again
        self.encoded = encode_request(name, arguments)
        self.decode = decode
        self.generation = generation  # the call fails at once if this generation has ended
        self.resume_key = resume_key
        self.quiet = quiet  # it is made for another program, so `on_wait` is not told of it
        self.variant: Hashable = None
        self.survives_timeout = False  # it can be resumed even after the server has answered with a timeout
        self.if_too_large: Callable[[int], bytes] | None = None  # encodes a substitute, given the request's length
        self.with_age: Callable[[float], bytes] | None = None  # encodes it anew, given how long the call has waited
