"""The replies that a job's lanes keep for a retry, and the outcomes that its sessions keep."""

from __future__ import annotations

from collections.abc import Collection

from rdzv.protocol.framing import Reply
from rendezvous.core.batch import Path, Row
from rendezvous.core.context import Context
from rendezvous.core.limits import ENTRY_BYTES, Account


class KeptReplies:
    """Counts and stores a large reply once, however many lanes keep it."""

    def __init__(self, context: Context, path: Path, account: Account) -> None:
        self._context = context
        self._path = path
        self._account = account
        self._serials: dict[Reply, int] = {}
        self._holders: dict[Reply, int] = {}

    def hold(self, reply: Reply, serial: int | None = None) -> Row:
        """Returns how a lane's row holds the reply: whole, or by the serial of a row of its own."""
        if reply.size <= ENTRY_BYTES:
            return reply.kind, reply.payload
        if reply not in self._serials:
            serial = self._serials[reply] = serial or self._context.next_serial()
            self._context.save((*self._path, serial), (reply.kind, reply.payload, reply.size))
            self._account.adjust(reply.size)
        self._holders[reply] = self._holders.get(reply, 0) + 1
        return (self._serials[reply],)

    def serial_of(self, reply: Reply) -> int | None:
        return self._serials.get(reply)

    def serials(self) -> Collection[int]:
        return self._serials.values()

    def release(self, reply: Reply) -> None:
        if reply.size <= ENTRY_BYTES:
            return
        self._holders[reply] -= 1
        if not self._holders[reply]:
            del self._holders[reply]
            self._context.drop((*self._path, self._serials.pop(reply)))
            self._account.adjust(-reply.size)
