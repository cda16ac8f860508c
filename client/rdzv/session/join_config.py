"""The arguments of `join`, checked and turned into requests.

The signature and the docstring of `JoinConfig` become those of `rdzv.join` and `rdzv.aio.join`.
"""

from __future__ import annotations

import math
import os
import socket
import warnings
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import ParamSpec

from rdzv.host import free_port
from rdzv.launchers import agent_generation, rank_and_size, slurm_job_name
from rdzv.launchers import topology as launcher_topology
from rdzv.protocol.endpoints import Endpoint, parse_host
from rdzv.protocol.framing import encode_request
from rdzv.protocol.messages import (
    PLANNED_STOP_SECONDS,
    Fault,
    JobSpec,
    Launch,
    MemberSpec,
    Policy,
    RankAssignment,
    generated_name,
)
from rdzv.protocol.operations import LAUNCH, check_arguments, check_join
from rdzv.session.arguments import Duration, function, given_or_environment, integer, seconds, size_range, trimmed
from rdzv.session.calls import Operation, T
from rdzv.session.causes import to_wire
from rdzv.session.options import session_options
from rdzv.tls import TlsArgument

P = ParamSpec("P")


class JoinConfig:
    """Join `job`, wait until its generation is sealed, and return this member's group.

    `size` counts members: a number, or `(min, max)`. Without it, size and rank come from the launcher.
    `job`, `endpoint` and `token` default to `RDZV_JOB`, `RDZV_ENDPOINT`
    (else 127.0.0.1:29400) and `RDZV_TOKEN` (else the user's own secret). Times are seconds or a `timedelta`, and
    `math.inf` is no limit. `timeout` bounds the join, and is the default of the group's calls.
    See docs/api.md.
    """

    def __init__(
        self,
        job: str | None = None,
        *,
        size: int | tuple[int, int] | None = None,
        endpoint: str | None = None,
        name: str | None = None,
        host: str | None = None,
        address: str | None = None,
        rank: int | None = None,
        slots: int = 1,
        role: str = "default",
        topology: str | Sequence[str] = (),
        multiple_of: int = 1,
        last_call: Duration = 5,
        rejoin_timeout: Duration = 60,
        ttl: Duration | None = None,
        reconnect_grace: Duration | None = None,
        server_timeout: Duration | None = None,
        timeout: Duration = 600,
        exit_timeout: Duration = 300,
        token: str | None = None,
        insecure: bool = False,
        tls: TlsArgument = None,
        max_restarts: int | None = None,
        agree_on: str | None = None,
        on_wait: Callable[[str], object] | None = None,
        command: Sequence[str] | None = None,
        spare: bool = False,
        master_port: int | None = None,
        outlive_server: bool = False,
        restart_backoff: Duration = 0,
        restart_window: Duration = math.inf,
        bench_hosts: bool = False,
        stop_timeout: Duration = PLANNED_STOP_SECONDS,
    ) -> None:
        is_agent = command is not None
        options = session_options(job, endpoint, token, tls, timeout, ttl, reconnect_grace, server_timeout, insecure)
        self.options = options._replace(
            workers_of=0 if is_agent else agent_generation(options.job),
            on_wait=None if on_wait is None else function("on_wait", on_wait),
            outlives_server=outlive_server,
        )
        if size is None and (launched := rank_and_size()):
            rank, size = launched[0] if rank is None else rank, launched[1]
        if size is None:
            raise ValueError(
                "size is missing: pass the number of members or (min, max), "
                "or start the program with rdzv run, torchrun, mpirun or srun"
            )
        if host is None and not self.options.workers_of:
            _warn_if_host_is_the_server(options.endpoints)
        host, address = given_or_environment(host, "RDZV_HOST"), given_or_environment(address, "RDZV_ADDRESS")
        self.exit_timeout = seconds("exit_timeout", exit_timeout)
        self.job_spec = JobSpec(
            *size_range(size),
            integer("multiple_of", multiple_of),
            seconds("last_call", last_call),
            seconds("rejoin_timeout", rejoin_timeout),
            None if max_restarts is None else integer("max_restarts", max_restarts),
            agree_on,
        )
        self.member_spec = MemberSpec(
            name=generated_name(is_agent, os.getpid(), os.urandom(6)) if name is None else trimmed(name),
            host=(socket.gethostname() or "localhost") if host is None else host,
            address=parse_host(address, "address") if isinstance(address, str) else address,
            port=0 if master_port is None else integer("master_port", master_port),
            rank=None if rank is None else integer("rank", rank),
            slots=integer("slots", slots),
            role=trimmed(role),
            topology=_topology_path(topology) or launcher_topology(),
            is_agent=is_agent,
        )
        self.policy = Policy(
            seconds("restart_backoff", restart_backoff),
            seconds("restart_window", restart_window),
            bench_hosts,
            seconds("stop_timeout", stop_timeout),
        )
        self._has_fixed_port = master_port is not None
        if spare and not is_agent:
            raise ValueError("spare is for a launcher, and needs command")
        self._launch: Launch | None = None
        if command is not None and ((launch_id := _launch_id()) or command):  # A sidecar does not know its command.
            spec = self.member_spec
            agent = f"{spec.host}/{'' if name is None else spec.name}/{'' if rank is None else rank}"
            checksum = zlib.crc32(ascii((list(command), self.job_spec.sizes)).encode())
            is_given = given_or_environment(None, "RDZV_LAUNCH_ID") is not None
            self._launch = Launch(agent, launch_id, f"{checksum:08x}", spare, is_id_given=is_given)
        self.latest_group: object = None  # the group of the latest generation that this member was in
        check_arguments("join", self._arguments(None, self._launch))
        check_join(self.job_spec, self.member_spec, self.policy)

    def join(self, fault: Fault | None = None, launch: Launch | None = None) -> Operation[RankAssignment]:
        """Any member may become rank 0, so each offers a master port. It differs from the last, which may be in use."""
        if not self._has_fixed_port:
            self.member_spec = self.member_spec._replace(port=free_port(other_than=self.member_spec.port))
        return Operation("join", self._arguments(fault, launch), RankAssignment._make, resume_key="join")

    def offer_master_port(self, port: int) -> None:
        self.member_spec, self._has_fixed_port = self.member_spec._replace(port=port), True

    def offer_peer_port(self, port: int) -> None:
        self.member_spec = self.member_spec._replace(peer_port=port)

    def first_join(self) -> Operation[RankAssignment]:
        """An agent also names its launch, so that the server can keep two launches apart."""
        operation = self.join(None, launch := self._launch)
        if launch is not None:
            operation.with_age = lambda age: encode_request("join", self._arguments(None, launch._replace(age=age)))
        return operation

    def _arguments(self, fault: Fault | None, launch: Launch | None) -> tuple[object, ...]:
        has_policy = self.member_spec.is_agent or self.policy != Policy()
        records = list(self.policy) if has_policy else None, launch and list(launch)
        return *self.job_spec, *self.member_spec, fault and to_wire(fault), *records


