"""`rdzv page`: the status page for any job, on loopback. This process has the tokens, so the browser needs none."""

from __future__ import annotations

import asyncio
import os
import socket
import sys
import threading
import time
import webbrowser
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode

import click

import rdzv
from rdzv.blocking.link import Link
from rdzv.local_users import can_tell_users, is_own, user_of
from rdzv.protocol.messages import NO_JOB
from rendezvous import operations
from rendezvous.cli.common import check_is_known, client_options, connection_from, found_job, told_errors
from rendezvous.cli.finding import Connection, find, own_jobs
from rendezvous.cli.viewer import Viewer
from rendezvous.core.views.shapes import page as page_of
from rendezvous.exit_codes import UnknownJob

if TYPE_CHECKING:
    from aiohttp import web

    from rendezvous.web.api import Query

_FIND_AGAIN_SECONDS = 5.0


@click.command()
@click.argument("job", required=False)
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="On loopback.  [default: any]")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
@client_options(timeout=10)
def page(job: str | None, port: int, no_browser: bool, **flags: Any) -> None:
    """Open the status page of JOB, or of all your jobs, until Ctrl-C. Only you can read it."""
    with told_errors():
        connection, place = connection_from(flags), ""
        if job is not None:
            with closing(Viewer(found := found_job(job, connection, looks_only=True))) as viewer:
                check_is_known(viewer.view("job", False, 0, 1))
            place = f"#{urlencode({'job': found.job if found.entry is None else job.strip()})}"
        try:
            listener = socket.create_server(("127.0.0.1", port))
        except OSError as error:
            raise ValueError(f"cannot listen on --port {port}: {os.strerror(error.errno or 0)}") from None
        asyncio.run(_serve(_Answers(connection), listener, place, opens=not no_browser))


async def _serve(answers: _Answers, listener: socket.socket, place: str, opens: bool) -> None:
    """Other users may see the address on a browser's command line, so its secret is only a second guard."""
    from aiohttp import web  # It would slow `rdzv --help`.

    from rendezvous.web.api import VIEWS, Refusal, query_of
    from rendezvous.web.site import is_ip_or_localhost, new_site

    def check(request: web.Request) -> None:
        if not is_ip_or_localhost(request.host) or (can_tell_users() and not is_own(user_of(request.transport))):
            raise Refusal(403, "this page is only for the user who runs `rdzv page`, on this machine")

    async def answer(view: str, request: web.Request) -> web.Response:
        try:
            return web.json_response(await asyncio.to_thread(answers.give, view, query_of(request, view)))
        except (UnknownJob, rdzv.InvalidRequest, ValueError) as error:
            raise Refusal(404, str(error)) from None
        except rdzv.Error as error:
            raise Refusal(503, str(error)) from None

    runner = new_site(check, root := f"/{os.urandom(12).hex()}")
    for view in VIEWS:
        runner.app.router.add_get(f"{root}/api/v1/{view}", partial(answer, view))
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        click.echo(address := f"http://127.0.0.1:{listener.getsockname()[1]}{root}/{place}")
        # With no screen, a text browser would take over the terminal, and show nothing.
        if opens and (sys.platform == "darwin" or any(map(os.environ.get, ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY")))):
            threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
        await asyncio.Event().wait()
    finally:
        await runner.cleanup()


class _Answers:
    """For the page's requests, each on a thread."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._viewers: dict[str, tuple[float, Viewer]] = {}
        self._finding = threading.Lock()

    def give(self, view: str, query: Query) -> object:
        if query.job is None:
            return self._jobs(query)
        viewer = self._viewer(query.job)
        if view == "logs":
            return viewer.logs(query.for_logs(viewer.latest_generation()))
        if view == "hosts":
            return viewer.hosts(query.generation or 0, query.offset, query.limit)
        found = viewer.view(view, query.workers, query.offset, query.limit, query.find)
        if view != "job":
            return found
        check_is_known(found)
        return {**found, "job": query.job, "notice": viewer.notice}  # The page asks again under that name.

    def _jobs(self, query: Query) -> object:
        if not self._connection.has_endpoint:
            return page_of(
                own_jobs(self._connection), query.offset, query.limit, lambda each: {**each[1], "job": each[0]}
            )
        with closing(Link(self._connection.options(NO_JOB))) as link:
            return link.call(operations.get_view("jobs", False, query.offset, query.limit), None)

    def _viewer(self, job: str) -> Viewer:
        """A job may end, and its name be used again. So a viewer is soon replaced, and closed once nothing uses it."""
        with self._finding:
            now, timeout = time.monotonic(), self._connection.timeout
            made_at, viewer = self._viewers.get(job, (-_FIND_AGAIN_SECONDS, None))
            is_cut_off = viewer is not None and viewer.link is not None and not viewer.link.session.is_connected
            if viewer is None or is_cut_off or now > made_at + _FIND_AGAIN_SECONDS:
                viewer = Viewer(find(job, self._connection, looks_only=True))
                self._viewers[job] = now, viewer
                closer = threading.Timer(_FIND_AGAIN_SECONDS + 2 * min(timeout, 60), viewer.close)
                closer.daemon = True
                closer.start()
            return viewer
