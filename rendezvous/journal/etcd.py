"""Storage in etcd, which also elects the active server.

    PREFIX/format               the format's version
    PREFIX/leader               the active server's address, on a lease that it keeps renewing
    PREFIX/journal/KEY/SIZE     a piece; with the size in its key, a reader can keep each reply within etcd's limit

The lease only says when another server may take over. Safety comes from the fence: each read and write is a
transaction that runs only while the leader key is the very one that this server created.

If etcd refuses a server that it has never accepted, the settings are wrong and the server exits. A later refusal only
makes it step down: the change was made in etcd and affects the standbys too, so they all wait for it to be fixed.
"""

from __future__ import annotations

import asyncio
import logging
import shlex
import ssl
from base64 import b64decode
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NoReturn, TypeVar

from rendezvous.journal.etcd_errors import NoAnswer, PermissionDenied, Refused
from rendezvous.journal.etcd_gateway import Gateway, encoded
from rendezvous.journal.etcd_login import Credentials
from rendezvous.journal.records import PIECE_BYTES
from rendezvous.journal.storage import FORMAT_VERSION, BadState, Piece, StorageLost, check_format, damaged

T = TypeVar("T")


log = logging.getLogger("rendezvous")

_POLL_SECONDS = 0.1
_REFUSAL_PAUSE_SECONDS = 1.5  # each login costs etcd a slow hash
_TIMEOUT_SECONDS_MIN, _TIMEOUT_SECONDS_MAX = 1.0, 8.0
_RENEWALS_PER_LEASE = 6
_KEYS_PER_PAGE = 2000
_OPERATIONS_MAX = 128
_REQUEST_BYTES, _REPLY_BYTES = PIECE_BYTES + 2**16, 3 * 2**20


