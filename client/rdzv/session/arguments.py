"""Callers' arguments in the forms that the protocol takes, or an error that says what to change."""

from __future__ import annotations

import math
import operator
import os
import re
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, TypeVar

from rdzv.protocol.messages import DEFAULT_PORT
from rdzv.session.masking import masked

T = TypeVar("T")
Duration = float | timedelta
Value = bytes | bytearray | memoryview | str
Keys = str | Iterable[str]

_CUT_MARK_LENGTH_MAX = 50
_UNIT_SECONDS = {
    name: factor
    for names, factor in {
        "ms": 0.001,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
    }.items()
    for name in names.split()
}
_NUMBER = r"(?:[0-9]+(?:_[0-9]+)*\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?"
DEFAULT_ENDPOINT = f"127.0.0.1:{DEFAULT_PORT}"


def seconds_or_environment(name: str, duration: Duration | None, default: str) -> float:
    if duration is not None:
        return seconds(name, duration)
    try:
        return parse_seconds(given_or_environment(None, variable := f"RDZV_{name.upper()}") or default)
    except ValueError as problem:
        raise ValueError(f"{variable}: {problem}") from None


def seconds(name: str, duration: Duration) -> float:
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    elif isinstance(duration, bool) or not hasattr(duration, "__float__"):
        raise TypeError(f"{name} must be seconds or a timedelta, not {type(duration).__name__}")
    if not duration >= 0:
        raise ValueError(f"{name} must be 0 or more seconds, or math.inf for no limit, not {duration}")
    return float(duration)


def parse_seconds(text: str) -> float:
    """A time in any flag, variable or file: `90`, `90s`, `5m`, `1.5h`, `1h30m`, `7d` or `inf`."""
    typed = unquoted(text).lower()
    if typed in ("inf", "infinity", "never"):
        return math.inf
    if re.fullmatch(_NUMBER, typed):
        return float(typed)
    parts = list(re.finditer(rf"({_NUMBER}) *([a-z]+) *", typed))
    if not typed or "".join(each[0] for each in parts) != typed or any(each[2] not in _UNIT_SECONDS for each in parts):
        raise ValueError(f"{text!r} is not a time, such as 90, 90s, 5m, 1.5h, 7d or inf")
    return sum(float(each[1]) * _UNIT_SECONDS[each[2]] for each in parts)


def unquoted(text: str) -> str:
    """Docker's --env-file, and others that are no shell, leave the quotes around a value."""
    text = text.strip()
    return text[1:-1].strip() if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'" else text


def integer(name: str, number: Any) -> int:
    """Takes NumPy's integers too."""
    if isinstance(number, bool) or not hasattr(number, "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(number).__name__}")
    return operator.index(number)


def size_range(size: object) -> tuple[int, int]:
    bounds = size if isinstance(size, (tuple, list)) else (size, size)
    if len(bounds) != 2:
        raise ValueError(f"size must be a number or (min, max), not {size!r}")
    least, most = (integer("size", bound) for bound in bounds)
    if least < 1:
        raise ValueError(f"size must be at least 1, not {size!r}")
    if least > most:
        raise ValueError(f"size must be (min, max) with min <= max, not {size!r}")
    return least, most


def function(name: str, callback: Callable[[T], object]) -> Callable[[T], object]:
    if not callable(callback):
        raise TypeError(f"{name} must be a function of one argument, not {type(callback).__name__}")
    return callback


def as_bytes(name: str, value: Value) -> bytes:
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, (bytes, bytearray, memoryview)):
        return bytes(value)
    raise TypeError(f"{name} must be bytes or str, not {type(value).__name__}: convert or serialize it first")


def as_text(text: str) -> str:
    """The protocol takes `str` itself, not an enum or another subclass."""
    return str.__str__(text) if isinstance(text, str) else text


def key_list(keys: Keys) -> list[str]:
    if isinstance(keys, str):
        return [as_text(keys)]
    if isinstance(keys, bytes) or not isinstance(keys, Iterable):
        raise TypeError(f"keys must be a string or a list of strings, not {type(keys).__name__}")
    return list(map(as_text, keys))


def trimmed(text: str) -> str:
    return text.strip() if isinstance(text, str) else text


def given_or_environment(given: str | None, variable: str) -> str | None:
    """`docker run --env-file` leaves a value's quotes in it."""
    return trimmed(given) if given is not None else unquoted(os.environ.get(variable, "")) or None


def clipped(text: str, length_max: int) -> str:
    """Text that the server will accept: short enough, and free of lone surrogates and of tokens."""
    text = masked(text).encode(errors="backslashreplace").decode()
    return text if len(text) <= length_max else text[: length_max - 3] + "..."


def without_middle(text: str, length_max: int) -> str:
    """Like `clipped`, but cuts the middle, since both ends of a traceback matter."""
    text = masked(text).encode(errors="backslashreplace").decode()
    if len(text) <= length_max:
        return text
    room = length_max - _CUT_MARK_LENGTH_MAX
    start, end = text[: room // 4], text[room // 4 - room :]
    return f"{start}\n[... {len(text) - room} characters cut ...]\n{end}"
