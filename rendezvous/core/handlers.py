"""One method for each operation of `rdzv.protocol.operations`, which passes it on to the package that has its rules.

A handler gets the request, the sender's job and the checked arguments. It answers the request or parks it, or raises an
`Error` before it has changed anything.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rdzv.protocol.errors import AuthError, FailureKind, InvalidRequest, JobClosed
from rdzv.protocol.messages import (
    JOB_STORE,
    LIVE_GENERATION,
    NO_JOB,
    About,
    Claim,
    Fault,
    JobSpec,
    Launch,
    LogQuery,
    MemberSpec,
    Policy,
    Progress,
    Steps,
    make_record,
)
from rdzv.protocol.operations import check_join
from rdzv.protocol.reports import decode_report
from rdzv.protocol.snapshots import Held, Mark, Offer, Report, Verdict
from rendezvous.core.base.requests import OK, PONG, Reply
from rendezvous.core.compat.pmi import Pmi
from rendezvous.core.compat.tcpstore import TcpStore
from rendezvous.core.jobs import steering
from rendezvous.core.jobs.job import Job
from rendezvous.core.jobs.memory import Memory
from rendezvous.core.jobs.named_job import NamedJob
from rendezvous.core.jobs.planned_stop import ANSWERS
from rendezvous.core.jobs.registry import JobRegistry
from rendezvous.core.kv.service import KeyValueService
from rendezvous.core.membership.causes import Cause
from rendezvous.core.membership.generation import Generation, Member
from rendezvous.core.membership.join_queue import Candidate
from rendezvous.core.session_manager import SessionManager
from rendezvous.core.sessions.session import LaneRequest
from rendezvous.core.sync.collectives import Collective
from rendezvous.core.views import hangs, record, status

_JOB_SPEC_END = len(JobSpec._fields)
_MEMBER_SPEC_END = _JOB_SPEC_END + len(MemberSpec._fields)
_VIEW_BYTES = 64 * 1024  # a guess, for back-pressure alone


def _on_store(method: Callable[..., None]) -> Callable[..., None]:
    """A store operation's first arguments are a generation, or `JOB_STORE`, and its key or keys."""

    def handler(_: Handlers, request: LaneRequest, job: Job, number: int, keys: str | list[str], *rest: Any) -> None:
        if number == JOB_STORE:
            kv = job.own_store
        elif member := live_member(request, job, number):
            kv = member.generation.kv
        else:
            return
        kv.limits.check_keys((keys,) if isinstance(keys, str) else keys)
        method(kv, request, keys, *rest)

    return handler


def _steering(function: Callable[..., None]) -> Callable[..., None]:
    return lambda _, request, job, *arguments: function(request, named(job), *arguments)


def _check_join(job_spec: JobSpec, spec: MemberSpec, policy: Policy | None) -> None:
    try:
        check_join(job_spec, spec, policy)
    except ValueError as problem:
        raise InvalidRequest(str(problem)) from None


