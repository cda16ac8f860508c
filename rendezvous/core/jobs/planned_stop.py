"""A planned stop: the workers agree on a step, and the generation ends once they have saved there and exited.

Each worker's client says which step its program last asked about, even while the program is blocked. From then on the
program waits for the answer here. The highest of those steps is the last that gets a no.
"""

from __future__ import annotations

from rendezvous.core.base.requests import Reply, WaitList
from rendezvous.core.base.timers import Timer
from rendezvous.core.membership.causes import Cause
from rendezvous.core.membership.generation import Generation
from rendezvous.core.membership.membership import Membership
from rendezvous.core.sessions.session import LaneRequest, Session

Position = tuple[int, int]  # how often the steps have gone backwards, and the step

ANSWERS = {answer: Reply("ok", answer) for answer in (False, True)}
_FIRST_STEP_SECONDS = 2.0  # If no step is reported by then, no worker calls `should_stop`.
_POLL_SECONDS = 0.25


class StopRecorder:
    def changed(self, stop: PlannedStop) -> None: ...
    def ended(self) -> None: ...


class PlannedStop:
    def __init__(self, generation: Generation, cause: Cause, seconds: float, recorder: StopRecorder) -> None:
        self._generation = generation
        self._context = generation.context
        self._recorder = recorder
        self._seconds = seconds
        self.cause = cause
        self.last_position: Position | None = None  # once it is agreed
        self.stopped_at: int | None = None  # the step at which a worker was told to stop
        self.has_leaver = cause.kind == "left"
        self.asked_at = self._first_step_due = self._context.now
        self._workers: Membership | None = None
        self._question = Reply("stop", (0,))
        self._asked: set[Session] = set()
        self._unanswered: set[Session] = set()
        self._positions: dict[Session, Position] = {}  # of the workers that call `should_stop`
        self._without_step: set[Session] = set()
        self._questions = WaitList("for all workers to agree on the step at which they stop")
        self._awaiting_signal = WaitList("for the other workers to reach the step at which they stop")
        self._ready_for_signal: set[Session] = set()
        self._timer = Timer(self._poll)

    @property
    def is_taken(self) -> bool:
        """Whether the workers' exits with 0 are part of the stop. On a host that leaves, a signal may cause one."""
        return self.stopped_at is not None or self.has_leaver

    def ask(self, workers: Membership | None, is_restored: bool = False) -> None:
        """After a restart of the server, the workers may need all of the time to come back."""
        self._workers = workers
        self._first_step_due += self._seconds if is_restored else _FIRST_STEP_SECONDS
        if workers is not None and workers.generation is not None:
            self._question = Reply("stop", (workers.generation.number,))
            self._asked = set(workers.seats.by_session)
            self._unanswered = set(self._asked)
            for session in workers.seats.by_session:
                session.send(self._question)
        self._context.timers.set(self._timer, self._context.now + _POLL_SECONDS)
        self._recorder.changed(self)

    def go_on_without_workers(self) -> None:
        """The server has lost them after they agreed. They get their time to save, and any exit is part of the stop."""
        self.has_leaver = True
        self._generation.worker_cause = self.cause
        self._generation.recorder.changed(self._generation)
        self.ask(None, is_restored=True)

    def note_leaver(self) -> None:
        if not self.has_leaver:
            self.has_leaver = True
            self._recorder.changed(self)

    def has_asked(self, session: Session, number: int) -> bool:
        return session in self._asked and self._question.payload == (number,)

    def reconnected(self, session: Session) -> None:
        if session in self._asked:
            session.send(self._question)
        elif self.last_position is not None and session.scope.job is self._generation.job:
            session.send(self._announcement())

    def note_position(self, request: LaneRequest, position: Position | None) -> None:
        session = request.session
        self._unanswered.discard(session)
        if position is not None:
            self._positions[session] = max(position, self._positions.get(session, position))
            self._without_step.discard(session)
        elif session not in self._positions:
            self._without_step.add(session)
        if self.last_position is None or not self._generation.live:
            self._questions.add(request)
            self._agree_if_complete()
            return
        is_reached = position is not None and position > self.last_position
        if position is not None and is_reached and self.stopped_at is None:
            self.stopped_at = position[1]
            self._recorder.changed(self)
        request.answer(ANSWERS[is_reached])

    def await_signal(self, request: LaneRequest) -> None:
        """For a worker that has its snapshot at the agreed step, and whose program does not stop by itself."""
        self._awaiting_signal.add(request)
        self._ready_for_signal.add(request.session)
        if len(self._ready_for_signal) == len(self._asked) and self._generation.live:
            self.end_generation()

    def end_generation(self, remark: str = "") -> None:
        stopped = "" if self.stopped_at is None else f"the workers stopped at step {self.stopped_at}"
        reason = "; ".join(filter(None, [self.cause.reason, remark or stopped]))
        self._generation.report(self.cause._replace(reason=reason, at=self._context.now))

    def close(self, ending: Reply) -> None:
        self._context.timers.cancel(self._timer)
        self._questions.answer_all(ending)
        self._awaiting_signal.answer_all(ending)
        self._recorder.ended()

    def _agree_if_complete(self) -> None:
        if self._unanswered or not self._generation.live:
            return
        if self._workers is None and self._generation.worker_cause == self.cause:
            return
        if not self._positions:
            self.end_generation()
            return
        self.last_position = max(self._positions.values())
        self._recorder.changed(self)
        self._questions.answer_all(ANSWERS[False])
        announcement = self._announcement()
        for member in self._generation.members:
            if member.session not in self._asked:
                member.session.send(announcement)

    def _announcement(self) -> Reply:
        assert self.last_position is not None
        why = self.cause.describe(self._generation.members[self.cause.rank].spec)
        text = f"the workers have {self._seconds:g} s to stop after step {self.last_position[1]}, as {why}"
        return Reply("stopping", (self._generation.number, text))

    def _poll(self) -> None:
        now = self._context.now
        if self.last_position is None:
            self._unanswered = {session for session in self._unanswered if not self._has_left(session)}
            self._agree_if_complete()
        if not self._generation.live:
            return
        needs_signal = self._without_step or self._ready_for_signal  # Their programs never call `should_stop`.
        if (self.last_position is None and not self._positions and now >= self._first_step_due) or (
            self.last_position is not None and needs_signal and all(map(self._is_done, self._positions))
        ):
            self.end_generation()
        elif now >= self.asked_at + self._seconds:
            self.end_generation(f"the workers had not all stopped within {self._seconds:g} s (--stop-timeout)")
        else:
            self._context.timers.set(self._timer, now + _POLL_SECONDS)

    def _has_left(self, session: Session) -> bool:
        return self._workers is None or session not in self._workers.seats.by_session

    def _is_done(self, session: Session) -> bool:
        member = self._workers and self._workers.seats.by_session.get(session)
        return not member or session in self._ready_for_signal or member.generation.rounds.is_closing(member.rank)
