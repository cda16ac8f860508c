"""The part of a plan that `rdzv run` and the sidecar share."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, NamedTuple

from rdzv.protocol.endpoints import is_loopback
from rdzv.protocol.messages import HANG_SECONDS_MIN, HANG_WARNING_SECONDS
from rdzv.protocol.ranges import format_ranges, to_ranges
from rdzv.session.arguments import clipped, given_or_environment, parse_seconds
from rdzv.session.credentials import read_token
from rdzv.session.join_config import JoinConfig
from rdzv.session.options import SessionOptions
from rdzv.tls import Tls, TlsArgument
from rendezvous.agent.plan.flags import AgentFlags, JoinFlags

_STOP_SECONDS = _CHECK_SECONDS = _ON_EVENT_SECONDS = 30.0
_REJOIN_SECONDS = 30.0  # what a host gets to rejoin beyond the time for its workers' stop and its check


def agreement(store: str, mpi: bool = False, final_exit_codes: Collection[int] = ()) -> str:
    """The settings that the server does not know, but in which hosts must not differ."""
    codes = format_ranges(to_ranges(sorted(final_exit_codes)))
    return clipped(f"store={store}{' and --mpi' * mpi}{f' and --final-exit-codes {codes}' * bool(codes)}", 255)


@dataclass(frozen=True, kw_only=True)
class JoinOptions(JoinFlags):
    """A bad value raises `ValueError` here, before anything has started."""

    job: str
    command: tuple[str, ...]
    agree_on: str
    spare: bool = False
    tls: TlsArgument = None
    master_port: int | None = None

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
    on_event: str | None
    on_event_seconds: float
    final_exit_codes: frozenset[int]
    stop_seconds: float  # between TERM and KILL
    linger_seconds: float
    finish_seconds: float
    peer_port: int  # 0 for any


def plan_agent(
    flags: AgentFlags, tls: Tls | None, say: Callable[[str], None], command: tuple[str, ...] = (), spare: bool = False
) -> AgentPlan:
    """For flags whose job, endpoint, size and rank are settled. Raises `ValueError`."""
    if flags.check_timeout is not None and (flags.check is None or not flags.check_timeout):
        raise ValueError("--check-timeout needs --check, and must be above 0")
    if flags.on_event_timeout is not None and (flags.on_event is None or not 0 < flags.on_event_timeout < math.inf):
        raise ValueError("--on-event-timeout needs --on-event, and must be above 0 and not inf")
    check_seconds = 0 if flags.check is None else flags.check_timeout or _CHECK_SECONDS
    stop_seconds = _STOP_SECONDS if flags.stop_timeout is None else flags.stop_timeout
    rejoin_seconds = flags.rejoin_timeout or 0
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
    token = read_token(flags.token_file) or flags.token
    if token and flags.insecure:
        source = flags.sources.get("token_file") or flags.sources["token"]
        raise ValueError(f"{source} is for a job that is closed, and {flags.sources['insecure']} opens it: drop one")
    if flags.insecure and given_or_environment(None, "RDZV_TOKEN"):
        say(f"RDZV_TOKEN has no effect with {flags.sources['insecure']}: this job is open")
    if flags.address and flags.size == (1, 1) and flags.store == "agent" and not is_loopback(flags.address):
        say(f"{flags.sources['address']} is not MASTER_ADDR here: a job of one host keeps its store on loopback")
    settled = replace(flags, token=token, rejoin_timeout=rejoin_seconds)
    join = JoinOptions(
        job=flags.job or "",
        command=command,
        agree_on=agreement(flags.store, flags.mpi, final_exit_codes),
        spare=spare,
        tls=tls or False,
        **{each.name: getattr(settled, each.name) for each in fields(JoinFlags)},
    )
    return AgentPlan(
        join=join,
        store=flags.store,
        mpi=flags.mpi,
        has_probe=not flags.no_probe,
        hang_times=hang_times,
        check=flags.check,
        check_seconds=check_seconds,
        on_event=flags.on_event,
        on_event_seconds=flags.on_event_timeout or _ON_EVENT_SECONDS,
        final_exit_codes=frozenset(final_exit_codes),
        stop_seconds=stop_seconds,
        # A thread may still be writing a checkpoint. But an MPI rank waits for the others, and would never exit.
        linger_seconds=flags.linger_timeout if flags.linger_timeout is not None else 4 if flags.mpi else 300,
        finish_seconds=flags.finish_timeout,
        peer_port=flags.peer_port,
    )