class Handlers:
    def __init__(self, jobs: JobRegistry, sessions: SessionManager, server_facts: dict[str, object]) -> None:
        self._jobs = jobs
        self._sessions = sessions
        self._server_facts = server_facts

    # Membership

    def join(self, request: LaneRequest, job: Job, *arguments: Any) -> None:
        session = request.session
        assert session.connection is not None
        fault = arguments[_MEMBER_SPEC_END]
        job.join(self._candidate(request, job, arguments), fault and Fault(*fault))
        if session.attempt == 1:
            job.context.batch.first_joins[session.connection] = session.ttl

    def reclaim(self, request: LaneRequest, job: Job, *arguments: Any) -> None:
        claimant = self._candidate(request, job, arguments)
        job_spec, spec = claimant.job_spec, claimant.spec
        *fields, memory = arguments[_MEMBER_SPEC_END:-2]
        claim = Claim._make(fields)
        claim = claim._replace(fault=claim.fault and Fault(*claim.fault))
        is_possible = job_spec.min_size <= claim.size == job_spec.usable(claim.size) and spec.rank in (None, claim.seat)
        if not is_possible or max(claim.seat, claim.failed_rank, claim.server_seat or 0) >= claim.size:
            raise InvalidRequest(f"no generation of {job_spec.describe_size()} could have had that seat")
        named(job).reclaim(claimant, claim, memory and Memory(*memory))

    def _candidate(self, request: LaneRequest, job: Job, arguments: tuple[Any, ...]) -> Candidate:
        """The arguments that a join and a claim begin and end with."""
        assert request.session.connection is not None
        name, host, address, port, rank, *rest = arguments[_JOB_SPEC_END:_MEMBER_SPEC_END]
        address = address or self._sessions.connections[request.session.connection].address
        spec = make_record(MemberSpec, (name, host, address, port, rank, *rest))
        policy, launch = arguments[-2] and Policy(*arguments[-2]), arguments[-1] and Launch(*arguments[-1])
        job_spec = job.membership.job_spec  # members that agree share one object, which is checked only once
        if job_spec is None or job_spec != arguments[:_JOB_SPEC_END]:
            job_spec = JobSpec(*arguments[:_JOB_SPEC_END])
        if job_spec is not job.membership.job_spec or rank is not None:
            _check_join(job_spec, spec, policy)
        return Candidate(request, job_spec, spec, policy, launch)

    quit = _steering(steering.quit_job)

    def remind(self, request: LaneRequest, job: Job, is_spare: bool, memory: list[Any] | None) -> None:
        named(job).remind(request, is_spare, Memory(*memory) if memory else None)

    def warn(self, request: LaneRequest, job: Job, number: int, text: str) -> None:
        if member := unended_member(request, job, number):
            named(job).briefings.pass_on_warning(member, text)
        request.answer(OK)

    def members(self, request: LaneRequest, job: Job, number: int) -> None:
        if number == LIVE_GENERATION:
            job.list_members(request)
        elif member := live_member(request, job, number):
            member.generation.list_members(request)

    def close(self, request: LaneRequest, job: Job, number: int) -> None:
        if member := live_member(request, job, number, is_close=True):
            member.generation.close(request, member)
            if member.generation.waiting:
                job.membership.tell_waiting()

    def abort(self, request: LaneRequest, job: Job, number: int, fault: list[Any], final: bool) -> None:
        member = job.membership.seats.by_session.get(request.session)
        if member is not None and member.generation.number == number:
            job.abort(member, Fault(*fault), final)
        live_member(request, job, number)  # it waits for the first cause, like any request on a failing generation

    def give_up(self, request: LaneRequest, job: Job, number: int, fault: list[Any], exit_code: int) -> None:
        member = job.membership.seats.by_session.get(request.session)
        if member is not None and member.generation.number == number:
            steering.give_up(named(job), member, Fault(*fault), exit_code)
        live_member(request, job, number)

    def host_check(self, request: LaneRequest, job: Job, host: str, problem: str | None) -> None:
        if kept := job.participants.kept_outcomes.get(request.session):
            request.answer(kept)
            return
        steering.note_check(request.session, named(job), host, problem)
        self._jobs.settle()  # The answer is whether the job goes on without this host.
        request.answer(ANSWERS[job.state == "running" or job.membership.backoff_seconds_left > 0])

    def plan_stop(self, request: LaneRequest, job: Job, number: int, kind: FailureKind, reason: str) -> None:
        if member := live_member(request, job, number):
            cause = Cause(member.rank, kind, reason, job.context.now)
            request.commit(ANSWERS[named(job).plan_stop(member.generation, cause)])

    def should_stop(self, request: LaneRequest, job: Job, number: int, rewinds: int, step: int | None) -> None:
        stop = job.root.planned_stop
        if stop is not None and stop.has_asked(request.session, number):
            stop.note_position(request, None if step is None else (rewinds, step))
        elif live_member(request, job, number):
            request.answer(ANSWERS[False])

    def await_signal(self, request: LaneRequest, job: Job, number: int) -> None:
        stop = job.root.planned_stop
        if stop is not None and stop.has_asked(request.session, number):
            stop.await_signal(request)
        elif live_member(request, job, number):
            request.answer(OK)

    def history(self, request: LaneRequest, job: Job) -> None:
        request.answer(job.history.failures())

    # An agent's word on its workers. It says all again, so the replies need not wait for the journal's confirmation.

    def progress(self, request: LaneRequest, job: Job, number: int, *summary: Any) -> None:
        if (member := unended_member(request, job, number)) and job.watch is not None:
            job.watch.note_progress(member, make_record(Progress, (*summary[:-1], None)))
        if summary[-1] is not None:
            named(job).note_steps(request.session, number, Steps(*summary[-1]))
        request.answer(PONG)

    def report(self, request: LaneRequest, job: Job, number: int, serial: int, report: bytes) -> None:
        if (member := unended_member(request, job, number)) and job.watch is not None:
            job.watch.add_report(member, serial, decode_report(report))
        request.answer(PONG)

    def lines(self, request: LaneRequest, job: Job, serial: int, lines: list[list[Any]], note: str) -> None:
        named(job).logs.add(request.session, serial, lines, note)
        request.answer(PONG)

    def describe(self, request: LaneRequest, job: Job, *about: str) -> None:
        if request.session in job.membership.seats.by_session:
            named(job).describe(About(*about))
        request.answer(OK)

    def subscribe(self, request: LaneRequest, job: Job, runs_server: bool, had: list[str]) -> None:
        named(job).events.subscribe(request.session, runs_server, had)
        request.answer(PONG)

    # Snapshots

    def offer(self, request: LaneRequest, job: Job, number: int, run: float, floor: list[int], *rest: Any) -> None:
        offer, generation = Offer(run, Mark(*floor), list(map(Held.of, rest[0])), *rest[1:]), job.membership.generation
        if not offer.layouts:  # It has no seat.
            if (
                generation is None
                or generation.number != number
                or unended_member(request, job, number)
                or generation.ended
            ):
                request.answer(OK)
            else:
                named(job).snapshots_of(generation).offer(request, offer)
        elif member := live_member(request, job, number):
            if len(offer.layouts) != member.spec.slots:
                raise InvalidRequest(f"this member has {member.spec.slots} slots, and needs a layout for each")
            named(job).snapshots_of(member.generation).offer(request, offer)

    def snapshot(self, request: LaneRequest, job: Job, number: int, previous: list[Any], *rest: Any) -> None:
        if member := live_member(request, job, number):
            named(job).snapshots_of(member.generation).report(request, Report(Verdict(*previous), *rest))

    def outdate(self, request: LaneRequest, job: Job, number: int, call: int, refusal: str) -> None:
        if member := unended_member(request, job, number):
            named(job).snapshots_of(member.generation).outdate(call, refusal)
        request.answer(OK)

    # Barriers and collectives

    def barrier(self, request: LaneRequest, job: Job, number: int, name: str, ranges: list[int]) -> None:
        if member := live_member(request, job, number):
            member.generation.rounds.barrier(request, member.rank, name, ranges)

    def collective(
        self, request: LaneRequest, job: Job, number: int, kind: str, root: int, pickle: bool, parts: list[bytes]
    ) -> None:
        if member := live_member(request, job, number):
            member.generation.rounds.collective(request, Collective(kind, root, pickle, member.rank), parts)

    def too_large(
        self, request: LaneRequest, job: Job, number: int, kind: str, root: int, pickle: bool, size: int
    ) -> None:
        if member := live_member(request, job, number):
            member.generation.rounds.too_large(request, Collective(kind, root, pickle, member.rank), size)

    def meet(self, request: LaneRequest, job: Job, name: str, size: int, rank: int | None, host: str) -> None:
        job.standalone_barriers.arrive(request, name, size, rank, host)

    # The store

    set = _on_store(KeyValueService.set)
    multi_set = _on_store(KeyValueService.multi_set)
    add = _on_store(KeyValueService.add)
    append = _on_store(KeyValueService.append)
    compare_set = _on_store(KeyValueService.compare_set)
    delete = _on_store(KeyValueService.delete)
    get = _on_store(KeyValueService.get)
    multi_get = _on_store(KeyValueService.multi_get)
    wait = _on_store(KeyValueService.wait)
    check = _on_store(KeyValueService.check)
    keys = _on_store(KeyValueService.keys)
    queue_push = _on_store(KeyValueService.queue_push)
    queue_pop = _on_store(KeyValueService.queue_pop)
    queue_len = _on_store(KeyValueService.queue_len)

    # Other protocols, carried by a relay or a bridge

    def tcpstore(self, request: LaneRequest, job: Job, number: int, *command: Any) -> None:
        if number == JOB_STORE:
            TcpStore.of(job.own_store).serve_relayed(request, *command)
        elif generation := unended_generation(request, job, number):
            if generation.live:
                TcpStore.of(generation.kv).serve_relayed(request, *command)
            else:
                generation.held.add(request)

    def pmi(self, request: LaneRequest, job: Job, number: int, rank: int, turn: int, line: bytes) -> None:
        if generation := unended_generation(request, job, number):
            Pmi.of(generation).serve(request, rank, turn, line)

    # Operators

    def status(self, request: LaneRequest, job: Job, view: str, of_workers: bool, offset: int, limit: int) -> None:
        job.viewers.add(request.session)
        found: object
        if view == "server":
            found = status.server(self._server_facts, job.context.limits, len(self._sessions.connections))
        elif view != "jobs":
            found = status.of_job(job, view, of_workers, offset, limit)
        elif job.name == NO_JOB:  # Only the server's token opens it.
            found = status.jobs(self._jobs, offset, limit)
        else:
            raise AuthError("a session of one job cannot list the jobs")
        request.answer(Reply("ok", found, _VIEW_BYTES))

    def hosts(self, request: LaneRequest, job: Job, number: int, offset: int, limit: int) -> None:
        job.viewers.add(request.session)
        request.answer(Reply("ok", record.hosts(job, number, offset, limit), _VIEW_BYTES))

    def stacks(self, request: LaneRequest, job: Job) -> None:
        job.viewers.add(request.session)
        if job.watch is None or job.state != "running":
            state = job.state if job.is_known else "not on this server"
            raise InvalidRequest(f"{job.title} is {state}, so it has no stacks; `rdzv status` has those of past hangs")
        job.watch.list_stacks(request, lambda found: Reply("ok", hangs.stacks(found), found.weight))

    def find(self, request: LaneRequest, job: Job, word: str, offset: int, limit: int) -> None:
        job.viewers.add(request.session)
        request.answer(Reply("ok", status.members(job, offset, limit, word), _VIEW_BYTES))

    def logs(self, request: LaneRequest, job: Job, *query: Any) -> None:
        job.viewers.add(request.session)
        named(job).ask_for_logs(request, LogQuery(*query))

    def abort_job(self, request: LaneRequest, job: Job, reason: str) -> None:
        steering.abort_job(request, job, reason)

    def drop_job(self, request: LaneRequest, job: Job, reason: str) -> None:
        steering.drop_job(request, named(job), reason, self._jobs, self._sessions.evict)

    restart_job = _steering(steering.restart_job)
    cordon = _steering(steering.cordon)
    uncordon = _steering(steering.uncordon)


