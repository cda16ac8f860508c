"""The JSON API. A job's name is a parameter, not part of the path, since it may be `..` or hold slashes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rdzv.protocol.errors import AuthError, InvalidRequest
from rdzv.protocol.messages import PAGE_LENGTH_MAX
from rdzv.protocol.tokens import is_job_token
from rendezvous.core.core import Core
from rendezvous.core.jobs.job import Job
from rendezvous.core.sessions.access import Access
from rendezvous.core.views import record, status
from rendezvous.web.state import ServerState


class _Query(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    job: str | None = Field(default=None, min_length=1, max_length=255)
    workers: bool = False
    generation: int | None = Field(default=None, ge=1)
    find: str = Field(default="", max_length=255)
    offset: int = Field(default=0, ge=0)
    limit: int = Field(default=100, ge=1, le=PAGE_LENGTH_MAX)


class Api:
    def __init__(self, state: Callable[[], ServerState], access: Access) -> None:
        self._state = state
        self._access = access

    def add_routes(self, router: web.UrlDispatcher) -> None:
        router.add_get("/api/v1/jobs", self._jobs)
        router.add_get("/api/v1/job", self._job)
        router.add_get("/api/v1/hosts", self._hosts)
        for view in status.PAGED_VIEWS:
            router.add_get(f"/api/v1/{view}", partial(self._paged, view))

    async def _jobs(self, request: web.Request) -> web.Response:
        check_opens_all(request, self._access)
        query = _query_of(request)
        return web.json_response(status.jobs(self._core().jobs, query.offset, query.limit))

    async def _job(self, request: web.Request) -> web.Response:
        return web.json_response(status.overview(self._job_of(request, _query_of(request))))

    async def _paged(self, view: str, request: web.Request) -> web.Response:
        query = _query_of(request)
        job = self._job_of(request, query)
        if view == "members":
            return web.json_response(status.members(job, query.offset, query.limit, query.find))
        return web.json_response(status.PAGED_VIEWS[view](job, query.offset, query.limit))

    async def _hosts(self, request: web.Request) -> web.Response:
        query = _query_of(request)
        job = self._job_of(request, query)
        if query.generation is None:
            raise Refusal(400, "generation: name one, as in &generation=2")
        try:
            return web.json_response(record.hosts(job, query.generation, query.offset, query.limit))
        except InvalidRequest as error:
            raise Refusal(404, str(error)) from None

    def _job_of(self, request: web.Request, query: _Query) -> Job:
        if query.job is None:
            raise Refusal(400, "job: name one, as in ?job=bert-7")
        self._access.check(token_of(request), query.job)
        job = self._core().jobs.for_view(query.job)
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


def _query_of(request: web.Request) -> _Query:
    try:
        query = _Query.model_validate(dict(request.query))
    except ValidationError as error:
        problem = error.errors()[0]
        raise Refusal(400, f"{problem['loc'][0]}: {problem['msg'].lower()}") from None
    for name, view in (("generation", "hosts"), ("find", "members")):
        if name in request.query and request.path != f"/api/v1/{view}":
            raise Refusal(400, f"{name}: only /api/v1/{view} takes it")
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
