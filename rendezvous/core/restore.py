"""Rebuilding the state from the rows that the core's changes left.

    floor                           the highest generation number of any job whose name is forgotten
    retired/NAME                    the last generation number of a dropped job
    farewell/ID                     a session that has lately said goodbye
    aside/NAME/INDEX/...            the rows of a job that could not be restored, as they were
    job/NAME                        last generation number, terms, restarts, outcome
      child/NUMBER                  the job of that generation's workers, with rows like any other
      launch                        present once the latest launch has ended
        AGENT                       the launch id and the command of one of its agents
      ending/NUMBER                 how a generation ended
      store/...                     value/KEY, value/KEY/INDEX for what was appended, item/SERIAL for a queue's item
      reply/SERIAL                  a large reply that lanes share, or a large outcome that sessions do
      session/ID                    ttl, grace, whether it joined, its last generations, its job's outcome or the
                                    serial of that, last attempt
        LANE                        a request's id, and its reply or the serial of that
      generation                    number, cause, whether it closes the job, whether it has ended, its workers' report
        member/RANK                 session, profile, whether it stayed, whether it still has its seat
        gone/RANK                   whether that member was reported to have died or to have left
        store/..., pmi/...          as above; pmi.py lists the keys of the second
        round/SERIAL                key, collective, refusal
          RANK                      the id and lane of the arrival's request, and its parts

Connections, the lobby and requests that wait for a key have no rows: clients send those again.
"""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from rdzv.protocol.errors import JobClosed
from rdzv.protocol.framing import Reply
from rdzv.protocol.messages import JobSpec, MemberSpec
from rendezvous.core.batch import Notice
from rendezvous.core.causes import Cause
from rendezvous.core.collectives import Collective
from rendezvous.core.context import Context
from rendezvous.core.generation import Generation, Member
from rendezvous.core.invariants import check_jobs
from rendezvous.core.jobs import Job, Jobs
from rendezvous.core.rounds import RoundKey, parts_weight
from rendezvous.core.rows import Rows
from rendezvous.core.sessions import Request, Session
from rendezvous.core.store import Store
from rendezvous.core.wording import quote


def restore(root: Rows, context: Context, jobs: Jobs) -> list[Session]:
    """The batch is left with the changes that mend the rows, and with nothing else."""
    (jobs.generation_floor,) = root["floor"].row or (0,)
    jobs.retired = {name: node.row[0] for name, node in root["retired"].children.items()}
    jobs.set_aside = set(root["aside"].children)
    for name in jobs.set_aside:
        text = f"rows of job {name!r} that could not be restored are kept aside, until `rdzv abort --drop` frees them"
        context.batch.notices.append(Notice(text, logging.WARNING, "rows_kept_aside", name))
    for name, node in root["job"].children.items():
        try:
            with context.undone_on_error():
                _restore_with_children(jobs, context, name, node)
        except Exception as error:
            _set_aside(jobs, context, name, root, error)
    for job in list(jobs.by_name.values()):
        jobs.drop_when_idle(job)
    return [session for job in jobs.by_name.values() for each in job.with_children() for session in each.sessions]


def _restore_with_children(jobs: Jobs, context: Context, name: str, node: Rows) -> None:
    with context.without_rows():
        job = jobs.add(name, 0)
        nodes = {job: node} | {job.child(number): child for number, child in node["child"].children.items()}
        for each, its_node in nodes.items():
            _restore_job(each, its_node)
    for each, its_node in nodes.items():
        _drop_orphans(each, its_node)
        each.membership.start_afresh_if_deserted()  # only spares were left, and those have no rows
    check_jobs([job])


def _set_aside(jobs: Jobs, context: Context, name: str, root: Rows, error: Exception) -> None:
    """Move the job's rows out of the way, and leave it closed as failed, so that its status says why."""
    node = root["job"][name]
    context.drop(("job", name))
    for path, row in node.items(("aside", name, len(root["aside"][name].children))):
        context.save(path, row)
    jobs.set_aside.add(name)
    numbers = [*node.row[:1], *node["generation"].row[:1], *node["ending"].children, jobs.generation_floor]
    job = jobs.add(name, max(number for number in numbers if isinstance(number, int)))
    reason = f"its stored rows could not be restored, and are kept aside ({type(error).__name__}: {quote(str(error))})"
    job.log("job_set_aside", reason, logging.ERROR)
    job.close(Reply.of_error(JobClosed(f"{job.title} failed: {reason}", True, reason)))


