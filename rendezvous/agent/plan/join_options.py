"""An agent's settings, as the arguments of `rdzv.join`."""

from __future__ import annotations

import math
import warnings
from collections.abc import Collection
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from rdzv.protocol.ranges import format_ranges, to_ranges
from rdzv.session.arguments import clipped
from rdzv.session.join_config import JoinConfig
from rdzv.session.options import SessionOptions
from rdzv.tls import TlsArgument


def agreement(store: str, mpi: bool = False, final_exit_codes: Collection[int] = ()) -> str:
    """The settings that the server does not know, but in which hosts must not differ."""
    codes = format_ranges(to_ranges(sorted(final_exit_codes)))
    return clipped(f"store={store}{' and --mpi' * mpi}{f' and --final-exit-codes {codes}' * bool(codes)}", 255)


@dataclass(frozen=True, kw_only=True)
class JoinOptions:
    """None stands for the default of `join`. A bad value raises `ValueError` here, before anything has started."""

    job: str
    size: tuple[int, int]
    command: tuple[str, ...]
    agree_on: str
    spare: bool = False

    endpoint: str | None = None
    token: str | None = field(default=None, repr=False)
    tls: TlsArgument = None

    name: str | None = None
    host: str | None = None
    address: str | None = None
    master_port: int | None = None
    rank: int | None = None
    slots: int | None = None
    role: str | None = None
    topology: str | None = None
    multiple_of: int | None = None

    max_restarts: int | None = None
    restart_backoff: float | None = None
    restart_window: float | None = None
    bench_hosts: bool = True
    stop_timeout: float | None = None

    timeout: float | None = None
    last_call: float | None = None
    rejoin_timeout: float | None = None
    ttl: float | None = None
    reconnect_grace: float | None = None
    server_timeout: float | None = None
    exit_timeout: float = math.inf  # Agents wait for as long as their peers live.

    def __post_init__(self) -> None:
        _ = self.config

    def arguments(self) -> dict[str, Any]:
        given = {each.name: value for each in fields(self) if (value := getattr(self, each.name)) is not None}
        return given | {"outlive_server": True}

    @cached_property
    def config(self) -> JoinConfig:
        """To read the values with their defaults filled in."""
        with warnings.catch_warnings(record=True):  # The join itself gives the same warnings.
            return JoinConfig(**self.arguments())

    @property
    def session(self) -> SessionOptions:
        return self.config.options
