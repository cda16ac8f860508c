"""The sidecar's HTTP port. It serves the kubelet's probes and, only on loopback, the command's ranks and barriers."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler

import rdzv
import rdzv.aio
from rdzv.protocol.endpoints import Endpoint
from rdzv.session.arguments import parse_seconds
from rendezvous.agent.sidecar.volume import describe_ranks
from rendezvous.server.net.listeners import CannotListen

_LOOPBACK = "127.0.0.1"
_SHUTDOWN_SECONDS = 0.5
_STATUSES: dict[type[Exception], int] = {
    ValueError: 400,
    rdzv.InvalidRequest: 400,
    rdzv.LimitError: 400,
    rdzv.Conflict: 409,
    rdzv.GroupFailed: 410,
    rdzv.JobClosed: 410,
    rdzv.Timeout: 504,
}
_UNAVAILABLE = 503


def _api_routes(current_group: Callable[[], rdzv.aio.Group | None]) -> list[web.RouteDef]:
    waiting_in: set[tuple[int, str]] = set()

    def running_group() -> rdzv.aio.Group:
        if (group := current_group()) is None:
            raise rdzv.Unavailable("this pod is in no generation now")
        return group

    async def ranks(request: web.Request) -> web.Response:
        return web.json_response(describe_ranks(running_group()))

    async def members(request: web.Request) -> web.Response:
        return web.json_response([member._asdict() for member in await running_group().members()])

    async def barrier(request: web.Request) -> web.Response:
        if unknown := sorted(request.query.keys() - {"timeout"}):
            raise ValueError(f"the only parameter is timeout, not {unknown[0]!r}")
        timeout = parse_seconds(request.query["timeout"]) if "timeout" in request.query else None
        group, name = running_group(), request.match_info["name"]
        if (key := (group.generation, name)) in waiting_in:
            raise rdzv.Conflict(f"this pod is already waiting in barrier {name!r}, which takes one call from each pod")
        waiting_in.add(key)
        try:
            await group.barrier(name, timeout=timeout)
        finally:
            waiting_in.remove(key)
        return web.json_response({"barrier": name, "generation": group.generation})

    return [web.get("/v1/ranks", ranks), web.get("/v1/members", members), web.post("/v1/barriers/{name:.+}", barrier)]


@asynccontextmanager
async def serve_http(
    port: int, probe_address: str, current_group: Callable[[], rdzv.aio.Group | None]
) -> AsyncIterator[str]:
    """Yields the local URL."""
    probes = [web.get("/healthz", _alive), web.get("/readyz", _alive)]
    async with AsyncExitStack() as sites:
        port = await _listen(sites, _LOOPBACK, port, probes + _api_routes(current_group))
        if probe_address and probe_address != _LOOPBACK:
            await _listen(sites, probe_address, port, probes)
        yield f"http://{_LOOPBACK}:{port}"


async def _listen(sites: AsyncExitStack, host: str, port: int, routes: list[web.RouteDef]) -> int:
    application = web.Application(middlewares=[_errors_as_json])
    application.add_routes(routes)
    # A caller that hangs up must free its barrier for its next call.
    runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=_SHUTDOWN_SECONDS)
    await runner.setup()
    sites.push_async_callback(runner.cleanup)
    try:
        await web.TCPSite(runner, host, port).start()
    except (OSError, UnicodeError) as error:
        raise CannotListen(f"cannot listen on {Endpoint(host, port)}: {getattr(error, 'strerror', error)}") from None
    return int(runner.addresses[0][1])


async def _alive(request: web.Request) -> web.Response:
    """A pod that waits for the server or for its peers is healthy: a restart would not help it."""
    return web.Response(text="ok\n")


@web.middleware
async def _errors_as_json(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except (rdzv.Error, ValueError) as error:
        body: dict[str, object] = {"error": type(error).__name__, "message": str(error)}
        if isinstance(error, rdzv.Timeout):
            body |= {"missing": error.missing, "absent": [absentee._asdict() for absentee in error.absent]}
        return web.json_response(body, status=_STATUSES.get(type(error), _UNAVAILABLE))
