"""The sessions that have asked to join a job. Each must learn how its generations and the job ended, even if it was
disconnected then and the name has since been used for a new job."""

from __future__ import annotations

from collections.abc import Collection

from rendezvous.core.base.requests import Reply
from rendezvous.core.sessions.session import Session, SessionScope


class Participants:
    def __init__(self, scope: SessionScope) -> None:
        self._scope = scope
        self.generations: dict[Session, tuple[int, ...]] = {}  # each one's last two
        self.kept_outcomes: dict[Session, Reply] = {}  # the answer to any further join, once its job has closed

    def add(self, session: Session) -> None:
        if session not in self.generations:
            self.generations[session] = ()
            self._scope.recorder.sessions_changed(session)

    def remove(self, session: Session) -> None:
        self.generations.pop(session, None)
        if outcome := self.kept_outcomes.pop(session, None):
            self._scope.release(outcome)

    def sealed(self, number: int, sessions: Collection[Session]) -> None:
        for session in sessions:
            self.generations[session] = (*self.generations[session][-1:], number)
        self._scope.recorder.sessions_changed(*sessions)

    def job_closed(self, outcome: Reply) -> None:
        self.keep_outcome([session for session in self.generations if session not in self.kept_outcomes], outcome)

    def keep_outcome(self, sessions: Collection[Session], outcome: Reply) -> None:
        self.kept_outcomes |= dict.fromkeys(sessions, outcome)
        self._scope.hold(outcome, len(sessions))
        self._scope.recorder.sessions_changed(*sessions)
