"""Rank assignment: put the members in order, then number them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate, count, repeat
from operator import concat, itemgetter
from typing import Any

from rdzv.protocol.endpoints import is_loopback
from rdzv.protocol.messages import MemberSpec, RankAssignment, make_record
from rendezvous.core.base.wording import seated

_NUMBER = re.compile(r"0*([0-9]+)")
_END, _MORE = "\0", "\1"  # both sort before any printable character


def column(field: str, specs: Iterable[MemberSpec]) -> list[Any]:
    return list(map(itemgetter(MemberSpec._fields.index(field)), specs))


def order_members(
    specs: Sequence[MemberSpec], size: int, last_ranks: Mapping[str, int], last_size: int
) -> list[MemberSpec]:
    """The `size` members of the next generation by rank. `last_ranks` has those of the one before, by name."""
    survivors = sorted((p for p in specs if p.name in last_ranks), key=lambda p: last_ranks[p.name])
    newcomers = _by_location([p for p in specs if p.name not in last_ranks] if survivors else specs)
    admitted = (survivors + newcomers)[:size]

    by_rank = {spec.rank: spec for spec in admitted if spec.rank is not None}
    if not by_rank and size != last_size:
        return admitted
    unplaced = []
    for spec in admitted:
        if spec.rank is None:
            last_rank = last_ranks.get(spec.name) if size == last_size else None
            if last_rank is None or last_rank in by_rank:
                unplaced.append(spec)
            else:
                by_rank[last_rank] = spec
    fillers = iter(unplaced)
    return [by_rank.get(rank) or next(fillers) for rank in range(size)]


def assign_ranks(
    members: Sequence[MemberSpec], generation: int, restarts: int, remark: str = "", secret: bytes = b""
) -> list[RankAssignment]:
    """It works column by column, which saves several calls for each member."""
    size, master = len(members), members[0]
    hosts, slots, roles = column("host", members), column("slots", members), column("role", members)
    host_count = len(set(hosts))
    warnings = [loopback_warning(members), shared_name_warning(members) if host_count < size else None, remark]
    columns: dict[str, Iterable[object]] = {
        "generation": repeat(generation),
        "rank": range(size),
        "size": repeat(size),
        "node_rank": range(size) if host_count == size else _numbers_by_first_use(hosts),
        "node_count": repeat(host_count),
        "master_addr": repeat(master.address or ""),
        "master_port": repeat(master.port),
        "restarts": repeat(restarts),
        "warning": repeat("; ".join(filter(None, warnings)) or None),
        "secret": repeat(secret),
    }
    columns["local_rank"], columns["local_size"] = _count_within(hosts, host_count, [1] * size)
    columns["first_worker"], columns["world_size"] = _count_within((), 1, slots)
    columns["first_local_worker"], columns["local_world_size"] = _count_within(hosts, host_count, slots)
    columns["first_role_worker"], columns["role_world_size"] = _count_within(roles, len(set(roles)), slots)
    rows = zip(*map(columns.__getitem__, RankAssignment._fields), strict=False)
    return list(map(make_record, repeat(RankAssignment), rows))


def _numbers_by_first_use(hosts: Sequence[str]) -> Iterable[int]:
    return map(dict(zip(dict.fromkeys(hosts), count(), strict=False)).__getitem__, hosts)


def _count_within(scopes: Sequence[str], distinct: int, amounts: Sequence[int]) -> tuple[Iterable[int], Iterable[int]]:
    """For each member, the sum of the amounts before it in its scope, and that of all in its scope."""
    if distinct == 1:
        return accumulate(amounts, initial=0), repeat(sum(amounts))
    if distinct == len(scopes):
        return repeat(0), amounts
    totals, before = dict.fromkeys(scopes, 0), []
    for scope, amount in zip(scopes, amounts, strict=True):
        before.append(totals[scope])
        totals[scope] += amount
    return before, map(totals.__getitem__, scopes)


def loopback_warning(members: Sequence[MemberSpec]) -> str | None:
    """A member next to the server often reaches it by loopback, and so advertises an address of no use."""
    if not any(map(is_loopback, column("address", members))):
        return None
    routed_hosts = {member.host for member in members if not is_loopback(member.address)}
    if not routed_hosts:
        return None
    for rank, member in enumerate(members):
        if is_loopback(member.address) and routed_hosts != {member.host}:
            setting = "--address" if member.is_agent else "`address`"
            return (
                f"{seated(rank, member, member.is_agent)} advertises the loopback address {member.address}, which "
                f"other hosts cannot reach: set {setting} on that member, or give it an endpoint that is not loopback"
            )
    return None


def shared_name_warning(members: Sequence[MemberSpec]) -> str | None:
    """Members with one host name count as neighbours, so a name that was given to all makes local ranks wrong."""
    first_on: dict[str, MemberSpec] = {}
    for member in members:
        if (
            not is_loopback(member.address)
            and (first := first_on.setdefault(member.host, member)).address != member.address
        ):
            return (
                f"the members at {first.address} and {member.address} both call their host "
                f"{member.host!r}, and so count as neighbours. If they are on two machines, their local ranks are "
                "wrong: `host` and RDZV_HOST name a member's own machine, and RDZV_ENDPOINT the server"
            )
    return None


def _by_location(specs: Sequence[MemberSpec]) -> list[MemberSpec]:
    """By topology, then host, then name, with one string as the key of each."""
    hosts, paths = column("host", specs), list(map(tuple, column("topology", specs)))
    path_keys = {path: "".join(f"{_MORE}{key}" for key in _natural_keys(path)) + _END for path in set(paths)}
    keys: list[Any] = list(map(concat, map(path_keys.__getitem__, paths), _natural_keys(hosts)))
    if len(set(hosts)) < len(hosts):
        keys = list(map(concat, keys, _natural_keys(column("name", specs))))
    return [specs[index] for index in sorted(range(len(keys)), key=keys.__getitem__)]


def _natural_keys(texts: Sequence[str]) -> list[str]:
    """For each printable text, one that sorts node2 before node10, and node01 before node1.

    Each number is prefixed with its length, and the text itself breaks ties. One split for many texts is far quicker.
    """
    parts = _NUMBER.split("\n".join(texts))
    parts[1::2] = [f"{_MORE}{chr(32 + len(digits))}{digits}" for digits in parts[1::2]]
    return [f"{key}{_END}{text}{_END}" for text, key in zip(texts, "".join(parts).split("\n"), strict=False)]
