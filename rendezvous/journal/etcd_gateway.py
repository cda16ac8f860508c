"""etcd's JSON gateway, over several members.

In its JSON, bytes are base64, 64-bit numbers are strings, and a field that is false or zero is left out.
"""

from __future__ import annotations

import asyncio
import socket
import ssl
from base64 import b64encode
from collections.abc import Sequence
from functools import partial
from typing import Any

import aiohttp

from rdzv.aio.timeouts import within
from rendezvous.journal.etcd_errors import MemberRefused, NoAnswer, error_for_message, error_for_page, tls_refusal
from rendezvous.journal.etcd_login import Credentials, Logins

_LOGIN_SECONDS = 10.0


def encoded(data: str | bytes) -> str:
    return b64encode(data.encode() if isinstance(data, str) else data).decode()


class Gateway:
    def __init__(self, urls: Sequence[str], tls: ssl.SSLContext | None, credentials: Credentials | None) -> None:
        self._urls = list(urls)
        self._preferred = self._urls[0]
        self._tls = tls
        self._logins = None if credentials is None else Logins(credentials, self._authenticate)
        self._http: aiohttp.ClientSession | None = None

    async def ask(self, method: str, request: dict[str, Any], timeout: float) -> dict[str, Any]:
        """Tries each member once, starting with the last that answered, so the request must be idempotent.

        Raises `Refused` if the cluster or every member refuses it, and `NoAnswer` if a retry may succeed.
        """
        errors: dict[str, Exception] = {}
        start = self._urls.index(self._preferred)
        for url in self._urls[start:] + self._urls[:start]:
            try:
                answer = await within(timeout, self._request_member(url, method, request))
            except TimeoutError:
                errors[url] = NoAnswer(f"silent for {timeout:g} s")
            except (aiohttp.ClientError, OSError, NoAnswer, MemberRefused, ValueError) as error:
                errors[url] = error
            else:
                self._preferred = url
                return answer
        causes = await asyncio.gather(*(self._cause_of(url, error) for url, error in errors.items()))
        if all(isinstance(cause, MemberRefused) for cause in causes):
            raise causes[0]
        raise NoAnswer("; ".join(map(str, causes)))

    def forget_tokens(self) -> None:
        if self._logins is not None:
            self._logins.forget()

    async def close(self) -> None:
        if self._logins is not None:
            await self._logins.close()
        if self._http is not None:
            await self._http.close()

    async def _request_member(self, url: str, method: str, request: dict[str, Any]) -> dict[str, Any]:
        post = partial(self._post, url, method, request)
        return await (post(None) if self._logins is None else self._logins.send(url, post))

    async def _authenticate(self, url: str, request: dict[str, str]) -> dict[str, Any]:
        return await within(_LOGIN_SECONDS, self._post(url, "auth/authenticate", request, None))

    async def _post(self, url: str, method: str, request: dict[str, Any], token: str | None) -> dict[str, Any]:
        if self._http is None:
            # With this header, a member that has no leader says so at once.
            self._http = aiohttp.ClientSession(headers={"Grpc-Metadata-hasleader": "true"})
        headers = {} if token is None else {"Authorization": token}
        async with self._http.post(
            f"{url}/v3/{method}", json=request, headers=headers, ssl=self._tls or True, allow_redirects=False
        ) as response:
            if response.content_type != "application/json":
                # A proxy's error page may repeat the request, with its password or token.
                may_quote = self._logins is None
                raise error_for_page(url, response.status, await response.content.read(100), may_quote)
            answer = await response.json()
        if not isinstance(answer, dict) or not answer.keys() & {"header", "result", "error", "message"}:
            raise NoAnswer("the answer is not etcd's")
        if message := answer.get("error") or answer.get("message"):
            error = error_for_message(url, str(message))
            if type(error) is NoAnswer and self._logins is not None and "etcdserver: " not in str(message):
                error = error_for_page(url, response.status, b"", may_quote=False)  # may come from a proxy
            raise error
        return dict(answer.get("result", answer))

    async def _cause_of(self, url: str, error: Exception) -> Exception:
        if isinstance(error, MemberRefused):
            return error
        was_dropped = isinstance(error, aiohttp.ClientConnectionError) and not isinstance(
            error.__cause__, (ConnectionRefusedError, socket.gaierror)
        )
        if was_dropped and (refusal := await tls_refusal(url, self._tls)):
            return refusal
        return NoAnswer(f"{url}: {str(error)[:200] or type(error).__name__}")
