"""Pieces of the sentences in errors and in the log."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice

from rdzv.protocol.errors import Absentee
from rdzv.protocol.messages import MemberSpec, shown_name

DETAILED_MEMBERS = 32
_QUOTED_LENGTH_MAX = 120


def quote(text: str, length_max: int = _QUOTED_LENGTH_MAX) -> str:
    """Users' text, short and with its control characters escaped."""
    return repr(text if len(text) <= length_max else text[:length_max] + "...")


def who(member: MemberSpec | Absentee) -> str:
    name = _name(member)
    return f"{name} on {member.host}" if name else member.host


def rank_noun(of_agents: bool) -> str:
    """A plain rank is a worker's."""
    return "node rank" if of_agents else "rank"


def seated(rank: int, member: MemberSpec | Absentee, is_agent: bool) -> str:
    if is_agent:
        return f"host {member.host} ({', '.join(filter(None, [_name(member), f'node rank {rank}']))})"
    return f"rank {rank} ({who(member)})"


def _name(member: MemberSpec | Absentee) -> str:
    shown = shown_name(member.name)
    return repr(shown) if shown == member.name else shown


def describe_absentees(first: Iterable[Absentee], count: int, of_agents: bool) -> str:
    """One indented line for each of the `first` of `count` absent members."""
    lines = (
        f"{seated(each.rank, each, of_agents)}, last heard {each.silent_seconds:.1f} s ago"
        + (f", {each.activity}" if each.activity else "")
        for each in first
    )
    return "\n  " + listing(lines, count, separator="\n  ")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def listing(items: Iterable[str], count: int, shown: int = DETAILED_MEMBERS, separator: str = ", ") -> str:
    text = separator.join(islice(items, shown))
    return text if count <= shown else f"{text} and {count - shown} more"
