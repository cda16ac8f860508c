"""Whether there is room for one more session."""

from __future__ import annotations

from collections.abc import Sized

from rendezvous.core.base.limits import RESERVED_DESCRIPTORS, Limits
from rendezvous.core.jobs.job import Job
from rendezvous.core.sessions.session import Session

_OPERATORS_MAX = RESERVED_DESCRIPTORS // 4
_RUNNING_JOBS_SHARE = 8  # they may take the server past its limit by an eighth


class SessionLimits:
    """A few operators' sessions count towards no limit, so that a full server can still be inspected and freed."""

    def __init__(self, limits: Limits, sessions: Sized, connections: Sized) -> None:
        self._limits = limits
        self._sessions = sessions
        self._connections = connections
        self.operators: set[Session] = set()
        self.lowest_limit = min(limits.descriptors - RESERVED_DESCRIPTORS, limits.max_sessions, limits.max_job_sessions)

    @property
    def has_room_for_operator(self) -> bool:
        return len(self.operators) < _OPERATORS_MAX

    def check_room(self, job: Job | None) -> None:
        limits, operators = self._limits, self.operators
        connections = len(self._connections) - sum(each.connection is not None for each in operators) + 1
        if connections + RESERVED_DESCRIPTORS > limits.descriptors:
            raise limits.too_few_descriptors(connections, f"serving {connections} connections")
        own = 0 if job is None else job.session_count - sum(each in job.sessions for each in operators)
        total = len(self._sessions) - len(operators)
        # Other jobs must not keep a running one from its workers, or from the replacement of a member.
        is_running = job is not None and job.membership.generation is not None and own < limits.max_sessions
        if not is_running or total > limits.max_sessions + limits.max_sessions // _RUNNING_JOBS_SHARE:
            limits.check("max_sessions", total + 1, "the number of sessions")
        if job is not None:
            limits.check("max_job_sessions", own + 1, f"the number of sessions of {job.title}")
