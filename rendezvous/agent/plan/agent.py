"""The part of a plan that `rdzv run` and the sidecar share."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from rdzv.protocol.messages import HANG_SECONDS_MIN, HANG_WARNING_SECONDS
from rdzv.session.arguments import parse_seconds, read_token
from rdzv.tls import Tls
from rendezvous.agent.plan.flags import AgentFlags
from rendezvous.agent.plan.join_options import JoinOptions, agreement

_STOP_SECONDS = _CHECK_SECONDS = 30.0
_REJOIN_SECONDS = 30.0  # what a host gets to rejoin beyond the time for its workers' stop and its check


class HangTimes(NamedTuple):
    warning: float = HANG_WARNING_SECONDS
    timeout: float = math.inf

    def notice_without_probe(self) -> str | None:
        if self == HangTimes():
            return None
        return "with no probe, the hang warning and the hang timeout see only rdzv's own barriers, and not PyTorch's"


def parse_hang_seconds(text: str) -> float:
    if (seconds := parse_seconds(text)) < HANG_SECONDS_MIN:
        raise ValueError(f"it must be at least {HANG_SECONDS_MIN:g} s, or 'inf' for never")
    return seconds


@dataclass(frozen=True, kw_only=True)
class AgentPlan:
    join: JoinOptions
    store: str
    mpi: bool
    has_probe: bool
    hang_times: HangTimes
    check: str | None
    check_seconds: float
    final_exit_codes: frozenset[int]
    stop_seconds: float  # between TERM and KILL
    linger_seconds: float
    finish_seconds: float


def plan_agent(
    flags: AgentFlags, tls: Tls | None, say: Callable[[str], None], command: tuple[str, ...] = (), spare: bool = False
) -> AgentPlan:
    """For flags whose job, endpoint, size and rank are settled. Raises `ValueError`."""
    if flags.check_timeout is not None and (flags.check is None or not flags.check_timeout):
        raise ValueError("--check-timeout needs --check, and must be above 0")
    check_seconds = 0 if flags.check is None else flags.check_timeout or _CHECK_SECONDS
    stop_seconds = _STOP_SECONDS if flags.stop_timeout is None else flags.stop_timeout
    rejoin_seconds = flags.rejoin_timeout
    if "rejoin_timeout" not in flags.sources:
        rejoin_seconds = max(rejoin_seconds, stop_seconds + check_seconds + _REJOIN_SECONDS)
    hang_times, final_exit_codes = HangTimes(flags.hang_warning, flags.hang_timeout), flags.final_exit_codes or ()
    if flags.no_probe and (notice := hang_times.notice_without_probe()):
        say(notice)
    if flags.no_probe and flags.linger_timeout is not None:
        say(f"{flags.sources['linger_timeout']} has no effect with no probe")
    if not flags.max_restarts:
        for source in filter(None, map(flags.sources.get, ("restart_backoff", "restart_window"))):
            say(f"{source} has no effect without --max-restarts")
    join = JoinOptions(
        job=flags.job or "",
        size=flags.size,
        command=command,
        agree_on=agreement(flags.store, flags.mpi, final_exit_codes),
        spare=spare,
        endpoint=flags.endpoint,
        token=flags.token if flags.token and flags.token_file is None else read_token(flags.token_file),
        tls=tls or False,
        name=flags.name,
        host=flags.host,
        address=flags.address,
        rank=flags.rank,
        slots=flags.slots,
        role=flags.role,
        topology=flags.topology,
        multiple_of=flags.multiple_of,
        max_restarts=flags.max_restarts,
        restart_backoff=flags.restart_backoff,
        restart_window=flags.restart_window,
        bench_hosts=flags.bench_hosts,
        stop_timeout=flags.stop_timeout,
        timeout=flags.timeout,
        last_call=flags.last_call,
        rejoin_timeout=rejoin_seconds,
        ttl=flags.ttl,
        reconnect_grace=flags.reconnect_grace,
        server_timeout=flags.server_timeout,
        exit_timeout=flags.exit_timeout,
    )
    return AgentPlan(
        join=join,
        store=flags.store,
        mpi=flags.mpi,
        has_probe=not flags.no_probe,
        hang_times=hang_times,
        check=flags.check,
        check_seconds=check_seconds,
        final_exit_codes=frozenset(final_exit_codes),
        stop_seconds=stop_seconds,
        # A thread may still be writing a checkpoint. But an MPI rank waits for the others, and would never exit.
        linger_seconds=flags.linger_timeout if flags.linger_timeout is not None else 4 if flags.mpi else 300,
        finish_seconds=flags.finish_timeout,
    )
