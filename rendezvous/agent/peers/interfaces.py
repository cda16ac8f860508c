"""The addresses at which this host's workers will listen, found in the way that gloo and NCCL find them."""

from __future__ import annotations

import asyncio
import ipaddress
import socket
from collections.abc import Mapping
from contextlib import suppress

import psutil

from rdzv.host import Address, literal_address, look_up
from rdzv.protocol.endpoints import Endpoint, is_loopback

GLOO, NCCL = "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"


def interfaces() -> dict[str, list[str]]:
    """Each one's addresses, with IPv4 first. Those that need a scope are left out."""
    families = (socket.AF_INET, socket.AF_INET6)
    return {
        name: [
            each.address for family in families for each in found if each.family == family and "%" not in each.address
        ]
        for name, found in psutil.net_if_addrs().items()
    }


def chosen_addresses(environment: Mapping[str, str]) -> dict[str, str]:
    """For each variable that the user has set, the address that it leads to. That is empty if it leads to none."""
    usable, chosen = {name: found[0] for name, found in interfaces().items() if found}, {}
    if names := environment.get(GLOO):
        found = [usable.get(name, "") for name in names.split(",") if name] or [""]
        chosen[GLOO] = found[0] if all(found) else ""
    if pattern := environment.get(NCCL):
        chosen[NCCL] = next((address for name, address in usable.items() if _nccl_takes(pattern, name)), "")
    return chosen


def _nccl_takes(pattern: str, name: str) -> bool:
    """It is a list of prefixes. `=` asks for whole names, and `^` before that for all others."""
    is_negated, rest = pattern.startswith("^"), pattern.removeprefix("^")
    words = list(filter(None, rest.removeprefix("=").split(",")))
    return (name in words if rest.startswith("=") else name.startswith(tuple(words))) != is_negated


async def address_of_host_name() -> str | None:
    """The first that gloo could bind. With none, gloo takes loopback."""
    own = {address for found in interfaces().values() for address in found}
    with suppress(OSError):
        for _, (address, *_) in await asyncio.wrap_future(look_up(Endpoint(socket.gethostname(), 0))):
            if is_loopback(address) or address in own:
                return None if is_loopback(address) else str(address)
    return None


async def interface_towards(host: str) -> str | None:
    """The one whose address that host would see. None for loopback."""
    endpoint = Endpoint(host, 9)  # Connecting a UDP socket sends nothing.
    with suppress(OSError):
        found: list[Address] = literal_address(endpoint) or await asyncio.wrap_future(look_up(endpoint))
        family, remote = found[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(remote)
            own = probe.getsockname()[0]
        for name, addresses in interfaces().items():
            if own in addresses and not ipaddress.ip_address(own).is_loopback:
                return name
    return None
