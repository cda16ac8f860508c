"""etcd's JSON gateway, over several members.

In its JSON, bytes are base64, 64-bit numbers are strings, and a field that is false or zero is left out.
"""

from __future__ import annotations

import asyncio
import ssl
from base64 import b64decode, b64encode
from collections.abc import Sequence
from typing import Any

import aiohttp

from rendezvous.journal.storage import BadState, StorageFull


class NoAnswer(Exception):
    """No member served the request, which may yet have taken effect."""


def encoded(data: str | bytes) -> str:
    return b64encode(data.encode() if isinstance(data, str) else data).decode()


def decoded(text: str) -> bytes:
    return b64decode(text)


class Gateway:
    def __init__(self, urls: Sequence[str], tls: ssl.SSLContext | None) -> None:
        self._urls = list(urls)
        self._preferred = self._urls[0]
        self._tls = tls
        self._http: aiohttp.ClientSession | None = None

    async def ask(self, method: str, request: dict[str, Any], patience: float) -> dict[str, Any]:
        """Tries each member once, from the one that answered last, so the request must be harmless to repeat."""
        troubles, start = [], self._urls.index(self._preferred)
        for url in self._urls[start:] + self._urls[:start]:
            try:
                answer = await self._post(f"{url}/v3/{method}", request, patience)
            except asyncio.TimeoutError:
                troubles.append(f"{url} was silent for {patience:g} s")
            except (aiohttp.ClientError, OSError, NoAnswer, ValueError) as error:
                troubles.append(f"{url}: {str(error)[:200] or type(error).__name__}")
            else:
                self._preferred = url
                return answer
        raise NoAnswer("; ".join(troubles))

    async def close(self) -> None:
        if self._http is not None:
            await self._http.close()

    async def _post(self, url: str, request: dict[str, Any], patience: float) -> dict[str, Any]:
        if self._http is None:
            # With this header, a member that has no leader says so at once.
            self._http = aiohttp.ClientSession(headers={"Grpc-Metadata-hasleader": "true"})
        timeout = aiohttp.ClientTimeout(total=patience)
        async with self._http.post(
            url, json=request, timeout=timeout, ssl=self._tls or True, allow_redirects=False
        ) as response:
            if response.content_type != "application/json":
                raise NoAnswer(f"status {response.status}, {(await response.content.read(100))!r}")
            answer = await response.json()
        if not isinstance(answer, dict) or not answer.keys() & {"header", "result", "error", "message"}:
            raise NoAnswer("the answer is not etcd's")
        if complaint := answer.get("error") or answer.get("message"):
            if "database space exceeded" in str(complaint):
                raise StorageFull("etcd has reached its quota (--quota-backend-bytes)")
            if any(words in str(complaint) for words in ("too large", "larger than max", "too many operations")):
                advice = "its --max-request-bytes and --max-txn-ops must be at least their defaults, 1.5 MiB and 128"
                raise BadState(f"etcd refuses the journal's requests ({complaint}): {advice}")
            raise NoAnswer(str(complaint))
        return dict(answer.get("result", answer))
