"""From a request on the wire to the rule that serves it.

A rule takes the request and its checked arguments, and answers or parks it. An `Error` from it has changed nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from rdzv.protocol.bounded import TooLong
from rdzv.protocol.errors import Error, InvalidRequest
from rdzv.protocol.messages import JOB_STORE, LIVE_GENERATION, JobSpec, Launch, MemberSpec, make_record
from rdzv.protocol.operations import check_join, fault_in
from rendezvous.core.generation import Generation, Member
from rendezvous.core.launches import Arrival
from rendezvous.core.limits import Limits, past_limit
from rendezvous.core.operator_requests import abort_job
from rendezvous.core.sessions import OK, Request
from rendezvous.core.store_requests import StoreRequests

Rule = Callable[[Request, list[Any]], None]

_TERMS_END = len(JobSpec._fields)
_STORE_OPERATIONS = (
    *("set", "multi_set", "add", "append", "compare_set", "delete", "queue_push", "queue_pop"),
    *("get", "multi_get", "wait", "check", "keys", "queue_len"),
)


def refusal_of(operation: str, arguments: list[Any], limits: Limits) -> Error:
    """For arguments that were not accepted."""
    if arguments and isinstance(arguments[-1], TooLong):
        return past_limit("max_request_keys", limits.max_request_keys, f"the number of items is {arguments[-1].count}")
    return InvalidRequest(str(fault_in(operation, arguments)))


def _join(request: Request, arguments: list[Any]) -> None:
    session = request.session
    membership = session.job.membership
    name, host, address, port, rank, slots, role, topology, reason = arguments[_TERMS_END:]
    profile = make_record(MemberSpec, (name, host, address or session.address, port, rank, slots, role, topology))
    terms = membership.terms
    if terms is None or terms != tuple(arguments[:_TERMS_END]):
        terms = JobSpec(*arguments[:_TERMS_END])
    if terms is not membership.terms or rank is not None:
        try:
            check_join(terms, profile)
        except ValueError as problem:
            raise InvalidRequest(str(problem)) from None
    membership.join(request, terms, profile, reason)
    session.context.welcomes.hold_back(session)


def _join_launch(request: Request, arguments: list[Any]) -> None:
    joining, launch = arguments[: -len(Launch._fields)], Launch(*arguments[-len(Launch._fields) :])
    if request.session.outcome is not None:  # it had joined, and was away when the job closed
        request.answer(request.session.outcome)
    else:
        min_size = JobSpec(*joining[:_TERMS_END]).smallest
        request.session.job.launches.arrive(Arrival(request, launch, min_size, partial(_join, request, joining)))


def _history(request: Request, arguments: list[Any]) -> None:
    request.answer(request.session.job.failures())


def _meet(request: Request, arguments: list[Any]) -> None:
    request.session.job.meetings.meet(request, *arguments)


def _pmi(request: Request, arguments: list[Any]) -> None:
    """A bridge has a session of its own, so any session of the job may speak for a worker."""
    number, rank, turn, line = arguments
    if generation := _unended_generation(request, number):
        generation.pmi.serve(request, rank, turn, line)


def _members(request: Request, arguments: list[Any]) -> None:
    (number,) = arguments
    if number == LIVE_GENERATION:
        membership = request.session.job.membership
        membership.onlookers.list_members(request, membership.generation)
    elif member := _live_member(request, number):
        member.generation.list_members(request)


def _barrier(request: Request, arguments: list[Any]) -> None:
    number, name, ranges = arguments
    if member := _live_member(request, number):
        member.generation.rounds.barrier(request, member, name, ranges)


def _collective(request: Request, arguments: list[Any]) -> None:
    number, kind, root, pickle, parts = arguments
    if member := _live_member(request, number):
        member.generation.rounds.collective(request, member, kind, root, pickle, parts)


def _too_large(request: Request, arguments: list[Any]) -> None:
    number, *collective = arguments
    if member := _live_member(request, number):
        member.generation.rounds.too_large(request, member, *collective)


def _close(request: Request, arguments: list[Any]) -> None:
    if member := _live_member(request, arguments[0], closing=True):
        request.session.job.membership.close(request, member)


def _abort(request: Request, arguments: list[Any]) -> None:
    """The request then waits for the cause, as any other on a failing generation."""
    number, *report = arguments
    member = request.session.member
    if member is not None and member.generation.number == number:
        request.session.job.membership.abort(member, *report)
    _live_member(request, number)


def _tcpstore(request: Request, arguments: list[Any]) -> None:
    """A worker's relay has a session of its own, so any session of the job may use a generation that is live."""
    number, *command = arguments
    job = request.session.job
    if number == JOB_STORE:
        job.store.tcpstore.serve_relayed(request, *command)
    elif generation := _unended_generation(request, number):
        request.generation = number
        if generation.live:
            generation.store.tcpstore.serve_relayed(request, *command)
        else:
            generation.hold(request)


def _on_store(operation: str) -> Rule:
    def rule(request: Request, arguments: list[Any]) -> None:
        number, keys, *rest = arguments
        if store := _store_of(request, number):
            store.store.check_keys((keys,) if isinstance(keys, str) else keys)
            getattr(store, operation)(request, keys, *rest)

    return rule


def _store_of(request: Request, number: int) -> StoreRequests | None:
    if number == JOB_STORE:
        return request.session.job.store
    member = _live_member(request, number)
    return None if member is None else member.generation.store


def _unended_generation(request: Request, number: int) -> Generation | None:
    """The fence for a session that need not be a member. A request that does not get past is answered here."""
    job = request.session.job
    if not 0 < number <= job.last_generation:
        raise InvalidRequest(f"{job.title} has no generation {number}")
    if ending := job.ending_of(number):
        request.answer(ending)
        return None
    return job.membership.generation


def _live_member(request: Request, number: int, closing: bool = False) -> Member | None:
    """The fence: only a member of a live generation gets past. Any other request is dealt with here."""
    session = request.session
    request.generation = number
    member = session.member
    if member is not None and member.generation.number == number and member.generation.live:
        return member
    if number not in session.generations:
        raise InvalidRequest(f"this session is not a member of generation {number}")
    ending = session.job.ending_of(number)
    if ending is None:
        assert session.job.membership.generation is not None
        session.job.membership.generation.hold(request)
    else:
        request.answer(OK if closing and ending.payload[0] == "JobClosed" else ending)
    return None


RULES: dict[str, Rule] = {
    "join": _join,
    "join_launch": _join_launch,
    "history": _history,
    "meet": _meet,
    "abort_job": lambda request, arguments: abort_job(request, *arguments),
    "pmi": _pmi,
    "members": _members,
    "barrier": _barrier,
    "collective": _collective,
    "too_large": _too_large,
    "close": _close,
    "abort": _abort,
    "tcpstore": _tcpstore,
    **{operation: _on_store(operation) for operation in _STORE_OPERATIONS},
}