class EtcdStorage:
    shared = True

    def __init__(
        self,
        urls: Sequence[str],
        tls: ssl.SSLContext | None,
        credentials: Credentials | None,
        prefix: str,
        lease_seconds: int,
        keeps_history: bool,
        own_address: str,
    ) -> None:
        self.name = f"the state in etcd under {prefix}"
        self._gateway = Gateway(urls, tls, credentials)
        self._prefix = prefix
        self._format_key, self._leader_key = encoded(f"{prefix}/format"), encoded(f"{prefix}/leader")
        self._journal_prefix = f"{prefix}/journal/"
        self._lease_seconds = lease_seconds
        self._keeps_history = keeps_history
        self._own_address = own_address
        self._version = FORMAT_VERSION
        self._lease: str | None = None
        self._term = "-1"  # the revision at which our leader key was created
        self._was_accepted = self._was_refused = self._compaction_was_denied = False

    async def acquire(self, on_standby: Callable[[str], None]) -> None:
        if self._was_refused:
            self._was_refused = False
            await asyncio.sleep(_REFUSAL_PAUSE_SECONDS)
        try:
            await self._check_permission()
            while (leader := await self._campaign()).get("lease", "") != self._lease:
                self._was_accepted = True
                on_standby(
                    f"it is the standby of the server on {b64decode(leader.get('value', '')).decode('latin-1')!r}"
                )
                await asyncio.sleep(_POLL_SECONDS)
        except NoAnswer as error:
            raise StorageLost(f"it cannot reach etcd ({error})") from None
        except Refused as refusal:
            if not self._was_accepted:
                raise BadState(str(refusal)) from None
            self._was_refused = True
            raise
        self._term, self._was_accepted = leader["create_revision"], True

    async def hold(self) -> NoReturn:
        clock = asyncio.get_running_loop().time
        renewed_at = clock()
        while True:
            await asyncio.sleep(self._lease_seconds / _RENEWALS_PER_LEASE)
            try:
                answer = await self._request("lease/keepalive", {"ID": self._lease}, _TIMEOUT_SECONDS_MIN)
            except NoAnswer as error:
                if clock() > renewed_at + self._lease_seconds:
                    raise StorageLost(f"it cannot reach etcd ({error})") from None
            else:
                if "TTL" not in answer:
                    raise StorageLost("its lease in etcd has ended")
                renewed_at = clock()

    async def release(self) -> None:
        """Revoke the lease, so that the next leader need not wait for it to expire."""
        lease, self._lease, self._term = self._lease, None, "-1"
        if lease is not None:
            with suppress(NoAnswer, StorageLost):
                await self._request("lease/revoke", {"ID": lease}, _TIMEOUT_SECONDS_MIN)
        # An etcd that was restored from a snapshot never answers a request whose token is newer than the snapshot.
        self._gateway.forget_tokens()

    async def close(self) -> None:
        await self._gateway.close()

    async def read(self, before: str) -> AsyncIterator[Piece]:
        start, end, more = self._journal_prefix, self._journal_prefix + before, True
        while more:
            listing = await self._range(start, end, keys_only=True, limit=_KEYS_PER_PAGE)
            keys, more = [self._key_of(item) for item in listing.get("kvs", ())], listing.get("more", False)
            for some in _batches(keys, _size_in, _REPLY_BYTES, _KEYS_PER_PAGE):
                start = some[-1] + "\0"
                for item in (await self._range(some[0], start)).get("kvs", ()):
                    key = self._key_of(item).removeprefix(self._journal_prefix).rpartition("/")[0]
                    yield key, b64decode(item.get("value", ""))

    async def write(self, pieces: Sequence[Piece]) -> None:
        if not pieces:  # read a key, since a stale member would answer an empty transaction without a quorum
            await self._fenced({"request_range": {"key": self._leader_key, "count_only": True}})
        elif self._version < FORMAT_VERSION:
            await self._fenced(_put(self._format_key, str(FORMAT_VERSION)))
            self._version = FORMAT_VERSION
        for some in _batches(pieces, lambda piece: len(piece[1]), _REQUEST_BYTES, _OPERATIONS_MAX):
            puts = [_put(encoded(f"{self._journal_prefix}{key}/{len(value)}"), value) for key, value in some]
            await self._fenced(*puts)

    async def delete(self, start: str, before: str) -> None:
        keys = _key_range(self._journal_prefix + start, self._journal_prefix + before)
        answer = await self._fenced({"request_delete_range": keys})
        if not self._keeps_history:  # etcd keeps deleted keys until its history is compacted
            await self._compact(answer["header"]["revision"])

    async def _compact(self, revision: str) -> None:
        """A failure is tolerated: nothing depends on compaction, and etcd may allow it only to root."""
        try:
            await self._request("kv/compaction", {"revision": revision}, 5)
        except PermissionDenied:
            if not self._compaction_was_denied:
                log.warning(
                    "etcd does not let this user compact its revisions, so it will fill up unless something else does: "
                    "set its --auto-compaction-retention, and pass --etcd-keep-history",
                    extra={"event": "storage_trouble"},
                )
            self._compaction_was_denied = True
        except NoAnswer:
            pass

    async def _check_permission(self) -> None:
        """Read and delete a key that never exists, so that a standby finds a missing permission before a failover."""
        key = {"key": encoded(self._journal_prefix)}
        operations = [{"request_range": key}, {"request_delete_range": key}]
        await self._request("kv/txn", {"success": operations}, _TIMEOUT_SECONDS_MIN)

    async def _campaign(self) -> dict[str, Any]:
        """Returns the leader key. If there is none, this server first tries to claim it."""
        reads = [{"request_range": {"key": key}} for key in (self._format_key, self._leader_key)]
        answer = await self._request("kv/txn", {"success": reads}, _TIMEOUT_SECONDS_MIN)
        version, leader = (_first_item(response) for response in answer["responses"])
        if version is not None:
            text = b64decode(version.get("value", ""))
            if not text.isdigit():
                raise damaged(self.name, "its format key holds no number")
            self._version = int(text)
            check_format(self._version, self.name)
        if leader is not None:
            return leader
        self._lease = (await self._request("lease/grant", {"TTL": self._lease_seconds}, _TIMEOUT_SECONDS_MAX))["ID"]
        claim = [_put(self._leader_key, self._own_address, lease=self._lease)]
        if version is None:
            claim.append(_put(self._format_key, str(FORMAT_VERSION)))
        unchanged = [
            _created_at(self._leader_key, "0"),
            {"key": self._format_key, "target": "MOD", "mod_revision": version["mod_revision"] if version else "0"},
        ]
        await self._request("kv/txn", {"compare": unchanged, "success": claim}, _TIMEOUT_SECONDS_MIN)
        return await self._campaign()

    async def _range(self, start: str, before: str, **options: Any) -> dict[str, Any]:
        answer = await self._fenced({"request_range": _key_range(start, before) | options})
        return dict(answer["responses"][0]["response_range"])

    async def _fenced(self, *operations: dict[str, Any]) -> dict[str, Any]:
        """Retries until etcd answers or `hold` gives up. The operations are idempotent, so a late duplicate is safe."""
        request = {"compare": [_created_at(self._leader_key, self._term)], "success": operations}
        timeout = _TIMEOUT_SECONDS_MIN
        while True:
            try:
                answer = await self._request("kv/txn", request, timeout)
                break
            except NoAnswer as error:
                if timeout == _TIMEOUT_SECONDS_MIN:
                    log.warning("etcd is being asked again: %s", error, extra={"event": "storage_trouble"})
            timeout = min(2 * timeout, _TIMEOUT_SECONDS_MAX)
            await asyncio.sleep(_POLL_SECONDS)
        if not answer.get("succeeded"):
            raise StorageLost("its lease in etcd has ended")
        return answer

    async def _request(self, method: str, request: dict[str, Any], timeout: float) -> dict[str, Any]:
        try:
            return await self._gateway.ask(method, request, timeout)
        except PermissionDenied:
            raise PermissionDenied(
                f"etcd refuses --etcd-user the permission to read and write under {self._prefix}/: grant it to one of "
                f"the user's roles, with `etcdctl role grant-permission --prefix ROLE readwrite "
                f"{shlex.quote(self._prefix + '/')}`, or choose another --etcd-prefix"
            ) from None

    def _key_of(self, item: dict[str, Any]) -> str:
        key = b64decode(item["key"]).decode(errors="replace")
        if not key.rpartition("/")[2].isdecimal():
            raise damaged(self.name, f"it holds the stray key {key!r:.100}")
        return key


def _put(key: str, value: str | bytes, **options: Any) -> dict[str, Any]:
    return {"request_put": {"key": key, "value": encoded(value), **options}}


def _created_at(key: str, revision: str) -> dict[str, Any]:
    return {"key": key, "target": "CREATE", "create_revision": revision}


def _key_range(start: str, before: str) -> dict[str, Any]:
    return {"key": encoded(start), "range_end": encoded(before)}


def _first_item(response: dict[str, Any]) -> dict[str, Any] | None:
    return next(iter(response["response_range"].get("kvs", ())), None)


def _size_in(key: str) -> int:
    return int(key.rpartition("/")[2])


def _batches(items: Iterable[T], size_of: Callable[[T], int], bytes_max: int, count_max: int) -> Iterator[list[T]]:
    group: list[T] = []
    size = 0
    for item in items:
        if group and (size + size_of(item) > bytes_max or len(group) == count_max):
            yield group
            group, size = [], 0
        group.append(item)
        size += size_of(item)
    if group:
        yield group
