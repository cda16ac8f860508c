"""Pieces of the sentences in errors and in the log."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from rdzv.protocol.messages import MemberSpec

DETAILED_MEMBERS = 32
_QUOTED_LENGTH_MAX = 120


def quote(text: str) -> str:
    """Users' text, short and with its control characters escaped."""
    return repr(text if len(text) <= _QUOTED_LENGTH_MAX else text[:_QUOTED_LENGTH_MAX] + "...")


def who(profile: MemberSpec) -> str:
    return f"{profile.name!r} on {profile.host}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def listing(items: Iterable[str], count: int, shown: int = DETAILED_MEMBERS, separator: str = ", ") -> str:
    text = separator.join(islice(items, shown))
    return text if count <= shown else f"{text} and {count - shown} more"