# An old generation can change nothing. A request that does not get past one of these checks is answered or parked.


def live_member(request: LaneRequest, job: Job, number: int, is_close: bool = False) -> Member | None:
    """The sender, if it is a member of this generation and that is live."""
    member = job.membership.seats.by_session.get(request.session)
    if member is not None and member.generation.number == number and member.generation.live:
        return member
    if number not in job.participants.generations.get(request.session, ()):
        raise InvalidRequest(f"this session is not a member of generation {number}")
    if (ending := job.ending_of(number)) is None:
        assert job.membership.generation is not None
        job.membership.generation.held.add(request)
    else:
        request.answer(OK if is_close and isinstance(ending, JobClosed) else Reply.of_error(ending))
    return None


def unended_member(request: LaneRequest, job: Job, number: int) -> Member | None:
    """The sender, also while its generation is failing. Unlike the others here, it leaves the request to the caller."""
    member = job.membership.seats.by_session.get(request.session)
    return member if member is not None and member.generation.number == number and not member.generation.ended else None


def unended_generation(request: LaneRequest, job: Job, number: int) -> Generation | None:
    """For a relay or a bridge, which speaks for a worker over a session that is no member."""
    if not 0 < number <= job.last_generation:
        raise InvalidRequest(f"{job.title} has no generation {number}")
    if ending := job.ending_of(number):
        request.answer(Reply.of_error(ending))
        return None
    return job.membership.generation


def named(job: Job) -> NamedJob:
    if not isinstance(job, NamedJob):
        raise InvalidRequest("a worker's session cannot do this, which is for its agent or an operator")
    return job
