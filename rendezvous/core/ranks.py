"""Rank assignment: put the members in order, then number them in one pass."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from rdzv.protocol.endpoints import is_loopback
from rdzv.protocol.messages import Profile, Seat
from rendezvous.core.wording import who

_DIGITS = re.compile(r"([0-9]+)")

_NaturalKey = tuple[list[str | int], str]


def order_members(
    profiles: Sequence[Profile], size: int, last_ranks: Mapping[str, int], last_size: int
) -> list[Profile]:
    """The `size` members of the next generation by rank. `last_ranks` has those of the one before, by name."""
    survivors = sorted((p for p in profiles if p.name in last_ranks), key=lambda p: last_ranks[p.name])
    newcomers = sorted((p for p in profiles if p.name not in last_ranks), key=_place)
    admitted = (survivors + newcomers)[:size]

    by_rank = {profile.rank: profile for profile in admitted if profile.rank is not None}
    unplaced = []
    for profile in admitted:
        if profile.rank is None:
            last_rank = last_ranks.get(profile.name) if size == last_size else None
            if last_rank is None or last_rank in by_rank:
                unplaced.append(profile)
            else:
                by_rank[last_rank] = profile
    fillers = iter(unplaced)
    return [by_rank.get(rank) or next(fillers) for rank in range(size)]


def assign_seats(members: Sequence[Profile], generation: int, restarts: int) -> list[Seat]:
    node_ranks: dict[str, int] = {}
    host_members: dict[str, int] = {}
    host_workers: dict[str, int] = {}
    role_workers: dict[str, int] = {}
    workers = 0
    offsets = []
    for member in members:
        host, role, slots = member.host, member.role, member.slots
        node_rank = node_ranks.setdefault(host, len(node_ranks))
        on_host, workers_on_host = host_members.get(host, 0), host_workers.get(host, 0)
        workers_in_role = role_workers.get(role, 0)
        offsets.append((on_host, node_rank, workers, workers_on_host, workers_in_role))
        host_members[host], host_workers[host] = on_host + 1, workers_on_host + slots
        role_workers[role] = workers_in_role + slots
        workers += slots

    master, warning = members[0], loopback_warning(members)
    return [
        Seat(
            generation=generation,
            rank=rank,
            size=len(members),
            local_rank=local_rank,
            local_size=host_members[member.host],
            node_rank=node_rank,
            node_count=len(node_ranks),
            first_worker=first_worker,
            world_size=workers,
            first_local_worker=first_local_worker,
            local_world_size=host_workers[member.host],
            first_role_worker=first_role_worker,
            role_world_size=role_workers[member.role],
            master_addr=master.address or "",
            master_port=master.port,
            restarts=restarts,
            warning=warning,
        )
        for rank, (member, (local_rank, node_rank, first_worker, first_local_worker, first_role_worker)) in (
            enumerate(zip(members, offsets, strict=True))
        )
    ]


def loopback_warning(members: Sequence[Profile]) -> str | None:
    """A member next to the server often reaches it by loopback, and so advertises an address of no use."""
    routed_hosts = {member.host for member in members if not is_loopback(member.address)}
    if not routed_hosts:
        return None
    for rank, member in enumerate(members):
        if is_loopback(member.address) and routed_hosts != {member.host}:
            return (
                f"rank {rank} ({who(member)}) advertises the loopback address {member.address}, which other "
                "hosts cannot reach: set `address` on that member, or give it an endpoint that is not loopback"
            )
    return None


def _place(profile: Profile) -> tuple[list[_NaturalKey], _NaturalKey, _NaturalKey]:
    return [_natural(part) for part in profile.topology], _natural(profile.host), _natural(profile.name)


def _natural(text: str) -> _NaturalKey:
    """Sorts node2 before node10. The text itself comes last, to keep node01 apart from node1."""
    parts: list[str | int] = list(_DIGITS.split(text))
    parts[1::2] = map(int, parts[1::2])
    return parts, text
