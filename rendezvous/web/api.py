"""The JSON API. A job's name is a parameter, not part of the path, since it may be `..` or hold slashes."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from functools import partial

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rdzv.protocol.errors import AuthError, InvalidRequest, error_from_wire
from rdzv.protocol.messages import PAGE_LENGTH_MAX, LogQuery
from rdzv.protocol.operations import INT64_MAX
from rdzv.protocol.tokens import is_job_token
from rendezvous.core.base.requests import Reply, Request
from rendezvous.core.core import Core
from rendezvous.core.jobs.job import Job
from rendezvous.core.jobs.named_job import NamedJob
from rendezvous.core.sessions.access import Access
from rendezvous.core.views import record, status
from rendezvous.web.state import ServerState

VIEWS = ("jobs", "job", "hosts", "logs", *status.PAGED_VIEWS)
_ONLY_FOR = {"generation": ("hosts", "logs"), "find": ("members",), "rank": ("logs",), "host": ("logs",)}


class Query(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    job: str | None = Field(default=None, min_length=1, max_length=255)
    workers: bool = False
    generation: int | None = Field(default=None, ge=1, le=INT64_MAX)
    find: str = Field(default="", max_length=255)
    rank: int | None = Field(default=None, ge=0, lt=2**31)
    host: str | None = Field(default=None, min_length=1, max_length=255)
    offset: int = Field(default=0, ge=0)
    limit: int = Field(default=100, ge=1, le=PAGE_LENGTH_MAX)

    def for_logs(self, latest: int) -> LogQuery:
        number, ranks = self.generation or latest, None if self.rank is None else [self.rank, self.rank + 1]
        return LogQuery(number, number, ranks, self.host, self.limit)


class _Answer(Request):
    def __init__(self) -> None:
        self.wait, self.reply = None, asyncio.get_running_loop().create_future()

    def answer(self, reply: Reply) -> None:
        if not self.reply.done():
            self.reply.set_result(reply)

    commit = answer


class Api:
    def __init__(self, state: Callable[[], ServerState], access: Access) -> None:
        self._state = state
        self._access = access

    def add_routes(self, router: web.UrlDispatcher) -> None:
        for view in VIEWS:
            router.add_get(f"/api/v1/{view}", partial(self._serve, view))

    async def _serve(self, view: str, request: web.Request) -> web.Response:
        if view == "jobs":
            check_opens_all(request, self._access)
        query = query_of(request, view)
        if view == "jobs":
            return web.json_response(status.jobs(self._core().jobs, query.offset, query.limit))
        job = self._job_of(request, query)
        return web.json_response(await self._logs(job, query) if view == "logs" else _look(job, view, query))

    async def _logs(self, job: Job, query: Query) -> object:
        assert isinstance(job.root, NamedJob)
        answer, now = _Answer(), self._state().begin_serving()
        self._core().ask_for_logs(job.root, answer, query.for_logs(record.last_generation(job.root)), now)
        if (reply := await answer.reply).kind == "error":
            raise Refusal(503, str(error_from_wire(reply.payload)))
        return reply.payload

    def _job_of(self, request: web.Request, query: Query) -> Job:
        assert query.job is not None
        self._access.check(token_of(request), query.job)
        job: Job | None = self._core().jobs.for_view(query.job)
        if job is None:
            raise Refusal(404, f"this server does not know job {query.job!r}")
        if query.workers and (job := job.workers_job) is None:
            raise Refusal(404, f"job {query.job!r} has no workers that use rdzv")
        return job

    def _core(self) -> Core:
        state = self._state()
        if state.core is None:
            raise Refusal(503, f"this server is not active: {state.why_not_active}")
        return state.core


def _look(job: Job, view: str, query: Query) -> object:
    if view == "job":
        return status.overview(job)
    if view == "members":
        return status.members(job, query.offset, query.limit, query.find)
    if view != "hosts":
        return status.PAGED_VIEWS[view](job, query.offset, query.limit)
    try:
        return record.hosts(job, query.generation or 0, query.offset, query.limit)
    except InvalidRequest as error:
        raise Refusal(404, str(error)) from None


def query_of(request: web.Request, view: str) -> Query:
    try:
        query = Query.model_validate(dict(request.query))
    except ValidationError as error:
        problem = error.errors()[0]
        raise Refusal(400, f"{problem['loc'][0]}: {problem['msg'].lower()}") from None
    for name, views in _ONLY_FOR.items():
        if name in request.query and view not in views:
            raise Refusal(400, f"{name}: only /api/v1/{' or '.join(views)} takes it")
    if query.job is None and view != "jobs":
        raise Refusal(400, "job: name one, as in ?job=bert-7")
    if query.generation is None and view == "hosts":
        raise Refusal(400, "generation: name one, as in &generation=2")
    return query


class Refusal(Exception):
    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


def token_of(request: web.Request) -> str | None:
    scheme, _, token = request.headers.get("Authorization", "").strip().partition(" ")
    return token.strip() or None if scheme.lower() == "bearer" else None


def check_opens_all(request: web.Request, access: Access) -> None:
    if not access.opens_all(token := token_of(request)):
        if token and not is_job_token(token):
            raise AuthError("the server did not accept the token")
        raise AuthError("this needs the server's own token: a job's token opens only its job")
