"""Logs in to etcd with a user and a password, and keeps the tokens."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from rendezvous.journal.etcd_errors import AuthChanged, AuthIsOff, BadToken, NoAnswer, NoUser, WrongPassword

log = logging.getLogger("rendezvous")

_STALE = (BadToken, AuthChanged, NoUser)  # NoUser means that authentication was turned on after the login


@dataclass(frozen=True)
class Credentials:
    user: str
    password: str = field(repr=False)
    reread_password: Callable[[], str | None] = lambda: None  # a result of None keeps the last password


class Logins:
    """One login for each member, which all requests to that member share.

    A token is not sent to another member, where it may have expired or may not be replicated yet. A login is a task
    that continues after its request times out, since etcd checks a password slowly on purpose.
    """

    def __init__(
        self, credentials: Credentials, authenticate: Callable[[str, dict[str, str]], Awaitable[dict[str, Any]]]
    ) -> None:
        self._credentials = credentials
        self._password = credentials.password
        self._authenticate = authenticate
        self._by_url: dict[str, asyncio.Task[str | None]] = {}
        self._tried: set[str] = set()
        self._auth_is_off = False

    async def send(self, url: str, request: Callable[[str | None], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
        """Calls `request` with the member's token, and once more with a new one if that is stale."""
        try:
            return await self._send_once(url, request)
        except _STALE:
            return await self._send_once(url, request)

    def forget(self) -> None:
        """Drop the tokens that have been used. Unused logins are kept, or a slow one might never get used."""
        self._by_url = {url: login for url, login in self._by_url.items() if url not in self._tried}
        self._tried.clear()

    async def close(self) -> None:
        for login in self._by_url.values():
            login.cancel()
        await asyncio.gather(*self._by_url.values(), return_exceptions=True)

    async def _send_once(self, url: str, request: Callable[[str | None], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
        if url not in self._by_url:
            self._by_url[url] = asyncio.create_task(self._log_in(url))
        login = self._by_url[url]
        await asyncio.wait([login])  # unlike a plain await, this does not pass a cancellation on
        if login.exception() is not None:
            self._drop(url, login)
        token = login.result()
        self._tried.add(url)
        try:
            return await request(token)
        except _STALE:
            self._drop(url, login)
            raise

    def _drop(self, url: str, login: asyncio.Task[str | None]) -> None:
        if self._by_url.get(url) is login:  # otherwise another request has already renewed it
            del self._by_url[url]
            self._tried.discard(url)

    async def _log_in(self, url: str) -> str | None:
        """Returns None if etcd has authentication off."""
        user = self._credentials.user
        self._password = self._credentials.reread_password() or self._password
        try:
            answer = await self._authenticate(url, {"name": user, "password": self._password})
        except WrongPassword:
            raise WrongPassword(
                f"etcd refuses the password of the user {user!r}, or has no such user: "
                "check --etcd-user, and --etcd-password-file or RDZV_SERVER_ETCD_PASSWORD"
            ) from None
        except AuthIsOff:
            if not self._auth_is_off:
                text = "etcd has authentication off, so the user %r protects nothing until `etcdctl auth enable`"
                log.warning(text, user, extra={"event": "storage_trouble"})
            self._auth_is_off = True
            return None
        self._auth_is_off = False
        if not answer.get("token"):
            raise NoAnswer("its answer to the login holds no token")
        return str(answer["token"])
