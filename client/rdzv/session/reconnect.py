"""Which endpoint to try next, how long to back off, and the error to raise if none answers."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable

from rdzv.protocol.endpoints import Endpoint
from rdzv.protocol.errors import Outage, Unavailable

_BACKOFF_SECONDS_MIN = 0.05
_BACKOFF_SECONDS_MAX = 1.0
_ATTEMPT_SECONDS = 5.0
_CYCLE_SECONDS = 10.0  # for trying every endpoint once
_STUCK_SECONDS = 0.2  # a step that has taken this long is reported in place of the endpoint's last failure


class ServerUnusable(ConnectionRefusedError):
    """A server answered but cannot be used now. The text continues a sentence that starts with its endpoint."""


def _random_fraction() -> float:
    # Not from `random`: workers often give it the same seed, and drawing from it would change their results.
    return int.from_bytes(os.urandom(2), "big") / 2**16


class ReconnectPolicy:
    def __init__(self, endpoints: list[Endpoint], jitter: Callable[[], float] = _random_fraction) -> None:
        self._endpoints = endpoints
        self._jitter = jitter
        self._position = 0
        self._failures_in_a_row = 0
        self._failures: dict[Endpoint, tuple[Outage, str]] = {}
        self._step: tuple[Outage, str] | None = None  # what to report if the current attempt gets no further
        self._step_began_at = 0.0
        self._reached_at: float | None = None
        self._was_reached = False
        self.is_refused = False  # whether the last attempt found a host with no server that could be used
        self.was_closed_by_server = False  # the last connection that had reached it

    @property
    def endpoint(self) -> Endpoint:
        return self._endpoints[self._position]

    @property
    def is_down(self) -> bool:
        return len(self._failures) == len(set(self._endpoints))

    @property
    def look_up_timeout(self) -> float:
        """It grows with each cycle of failures, so that a slow resolver or network eventually gets enough time."""
        return _ATTEMPT_SECONDS * min(1 + self._failures_in_a_row // len(self._endpoints), 6)

    @property
    def connect_timeout(self) -> float:
        """Short once there is a session: all endpoints must be tried within the lease that a restarted server gives."""
        return (
            min(_ATTEMPT_SECONDS, _CYCLE_SECONDS / len(self._endpoints)) if self._was_reached else self.look_up_timeout
        )

    def looking_up(self, now: float) -> None:
        self._step, self._step_began_at = ("dns", "got no answer to its DNS look-up"), now

    def connecting(self, now: float) -> None:
        self._step, self._step_began_at = ("silence", "was silent: it did not accept the connection"), now

    def greeting(self, now: float) -> None:
        self._step, self._step_began_at = ("silence", "accepted the connection, then was silent"), now

    def reached(self, now: float) -> None:
        self._failures.clear()
        self._was_reached = True
        self._failures_in_a_row, self._reached_at, self.is_refused = 0, now, False
        self._step, self._step_began_at = ("silence", "has gone silent"), now

    def failed(self, error: OSError | None, now: float) -> float:
        """Returns the seconds until the next attempt. `error` is None if the server closed the connection."""
        reached_at, self._reached_at = self._reached_at, None
        step, self._step = self._step, None
        if reached_at is not None:
            self.was_closed_by_server = error is None
        if reached_at is not None and not isinstance(error, TimeoutError):
            return 0.0 if now - reached_at > _BACKOFF_SECONDS_MIN else _BACKOFF_SECONDS_MIN * self._jitter()
        self.is_refused = isinstance(error, ConnectionRefusedError)
        self._failures[self.endpoint] = step if step and isinstance(error, TimeoutError) else _classify(error)
        self._position = (self._position + 1) % len(self._endpoints)
        self._failures_in_a_row += 1
        cycles, within_cycle = divmod(self._failures_in_a_row, len(self._endpoints))
        if within_cycle or reached_at is not None:
            return 0.0
        ceiling = min(_BACKOFF_SECONDS_MIN * 2.0 ** min(cycles - 1, 10), _BACKOFF_SECONDS_MAX)
        return ceiling * (0.5 + 0.5 * self._jitter())

    def unavailable(self, waited: float, now: float) -> Unavailable:
        outage, description = self.describe_outage(now)
        return Unavailable(f"no rdzv server answered within {waited:g} s: {description}", outage)

    def describe_outage(self, now: float) -> tuple[Outage, str]:
        failures, endpoint = dict(self._failures), self.endpoint
        if self._step is not None and (endpoint not in failures or now - self._step_began_at > _STUCK_SECONDS):
            failures[endpoint] = self._step
        failures = failures or {endpoint: ("silence", "closed the connection, and was silent since")}
        description = "; ".join(f"{endpoint} {text}" for endpoint, (_, text) in failures.items())
        outage, _ = next(reversed(failures.values()))
        return outage, description


def _classify(error: OSError | None) -> tuple[Outage, str]:
    if isinstance(error, socket.gaierror):
        return "dns", f"failed its DNS look-up ({error.strerror or error})"
    if isinstance(error, ServerUnusable):
        return "refused", str(error)
    if isinstance(error, ConnectionRefusedError):
        return "refused", "refused the connection (is rdzv-server running there?)"
    if error is None or isinstance(error, ConnectionError):
        return "refused", "refused us: it closed or reset the connection without a word"
    return "refused", f"could not be reached ({os.strerror(error.errno) if error.errno else error})"
