"""What the blocking and the asyncio `Group` share: everything that needs no round trip."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from typing import Protocol, TypeVar, cast

from rdzv.protocol.endpoints import Endpoint
from rdzv.protocol.errors import GroupFailed, JobClosed
from rdzv.protocol.messages import Fault, RankAssignment
from rdzv.session.arguments import function, integer
from rdzv.session.calls import Call, Operation
from rdzv.session.causes import CloseReason, fault_being_handled
from rdzv.session.generation_state import FailureCallback
from rdzv.session.group_operations import GroupOperations
from rdzv.session.join_config import JoinConfig
from rdzv.session.session import Session, Traffic

_G = TypeVar("_G", bound="BaseGroup")


class AnyLink(Protocol):
    """What the links of both front ends have in common."""

    session: Session

    def start(self, *calls: Call) -> None: ...
    def abandon(self, call: Call) -> None: ...


class BaseGroup:
    """A member's ranks in one generation, and the callbacks for that generation's events."""

    _link: AnyLink

    def __init__(self, config: JoinConfig, session: Session, assignment: RankAssignment) -> None:
        self._config = config
        self._session = session
        self._assignment = assignment
        self._state = session.generation_state(assignment.generation)
        self._state.secret = assignment.secret
        self._operations = GroupOperations(assignment, self._state)
        self.job, self.name = config.options.job, config.member_spec.name
        self.timeout = config.options.timeout  # the default of this group's calls, in seconds
        self.generation, self.restarts = assignment.generation, assignment.restarts
        self.rank, self.size = assignment.rank, assignment.size
        self.local_rank, self.local_size = assignment.local_rank, assignment.local_size  # among its host's members
        self.node_rank = assignment.node_rank
        self.worker_ranks, self.world_size = self._slots_from(assignment.first_worker), assignment.world_size
        self.role_worker_ranks = self._slots_from(assignment.first_role_worker)
        self.role_world_size = assignment.role_world_size
        self.master_addr = assignment.master_addr
        self.master_port = assignment.master_port  # It was free on rank 0's host when that member joined.
        config.latest_group = self
        if assignment.warning:
            warnings.warn(assignment.warning, RuntimeWarning, stacklevel=5)

    def __repr__(self) -> str:
        return f"<rdzv group {self.job!r}: generation {self.generation}, rank {self.rank} of {self.size}>"

    @property
    def traffic(self) -> Traffic:
        """What this member's session has sent and received so far, over all generations."""
        return self._session.traffic

    @property
    def master_endpoint(self) -> str:
        """`master_addr:master_port`, with an IPv6 address in brackets."""
        return str(Endpoint(self.master_addr, self.master_port))

    @property
    def waiting(self) -> int:
        """How many newcomers a `rejoin()` would admit now."""
        return self._state.waiting

    def env(self, slot: int = 0) -> dict[str, str]:
        """torchrun's variables for the worker in one of this member's slots."""
        assignment, spec, slot = self._assignment, self._config.member_spec, integer("slot", slot)
        if not 0 <= slot < spec.slots:
            raise ValueError(f"slot must be from 0 to {spec.slots - 1} with slots={spec.slots}, not {slot}")
        variables = {
            "RANK": assignment.first_worker + slot,
            "WORLD_SIZE": assignment.world_size,
            "LOCAL_RANK": assignment.first_local_worker + slot,
            "LOCAL_WORLD_SIZE": assignment.local_world_size,
            "GROUP_RANK": assignment.node_rank,
            "GROUP_WORLD_SIZE": assignment.node_count,
            "ROLE_NAME": spec.role,
            "ROLE_RANK": assignment.first_role_worker + slot,
            "ROLE_WORLD_SIZE": assignment.role_world_size,
            "MASTER_ADDR": assignment.master_addr,
            "MASTER_PORT": assignment.master_port,
            "TORCHELASTIC_RUN_ID": self.job,
            "TORCHELASTIC_RESTART_COUNT": assignment.restarts,
            "TORCHELASTIC_MAX_RESTARTS": self._config.job_spec.max_restarts or 0,
            "TORCHELASTIC_USE_AGENT_STORE": False,
        }
        return {name: str(value) for name, value in variables.items()}

    def on_failure(self, callback: FailureCallback) -> None:
        """Call `callback(error)` once when this generation fails, or at once if it has.

        The error is `GroupFailed`, unless the server was lost: then it is `StateLost` or `Unavailable`.
        """
        self._state.on_failure(function("callback", callback))

    def on_waiting(self, callback: Callable[[int], object]) -> None:
        """Call `callback(waiting)` whenever that count changes during this generation."""
        self._state.on_waiting(function("callback", callback))

    def _latest(self: _G) -> _G:
        return cast(_G, self._config.latest_group)

    @property
    def _exit_timeout(self) -> float:
        """After a planned stop another member may still be saving, and the server limits that time."""
        return math.inf if self._state.stop.is_reached else self._config.exit_timeout

    def _next_join(self) -> Operation[RankAssignment]:
        return self._config.join(fault_being_handled())

    def _slots_from(self, first: int) -> range:
        return range(first, first + self._config.member_spec.slots)

    def _finished_reason(self) -> CloseReason:
        return CloseReason(JobClosed(f"job {self.job!r} has finished"))

    def _left_reason(self) -> CloseReason:
        message = f"this member has left job {self.job!r}"
        error = GroupFailed(
            message, self.rank, self.name, self._config.member_spec.host, "left", generation=self.generation
        )
        return CloseReason(error, Fault("left"))
