"""Tells a job's agents what they will need when the server is away: who their peers are, and what has been decided.

All of it follows from the job's state, and is said again after a reconnection, so it needs no rows.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from itertools import chain, islice

from rdzv.protocol.messages import Peer, Peers, Rivals
from rendezvous.core.base.requests import Reply
from rendezvous.core.base.wording import quote
from rendezvous.core.jobs.job import Job
from rendezvous.core.jobs.memory import Story, write_memory, write_story
from rendezvous.core.membership.generation import Generation, Member
from rendezvous.core.membership.join_queue import Candidate
from rendezvous.core.sessions.access import session_id
from rendezvous.core.sessions.session import Session

_CHILDREN = 4  # of each agent, in the tree that links them
_KEEPERS = 16  # the members, and the spares, that keep the job's memory


def neighbours_of(rank: int, size: int) -> list[int]:
    children = range(rank * _CHILDREN + 1, min((rank + 1) * _CHILDREN + 1, size))
    return [(rank - 1) // _CHILDREN, *children] if rank else list(children)


class Briefings:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._story: Story | None = None
        self._memory: tuple[object, Reply] | None = None  # with the facts that it rests on
        self._rivals: Rivals | None = None
        self.silent: set[Session] = set()  # the participants whose leases have run out
        self._warned_in, self._issued_at = 0, 0.0

    def generation_sealed(self, generation: Generation) -> None:
        if any(member.spec.is_agent for member in generation.members):
            self._story, self._rivals, self._memory = write_story(self._job), None, None
            peers = self._peers_of_spare(generation)
            for member in generation.members:
                self._tell_peers(member, peers)
            for candidate in self._job.membership.queue.by_session.values():
                self._tell_peers(candidate, peers)

    def newcomer_came(self, candidate: Candidate) -> None:
        membership = self._job.membership
        if (generation := membership.generation) is not None and generation.live and generation.of_agents:
            self._tell_peers(candidate, self._peers_of_spare(generation))
        if len(membership.queue) <= _KEEPERS or candidate in membership.queue.cordoned:
            _tell(candidate, self._memory_event())

    def settle(self) -> None:
        job, membership = self._job, self._job.membership
        if not membership.of_agents:
            return
        if (self._memory is None or self._memory[0] != self._facts()) and (event := self._memory_event()):
            self._memory = self._facts(), event
            for keeper in self._keepers():
                _tell(keeper, event)
        if (generation := membership.generation) is not None and generation.live:
            participants, queue = job.participants, membership.queue
            known = len(participants.generations) - len(participants.kept_outcomes)
            away = max(known - len(membership.seats.by_session) - len(queue.by_session), 0)
            rivals = Rivals(len(queue), away, min(len(self.silent), away))
            if rivals != self._rivals:
                self._rivals = rivals
                _tell(generation.members[0], Reply("rivals", rivals))

    def reconnected(self, session: Session) -> None:
        """A lost seat is told first, since an agent gives its workers no time to save once it has heard that."""
        self.silent.discard(session)
        job, numbers = self._job, self._job.participants.generations.get(session)
        if (member := job.membership.seats.by_session.get(session)) is not None:
            if member.spec.is_agent:
                self._repeat_for(member)
        elif numbers:
            current, outcome = job.membership.generation, job.participants.kept_outcomes.get(session)
            latest = current.number if current is not None else next(reversed(job.history.endings), 0)
            if latest > numbers[-1] or outcome is None:
                session.send(Reply("unseated", (numbers[-1], latest > numbers[-1] or bool(job.membership.job_spec))))
            if outcome is not None:
                session.send(Reply("closed", outcome.payload))

    def job_failed(self, outcome: Reply) -> None:
        """Agents that are still stopping their workers need the server no more."""
        event = Reply("closed", outcome.payload, outcome.size)
        for member in self._job.membership.seats.awaited.values():
            _tell(member, event)

    def pass_on_warning(self, sender: Member, text: str) -> None:
        """Only the first of a generation, since all agents may have one."""
        generation = sender.generation
        if self._warned_in != generation.number:
            self._warned_in, event = generation.number, Reply("warning", text)
            self._job.log("address_warning", quote(text, len(text)), logging.WARNING)
            for member in generation.members:
                if member is not sender:
                    _tell(member, event)

    def _repeat_for(self, member: Member) -> None:
        self._tell_peers(member, self._peers_of_spare(member.generation))
        if member.rank % _stride(member.generation) == 0:
            _tell(member, self._memory_event())
        if member.rank == 0:
            self._rivals = None
            self._job.settle_later()

    def _facts(self) -> object:
        job = self._job
        return job.last_generation, job.standing.changes, job.planned_stop is None, job.membership.generation is None

    def _memory_event(self) -> Reply | None:
        """Those who have an older one get this when the step ends."""
        job = self._job
        if not (job.membership.generation or job.standing.changes):
            return None
        if self._memory is not None and self._memory[0] == self._facts():
            return self._memory[1]
        story = None if job.membership.generation is None else self._story or write_story(job)
        self._issued_at = max(job.context.unix_time(), self._issued_at + 1e-3)  # The clock may be set back.
        return Reply("memory", write_memory(job, story, self._issued_at))

    def _keepers(self) -> Iterator[Member | Candidate]:
        generation, queue = self._job.membership.generation, self._job.membership.queue
        members = () if generation is None else generation.members[:: _stride(generation)]
        return chain(members, islice(queue.by_name.values(), _KEEPERS), queue.cordoned)

    def _peers_of_spare(self, generation: Generation) -> Peers:
        first, agent = generation.members[0], self._job.serving_agent
        secret = session_id(b"peers %b%d" % (first.session.id, generation.number))
        server_seat = None if agent is None else self._job.membership.seats.last_ranks.get(agent.name)
        run = 0.0 if self._job.record is None else self._job.record.run.started_at
        return Peers(generation.number, secret, server_seat, _as_peer(first), (), run=run)

    def _tell_peers(self, agent: Member | Candidate, common: Peers) -> None:
        neighbours = []
        if isinstance(agent, Member):
            members = agent.generation.members
            neighbours = [_as_peer(members[rank]) for rank in neighbours_of(agent.rank, len(members))]
        correction = self._job.context.link_correction(self._job.name, agent.session.expiry, common.secret)
        _tell(agent, Reply("peers", common._replace(neighbours=neighbours, correction=correction)))


def _stride(generation: Generation) -> int:
    """The keepers are spread over the racks."""
    return -(-generation.size // _KEEPERS)


def _as_peer(member: Member) -> Peer:
    return Peer(member.rank, member.spec.host, member.spec.address or "", member.spec.peer_port)


def _tell(agent: Member | Candidate, event: Reply | None) -> None:
    if event is not None and agent.spec.is_agent:
        agent.session.send(event)
