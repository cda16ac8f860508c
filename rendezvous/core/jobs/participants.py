"""The sessions that have asked to join a job. Each must learn how its generations and the job ended, even if it was
disconnected then and the name has since been used for a new job."""

from __future__ import annotations

from rendezvous.core.base.requests import Reply
from rendezvous.core.membership.generation import Generation
from rendezvous.core.sessions.session import Session


class Participants:
    def __init__(self) -> None:
        self.generations: dict[Session, tuple[int, ...]] = {}  # each one's last two
        self.kept_outcomes: dict[Session, Reply] = {}  # the answer to any further join, once its job has closed

    def add(self, session: Session) -> None:
        if session not in self.generations:
            self.generations[session] = ()
            session.scope.recorder.session_changed(session)

    def remove(self, session: Session) -> None:
        self.generations.pop(session, None)
        if outcome := self.kept_outcomes.pop(session, None):
            session.scope.release(outcome)

    def sealed(self, generation: Generation) -> None:
        generations, latest = self.generations, (generation.number,)
        for member in generation.members:
            session = member.session
            generations[session] = generations[session][-1:] + latest
            session.scope.recorder.session_changed(session)

    def job_closed(self, outcome: Reply) -> None:
        for session in self.generations:
            if session not in self.kept_outcomes:
                self.keep_outcome(session, outcome)

    def keep_outcome(self, session: Session, outcome: Reply) -> None:
        self.kept_outcomes[session] = outcome
        session.scope.hold(outcome)
        session.scope.recorder.session_changed(session)