def _drop_orphans(job: Job, node: Rows) -> None:
    """Format 1 may hold a reply for a member that had gone, with no row of its session."""
    for session_id, child in node["session"].children.items():
        if not child.row:
            job.context.drop((*job.path, "session", session_id))
    for serial in node["reply"].children.keys() - job.replies.serials():
        job.context.drop((*job.path, "reply", serial))


def _restore_job(job: Job, node: Rows) -> None:
    job.last_generation, terms, job.membership.restarts, outcome = node.row
    job.outcome = _error(outcome)
    generation = node["generation"]
    named_by_serial = (node["store"]["item"], node["reply"], generation["store"]["item"], generation["round"])
    job.context.last_serial = max(job.context.last_serial, *(max(each.children, default=0) for each in named_by_serial))
    for number, ending in node["ending"].in_order():
        job.remember(number, Reply("error", ending.row[0]))
    _restore_store(job.store.store, node["store"])
    for agent, child in node["launch"].children.items():
        job.launches.remember(agent, *child.row)
    if node["launch"].row and job.outcome is not None:
        job.launches.resume_ended(job.outcome)
    shared = {serial: Reply(*reply.row) for serial, reply in node["reply"].children.items()}
    sessions = {
        session_id: _restore_session(job, session_id, child, shared)
        for session_id, child in node["session"].children.items()
        if child.row
    }
    job.sessions = dict.fromkeys(sessions.values())
    if generation.row:
        job.membership.terms = JobSpec(*terms)
        _restore_generation(job, generation, sessions)


def _restore_store(store: Store, node: Rows) -> None:
    store.load(
        ((key, _pieces(child)) for key, child in node["value"].children.items()),
        ((serial, *child.row) for serial, child in node["item"].in_order()),
    )


def _pieces(value: Rows) -> list[bytes]:
    return [value.row[0], *(piece.row[0] for _, piece in value.in_order())]


def _restore_session(job: Job, session_id: bytes, node: Rows, shared: Mapping[int, Reply]) -> Session:
    ttl, reconnect_grace, applied, generations, outcome, attempt = node.row
    session = Session(job, session_id, ttl, reconnect_grace)
    session.applied, session.generations, session.attempt = applied, tuple(generations), attempt
    if isinstance(outcome, int):
        session.outcome = shared[outcome]
        job.replies.hold(shared[outcome], outcome)
    else:
        session.outcome = _error(outcome)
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
    generation = membership.generation = Generation(membership, number, len(node["member"].children))
    generation.live, generation.ended = not ended, ended
    generation.gone = {rank: child.row[0] for rank, child in node["gone"].children.items()}
    for rank, child in node["member"].in_order():
        session_id, profile, stayed, seated = child.row
        session = sessions.get(session_id) or Session(job, session_id, 0, 0)  # a stand-in for one that has gone
        member = Member(generation, rank, session, MemberSpec(*profile), stayed)
        generation.members.append(member)
        membership.last_ranks[member.profile.name] = rank
        if seated:
            membership.seat(member)
            membership.disconnected(session)
    _restore_store(generation.store.store, node["store"])
    _restore_store(generation.pmi.store, node["pmi"])
    for serial, child in node["round"].in_order():
        _restore_round(generation, serial, child)
    _forget_lanes_of_departed(generation)
    if ended:
        membership.keep_seats()
    elif cause is not None:
        generation.report(Cause(*cause)._replace(at=job.context.now), closes_job)
    elif suspect is not None:
        generation.suspect(Cause(*suspect)._replace(at=job.context.now))


def _forget_lanes_of_departed(generation: Generation) -> None:
    """Their arrivals stand, but a reply that was kept for one would be a row without a session."""
    for member in generation.members:
        if member.session not in member.session.job.sessions:
            member.session.lanes.clear()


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
