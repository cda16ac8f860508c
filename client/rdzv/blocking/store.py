"""The blocking store."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from rdzv.blocking.link import Link
from rdzv.session.arguments import Duration, Keys, Value
from rdzv.session.options import session_options
from rdzv.session.store_operations import Items, StoreOperations
from rdzv.tls import TlsArgument


class Store:
    """A job's keys and queues, which outlive its generations. It connects at its first call.

    Keys are `str`. Values are `bytes`, and a `str` is taken as UTF-8. Every call takes `timeout=`, for that
    call alone; the default is the one given here.
    """

    def __init__(
        self,
        job: str | None = None,
        *,
        endpoint: str | None = None,
        token: str | None = None,
        insecure: bool = False,
        tls: TlsArgument = None,
        timeout: Duration = 600,
    ) -> None:
        self._link = Link(session_options(job, endpoint, token, tls, timeout, insecure=insecure))
        self._operations = StoreOperations()
        weakref.finalize(self, self._link.start_close).atexit = False

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def set(self, key: str, value: Value, *, timeout: Duration | None = None) -> None:
        self._link.call(self._operations.set(key, value), timeout)

    def get(self, key: str, *, timeout: Duration | None = None) -> bytes:
        """Wait for the key, and return its value."""
        return self._link.call(self._operations.get(key), timeout)

    def add(self, key: str, amount: int = 1, *, timeout: Duration | None = None) -> int:
        """Add to a counter, which is decimal text and starts at 0, and return the sum."""
        return self._link.call(self._operations.add(key, amount), timeout)

    def append(self, key: str, value: Value, *, timeout: Duration | None = None) -> None:
        self._link.call(self._operations.append(key, value), timeout)

    def compare_set(
        self, key: str, expected: Value | None, desired: Value, *, timeout: Duration | None = None
    ) -> tuple[bool, bytes | None]:
        """Set the key if it holds `expected`, and return `(swapped, current)`. `None` is an absent key."""
        return self._link.call(self._operations.compare_set(key, expected, desired), timeout)

    def check(self, keys: Keys, *, timeout: Duration | None = None) -> bool:
        """Whether all the keys are set now."""
        return self._link.call(self._operations.check(keys), timeout)

    def wait(self, keys: Keys, *, timeout: Duration | None = None) -> None:
        """Wait until all the keys are set at once."""
        self._link.call(self._operations.wait(keys), timeout)

    def delete(self, key: str, *, timeout: Duration | None = None) -> bool:
        """Returns whether the key was there."""
        return self._link.call(self._operations.delete(key), timeout)

    def multi_get(self, keys: Keys, *, timeout: Duration | None = None) -> list[bytes]:
        """Wait for all the keys, and return their values as of one instant."""
        return self._link.call(self._operations.multi_get(keys), timeout)

    def multi_set(
        self,
        items: Items | Iterable[str],
        values: Iterable[Value] | None = None,
        *,
        timeout: Duration | None = None,
    ) -> None:
        """Set several keys at one instant, from a dict, from pairs, or from keys and then values."""
        self._link.call(self._operations.multi_set(items, values), timeout)

    def keys(self, prefix: str = "", *, timeout: Duration | None = None) -> list[str]:
        """The keys that start with `prefix`, sorted. Queues are not keys."""
        return self._link.call(self._operations.keys(prefix), timeout)

    def queue_push(self, key: str, value: Value, *, timeout: Duration | None = None) -> None:
        self._link.call(self._operations.queue_push(key, value), timeout)

    def queue_pop(self, key: str, *, timeout: Duration | None = None) -> bytes:
        """Wait for an item, and take the oldest."""
        return self._link.call(self._operations.queue_pop(key), timeout)

    def queue_len(self, key: str, *, timeout: Duration | None = None) -> int:
        return self._link.call(self._operations.queue_len(key), timeout)

    def close(self) -> None:
        """End the session. The keys stay."""
        self._link.close()


class GenerationStore(Store):
    """A group's store. It uses the group's session, and is deleted when the generation ends."""

    def __init__(self, link: Link, operations: StoreOperations) -> None:
        self._link = link
        self._operations = operations

    def close(self) -> None:
        """Does nothing: the session is the group's."""
