"""Where the workers of a distributed job meet, get their ranks, wait for each other and learn who failed.

    with rdzv.join("bert-7", size=4) as group:
        group.barrier("data-ready")

`rdzv.aio` has the same names as coroutines.
"""

from rdzv.blocking.group import Group, join
from rdzv.blocking.store import Store
from rdzv.protocol.errors import (
    Absentee,
    AuthError,
    Conflict,
    Error,
    GroupFailed,
    InvalidRequest,
    JobClosed,
    LimitError,
    OtherLaunch,
    StateLost,
    Timeout,
    Unavailable,
)
from rdzv.protocol.messages import Member
from rdzv.tls import Tls

__version__ = "0.2.0"

__all__ = [
    "Absentee",
    "AuthError",
    "Conflict",
    "Error",
    "Group",
    "GroupFailed",
    "InvalidRequest",
    "JobClosed",
    "LimitError",
    "Member",
    "OtherLaunch",
    "StateLost",
    "Store",
    "Timeout",
    "Tls",
    "Unavailable",
    "join",
]


def __getattr__(name: str) -> object:
    if name == "aio":  # asyncio is slow to import, so only on demand
        from importlib import import_module

        return import_module("rdzv.aio")
    raise AttributeError(f"module 'rdzv' has no attribute {name!r}")
