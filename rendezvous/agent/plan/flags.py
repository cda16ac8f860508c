"""The flags of `rdzv run` and `rdzv sidecar`, once parsed. The commands' help says what each means."""

from __future__ import annotations

import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import NamedTuple

from rdzv.tls import Tls


class StreamChoice(NamedTuple):
    """Each number is the sum of the chosen streams' descriptors: 1 for stdout and 2 for stderr."""

    default: int
    by_slot: dict[int, int]

    def has(self, slot: int, descriptor: int) -> bool:
        return bool(self.by_slot.get(slot, self.default) & descriptor)


@dataclass(frozen=True, kw_only=True)
class JoinFlags:
    """Each is an argument of `rdzv.join`. None stands for its default there."""

    size: tuple[int, int]
    endpoint: str | None = None
    token: str | None = field(default=None, repr=False)
    insecure: bool = False
    multiple_of: int | None = None
    rank: int | None = None
    slots: int = 1
    name: str | None = None
    host: str | None = None
    address: str | None = None
    role: str | None = None
    topology: str | None = None
    max_restarts: int | None = None
    restart_backoff: float | None = None
    restart_window: float | None = None
    bench_hosts: bool = True
    last_call: float | None = None
    timeout: float | None = None
    rejoin_timeout: float | None = None
    stop_timeout: float | None = None
    ttl: float | None = None
    reconnect_grace: float | None = None
    server_timeout: float | None = None
    exit_timeout: float = inf  # Agents wait for as long as their peers live.


@dataclass(frozen=True, kw_only=True)
class AgentFlags(JoinFlags):
    sources: Mapping[str, str]  # for each field that was given, its flag or its variable
    job: str | None
    token_file: Path | None
    tls: Tls | None
    store: str
    mpi: bool
    no_probe: bool
    hang_warning: float
    hang_timeout: float
    final_exit_codes: frozenset[int] | None
    check: str | None
    check_timeout: float | None
    on_event: str | None
    on_event_timeout: float | None
    linger_timeout: float | None
    finish_timeout: float
    peer_port: int


@dataclass(frozen=True, kw_only=True)
class RunFlags(AgentFlags):
    command: tuple[str, ...]
    log_dir: Path | None
    prefix: bool
    serve: bool
    spare: bool
    warm: bool
    is_host: bool | None = None  # only --rdzv-conf sets it

    standalone: bool
    rdzv_backend: str | None
    rdzv_endpoint: str | None
    rdzv_id: str | None
    rdzv_conf: dict[str, str] | None
    master_addr: str | None
    master_port: int | None
    local_addr: str | None
    shutdown_timeout: float | None
    exit_barrier_timeout: float | None
    signals_to_handle: tuple[signal.Signals, ...] | None

    module: bool
    no_python: bool
    run_path: bool
    virtual_local_rank: bool
    numa_binding: str | None

    tee: StreamChoice | None
    redirects: StreamChoice | None
    log_line_prefix_template: str | None
    local_ranks_filter: frozenset[int] | None
    duplicate_stdout_filters: tuple[str, ...] | None
    duplicate_stderr_filters: tuple[str, ...] | None


@dataclass(frozen=True, kw_only=True)
class SidecarFlags(AgentFlags):
    once: bool
    join_at_once: bool
    folder: Path
    http_port: int
    probe_address: str | None
