"""What the server's port and `rdzv page` share: the page's files, the headers, and errors as JSON."""

from __future__ import annotations

import ipaddress
import logging
from collections.abc import Callable
from functools import partial
from importlib.resources import files

from aiohttp import web
from aiohttp.typedefs import Handler

from rdzv.protocol.errors import AuthError
from rendezvous.web.api import Refusal, token_of

log = logging.getLogger("rendezvous")

_PAGE_FOLDER = files(__package__) / "page"
_CONTENT_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
}

# aiohttp would log each malformed request with a traceback, and quote a header that may hold a token.
_silent_log = logging.Logger("rendezvous.web")
_silent_log.addHandler(logging.NullHandler())


def new_site(check: Callable[[web.Request], None], root: str = "") -> web.AppRunner:
    """`check` may refuse any request. The page is under the path `root`."""

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            check(request)
            response = await handler(request)
        except Refusal as refusal:
            response = web.json_response({"error": str(refusal)}, status=refusal.status)
        except AuthError as error:
            text = str(error) if token_of(request) else "the server needs a token: send Authorization: Bearer TOKEN"
            response = web.json_response({"error": text}, status=401, headers={"WWW-Authenticate": "Bearer"})
        except web.HTTPException as error:
            response = web.json_response({"error": error.reason.lower()}, status=error.status)
        except Exception:
            log.exception("an HTTP request failed")
            response = web.json_response({"error": "the server failed: its log says why"}, status=500)
        response.headers.update(_HEADERS)
        response.force_close()
        return response

    application = web.Application(middlewares=[middleware], client_max_size=1024)
    for file in _PAGE_FOLDER.iterdir():
        if content_type := _CONTENT_TYPES.get(file.name.rpartition(".")[2]):
            path = "" if file.name == "index.html" else file.name
            application.router.add_get(f"{root}/{path}", partial(_page, file.name, content_type))
    return web.AppRunner(application, access_log=None, logger=_silent_log, shutdown_timeout=1)


async def _page(name: str, content_type: str, request: web.Request) -> web.Response:
    """Needs no token: the page holds no data, and asks the user for the token."""
    return web.Response(text=(_PAGE_FOLDER / name).read_text("utf-8"), content_type=content_type)


def is_ip_or_localhost(host_and_port: str) -> bool:
    host = host_and_port[1:].partition("]")[0] if host_and_port.startswith("[") else host_and_port.partition(":")[0]
    try:
        return host.lower() == "localhost" or bool(ipaddress.ip_address(host))
    except ValueError:
        return False