def _with_arguments_of(
    prepare: Callable[P, JoinConfig],
) -> Callable[[Callable[[JoinConfig], T]], Callable[P, T]]:
    def decorate(function: Callable[[JoinConfig], T]) -> Callable[P, T]:
        def join(*args: P.args, **kwargs: P.kwargs) -> T:
            return function(prepare(*args, **kwargs))

        join.__doc__, join.__module__, join.__qualname__ = prepare.__doc__, function.__module__, "join"
        join.__dict__["__wrapped__"] = prepare  # for help() and inspect.signature
        return join

    return decorate


takes_join_arguments = _with_arguments_of(JoinConfig)
JoinConfig.__init__.__qualname__ = "join"  # Python uses this name in its error about a misspelt keyword


def _warn_if_host_is_the_server(endpoints: list[Endpoint]) -> None:
    """Job scripts for other launchers often export RDZV_HOST to mean the host of the rendezvous."""
    host, own = given_or_environment(None, "RDZV_HOST") or "", socket.gethostname()
    names_the_server = any(endpoint.host.lower() == host.lower() for endpoint in endpoints)
    if names_the_server and host.lower().partition(".")[0] != own.lower().partition(".")[0]:
        text = (
            f"RDZV_HOST is {host!r}, like the server, but this machine is {own!r}. The variable names a member's own "
            "machine, and all that share it count as neighbours: unset it, unless this is that machine"
        )
        warnings.warn(text, RuntimeWarning, stacklevel=4)


def _launch_id() -> str | None:
    """Under Slurm, only a step identifies a launch, since one batch script may start several."""
    if given := given_or_environment(None, "RDZV_LAUNCH_ID"):
        if not LAUNCH["launch_id"].accepts(given):
            raise ValueError(f"RDZV_LAUNCH_ID must be {LAUNCH['launch_id'].expected}")
        return given
    if given_or_environment(None, "SLURM_STEP_ID"):
        return f"{slurm_job_name()}/{given_or_environment(None, 'SLURM_RESTART_COUNT') or 0}"
    return None


def _topology_path(topology: object) -> list[str]:
    if isinstance(topology, str):
        return [part.strip() for part in topology.split("/") if part.strip()]
    if not isinstance(topology, Iterable):
        raise TypeError(f"topology must be a path such as 'rack/switch' or its parts, not {type(topology).__name__}")
    return [str(part) if type(part) is int else trimmed(part) for part in topology]
