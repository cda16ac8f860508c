"""The names of members that were given none. They only keep members apart, so people are not shown them."""

from __future__ import annotations

import re

_GENERATED = re.compile(r"(agent|pid)(\d+)-[0-9a-f]{12}")


def generated_name(is_agent: bool, pid: int, random: bytes) -> str:
    return f"{'agent' if is_agent else 'pid'}{pid}-{random[:6].hex()}"


def shown_name(name: str) -> str:
    """A process goes by its pid, and an agent by its host alone."""
    if (parts := _GENERATED.fullmatch(name)) is None:
        return name
    return "" if parts[1] == "agent" else f"pid {parts[2]}"
