"""From a request on the wire to the rule that serves it."""

from __future__ import annotations

from typing import Any

from rdzv.protocol.errors import InvalidRequest
from rdzv.protocol.framing import TooLong
from rdzv.protocol.messages import JOB_STORE, LIVE_GENERATION, Profile, Terms
from rdzv.protocol.operations import check_arguments, check_join
from rendezvous.core.generation import Member
from rendezvous.core.limits import Limits, past_limit
from rendezvous.core.operator_requests import abort_job
from rendezvous.core.sessions import OK, Request
from rendezvous.core.store_requests import StoreRequests

_GROUP_OPERATIONS = frozenset({"barrier", "collective", "close", "members", "abort"})
_TERMS_END = len(Terms._fields)
_PROFILE_END = _TERMS_END + len(Profile._fields)


def check_request(operation: str, arguments: list[Any], limits: Limits) -> None:
    try:
        check_arguments(operation, arguments)
    except (TypeError, ValueError) as problem:
        if arguments and isinstance(arguments[-1], TooLong):
            fact = f"the number of items is {arguments[-1].count}"
            raise past_limit("max_request_keys", limits.max_request_keys, fact) from None
        raise InvalidRequest(str(problem)) from None


def dispatch(request: Request, operation: str, arguments: list[Any]) -> None:
    """Answer the request or park it. An `Error` raised here has changed nothing."""
    job = request.session.job
    if operation == "join":
        _join(request, arguments)
    elif operation == "history":
        request.answer(job.failures())
    elif operation == "meet":
        job.meetings.meet(request, *arguments)
    elif operation == "abort_job":
        abort_job(request, *arguments)
    else:
        _on_generation(request, operation, arguments[0], arguments[1:])


def _on_generation(request: Request, operation: str, number: int, rest: list[Any]) -> None:
    if operation == "pmi":
        _on_pmi(request, number, rest)
    elif operation == "members" and number == LIVE_GENERATION:
        membership = request.session.job.membership
        membership.onlookers.list_members(request, membership.generation)
    elif operation in _GROUP_OPERATIONS:
        if operation == "abort":
            _abort(request, number, rest)
        if member := _live_member(request, operation, number):
            _on_group(request, member, operation, rest)
    elif number == JOB_STORE:
        _on_store(request, request.session.job.store, operation, rest)
    elif member := _live_member(request, operation, number):
        _on_store(request, member.generation.store, operation, rest)


def _join(request: Request, arguments: list[Any]) -> None:
    terms, profile = Terms(*arguments[:_TERMS_END]), Profile(*arguments[_TERMS_END:_PROFILE_END])
    try:
        check_join(terms, profile)
    except ValueError as problem:
        raise InvalidRequest(str(problem)) from None
    if profile.address is None:
        profile = profile._replace(address=request.session.address)
    request.session.job.membership.join(request, terms, profile, arguments[_PROFILE_END])


def _abort(request: Request, number: int, arguments: list[Any]) -> None:
    """Make the report. The request then waits for the cause, as any other on a failing generation."""
    member = request.session.member
    if member is not None and member.generation.number == number:
        request.session.job.membership.abort(member, *arguments)


def _on_pmi(request: Request, number: int, arguments: list[Any]) -> None:
    """A bridge has a session of its own, so any session of the job may speak for a worker."""
    job = request.session.job
    if not 0 < number <= job.last_generation:
        raise InvalidRequest(f"{job.title} has no generation {number}")
    if ending := job.ending_of(number):
        request.answer(ending)
    else:
        assert job.membership.generation is not None
        job.membership.generation.pmi.serve(request, *arguments)


def _live_member(request: Request, operation: str, number: int) -> Member | None:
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
        finished = ending.payload[0] == "JobClosed"
        request.answer(OK if finished and operation == "close" else ending)
    return None


def _on_group(request: Request, member: Member, operation: str, arguments: list[Any]) -> None:
    generation = member.generation
    if operation == "barrier":
        generation.rounds.barrier(request, member, *arguments)
    elif operation == "collective":
        generation.rounds.collective(request, member, *arguments)
    elif operation == "close":
        request.session.job.membership.close(request, member)
    else:
        generation.list_members(request)


def _on_store(request: Request, store: StoreRequests, operation: str, arguments: list[Any]) -> None:
    if operation == "tcpstore":
        store.tcpstore.serve(request, *arguments)
        return
    keys = arguments[0]
    store.store.check_keys([keys] if isinstance(keys, str) else keys)
    getattr(store, operation)(request, *arguments)
