"""The server's state, as the HTTP routes see it. A server with no HTTP port imports this, but not aiohttp."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from rendezvous.core.core import Core


class ServerState(NamedTuple):
    core: Core | None  # None while the server is not the active one
    why_not_active: str
    is_standby: bool
    connections: int
    dropped_connections: int
    begin_serving: Callable[[], float]  # before a request goes to the core; it returns the time
