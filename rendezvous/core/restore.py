"""Rebuilding the state from the rows that the core's changes left.

    floor                           the highest generation number of any job whose name is forgotten
    retired/NAME                    the last generation number of a dropped job
    farewell/ID                     a session that has lately said goodbye
    job/NAME                        last generation number, terms, restarts, outcome
      child/NUMBER                  the job of that generation's workers, with rows like any other
      ending/NUMBER                 how a generation ended
      store/...                     value/KEY, and item/SERIAL for what is in a queue
      reply/SERIAL                  a large reply that lanes share
      session/ID                    ttl, grace, whether it joined, its last generations, its job's outcome, last attempt
        LANE                        a request's id, and its reply or the serial of that
      generation                    number, cause, whether it closes the job, whether it has ended, its workers' report
        member/RANK                 session, profile, whether it stayed, whether it still has its seat
        store/..., pmi/...          as above; pmi.py lists the keys of the second
        round/SERIAL                key, collective, refusal
          RANK                      the id and lane of the arrival's request, and its parts

Connections, the lobby and requests that wait for a key have no rows: clients send those again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from rdzv.protocol.framing import Reply
from rdzv.protocol.messages import Profile, Terms
from rendezvous.core.causes import Cause
from rendezvous.core.collectives import Collective
from rendezvous.core.context import Context
from rendezvous.core.generation import Generation, Member
from rendezvous.core.jobs import Job, Jobs
from rendezvous.core.rounds import RoundKey, parts_weight
from rendezvous.core.rows import Rows
from rendezvous.core.sessions import Request, Session
from rendezvous.core.store import Store


def restore(root: Rows, context: Context, jobs: Jobs) -> Iterator[Session]:
    for name, node in root["job"].children.items():
        job = jobs.add(name, 0)
        _restore_job(job, node)
        yield from job.sessions
        for number, child in node["child"].children.items():
            _restore_job(job.child(number), child)
            yield from job.child(number).sessions
    (jobs.generation_floor,) = root["floor"].row or (0,)
    jobs.retired = {name: node.row[0] for name, node in root["retired"].children.items()}
    for job in list(jobs.by_name.values()):
        jobs.drop_when_idle(job)


def _restore_job(job: Job, node: Rows) -> None:
    job.last_generation, terms, job.membership.restarts, outcome = node.row
    job.outcome = _error(outcome)
    generation = node["generation"]
    named_by_serial = (node["store"]["item"], node["reply"], generation["store"]["item"], generation["round"])
    job.context.last_serial = max(job.context.last_serial, *(max(each.children, default=0) for each in named_by_serial))
    for number, ending in node["ending"].in_order():
        job.remember(number, Reply("error", ending.row[0]))
    _restore_store(job.store.store, node["store"])

    shared = {serial: Reply(*reply.row) for serial, reply in node["reply"].children.items()}
    sessions = {
        session_id: _restore_session(job, session_id, child, shared)
        for session_id, child in node["session"].children.items()
    }
    job.sessions = dict.fromkeys(sessions.values())
    if generation.row:
        job.membership.terms = Terms(*terms)
        _restore_generation(job, generation, sessions)


def _restore_store(store: Store, node: Rows) -> None:
    store.load(
        ((key, child.row[0]) for key, child in node["value"].children.items()),
        ((serial, *child.row) for serial, child in node["item"].in_order()),
    )


def _restore_session(job: Job, session_id: bytes, node: Rows, shared: Mapping[int, Reply]) -> Session:
    ttl, reconnect_grace, applied, generations, outcome, attempt = node.row
    session = Session(job, session_id, ttl, reconnect_grace)
    session.applied, session.generations, session.outcome = applied, tuple(generations), _error(outcome)
    session.attempt = attempt
    for lane, child in node.children.items():
        request = _restore_request(session, child.row[0], lane)
        match child.row[1:]:
            case [serial]:
                request.kept = shared[serial]
                job.replies.hold(shared[serial], serial)
            case [kind, payload]:
                request.kept = Reply(kind, payload)
    return session


def _restore_request(session: Session, request_id: int, lane: int) -> Request:
    request = Request(session, request_id, lane)
    request.listening = False
    last = session.lanes.get(lane)
    if last is None or last.id < request_id:
        session.lanes[lane] = request
    return request


def _restore_generation(job: Job, node: Rows, sessions: Mapping[bytes, Session]) -> None:
    membership = job.membership
    number, cause, closes_job, ended, suspect = node.row
    generation = membership.generation = Generation(membership, number)
    generation.live, generation.ended = not ended, ended
    for rank, child in node["member"].in_order():
        session_id, profile, stayed, seated = child.row
        session = sessions.get(session_id) or Session(job, session_id, 0, 0)  # a stand-in for one that has gone
        member = Member(generation, rank, session, Profile(*profile), stayed)
        generation.members.append(member)
        membership.last_ranks[member.profile.name] = rank
        if seated:
            membership.seat(member)
            membership.disconnected(session)
    _restore_store(generation.store.store, node["store"])
    _restore_store(generation.pmi.store, node["pmi"])
    for serial, child in node["round"].in_order():
        _restore_round(generation, serial, child)
    if ended:
        membership.keep_seats()
    elif cause is not None:
        generation.report(Cause(*cause)._replace(at=job.context.now), closes_job)
    elif suspect is not None:
        generation.suspect(Cause(*suspect)._replace(at=job.context.now))


def _restore_round(generation: Generation, serial: int, node: Rows) -> None:
    (kind, name, ranges), collective, refusal = node.row
    rounds = generation.rounds
    round_ = rounds.start(RoundKey(kind, name, tuple(ranges)), collective and Collective(*collective), serial)
    round_.refusal = _error(refusal)
    for rank, child in node.children.items():
        request_id, lane, parts = child.row
        request = _restore_request(generation.members[rank].session, request_id, lane)
        request.generation = generation.number
        rounds.charge(round_, parts_weight(parts))
        round_.arrive(rank, request, parts)
        if round_.refusal:  # it has had its answer
            request.wait = None
            round_.requests.clear()


def _error(payload: Any) -> Reply | None:
    return None if payload is None else Reply("error", payload)
