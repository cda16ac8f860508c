"""Merges the commands of one host's workers, which mostly want the same keys at the same time.

No worker may see what it could not have seen alone. So it shares a reply only if the server made that reply after the
worker had asked, and after every write that the relay had been given by then. Otherwise its command is sent again.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Hashable
from functools import partial

from rdzv.handoff.relay.tunnel import Tunnel
from rdzv.protocol.errors import Error
from rdzv.protocol.tcpstore import READY, WAITS, Command, Fetched, decode_number, encode_number
from rdzv.session.calls import Call

_READS = frozenset({"get", "multi_get", "check"})
_MERGED_SET_BYTES_MAX = 4096  # A large value that the server refuses must not take others with it.
_MERGED_SETS_MAX = 256
_BEFORE_SENDING = -math.inf  # as the time at which a ticket joined its request
_ANSWERED_AT_ONCE = Fetched(waited_seconds=0, has_all_keys=True, is_for_one=False, values=b"")
_WANTS_OWN_ITEM = 1  # as the number of a fetch
_CLOCK_RATE_MIN = 0.999  # of this host's clock, to the server's


class Ticket:
    """One worker's command. `done` is called once `payload` or `error` holds the outcome."""

    request: _Request

    def __init__(self, command: Command, done: Callable[[Ticket], object]) -> None:
        self.command = command
        self.done = done
        self.joined_at = _BEFORE_SENDING
        self.after: _Request | None = None  # the last write before it
        self.payload = b""
        self.values = b""  # of a wait's keys, as they were when it ended, if the server has sent them
        self.error: Error | None = None


class _Request:
    """What is sent for one or more tickets."""

    def __init__(self, command: Command, read_key: Hashable = None) -> None:
        self.command = command
        self.read_key = read_key
        self.tickets: list[Ticket] = []
        self.call: Call | None = None
        self.is_answered = False


class Merger:
    """While the server has not answered one worker's write, the others' commands gather. So they merge most when the
    server is busy, and a worker that is alone never waits. `call_soon` must be safe in any thread."""

    def __init__(self, tunnel: Tunnel, call_soon: Callable[[Callable[[], None]], object]) -> None:
        self._tunnel = tunnel
        self._call_soon = call_soon
        self._unsent: list[_Request] = []
        self._is_flush_due = False
        self._reads: dict[Hashable, _Request] = {}  # that others may still join
        self._last_write: _Request | None = None
        self._writes_in_flight = 0
        self._writers: set[object] = set()  # who has written since there was no write left

    def start(self, ticket: Ticket, worker: object) -> None:
        name = ticket.command.name
        if name in _READS or name == "wait":
            self._add_read(ticket)
        elif name in WAITS:
            self._add(ticket, _Request(ticket.command))
        else:
            self._add_write(ticket)
            self._writers.add(worker)
        if not self._writes_in_flight or self._writers == {worker}:
            self._flush_soon()

    def abandon(self, ticket: Ticket) -> None:
        """For a wait."""
        request = ticket.request
        if ticket in request.tickets:
            request.tickets.remove(ticket)
            if not request.tickets:
                if self._reads.get(request.read_key) is request:
                    del self._reads[request.read_key]
                if request.call is None:
                    self._unsent.remove(request)
                else:
                    self._tunnel.link.abandon(request.call)

    def _add(self, ticket: Ticket, request: _Request) -> None:
        if not request.tickets:
            self._unsent.append(request)
        request.tickets.append(ticket)
        ticket.request = request

    def _add_read(self, ticket: Ticket, number: int = 0) -> None:
        name, keys, _, _ = ticket.command
        request = self._reads.get(key := (name, number, *keys))
        # A wait for several keys remembers those that came and went, and a later wait would have seen others.
        if request is None or (request.call is not None and name == "wait" and len(keys) > 1):
            request = self._reads[key] = _Request(Command("fetch" if name == "wait" else name, keys, [], number), key)
        ticket.joined_at = _BEFORE_SENDING if request.call is None else time.monotonic()
        ticket.after = self._last_write
        self._add(ticket, request)

    def _add_write(self, ticket: Ticket) -> None:
        last = self._last_write
        if last is not None and last.call is None and (both := _merged(last.command, ticket.command)):
            last.command = both
        else:
            last = self._last_write = _Request(ticket.command)
        self._add(ticket, last)

    def _flush_soon(self) -> None:
        if self._unsent and not self._is_flush_due:
            self._is_flush_due = True
            self._call_soon(self._flush)

    def _flush(self) -> None:
        requests, self._unsent, self._is_flush_due = self._unsent, [], False
        calls = []
        for request in requests:
            self._writes_in_flight += _is_write(request)
            request.call = self._tunnel.new_call(request.command, partial(self._in_loop, request))
            calls.append(request.call)
        self._tunnel.link.start(*calls)

    def _in_loop(self, request: _Request, call: Call) -> None:
        self._call_soon(partial(self._on_reply, request, call))

    def _on_reply(self, request: _Request, call: Call) -> None:
        tickets, request.tickets, request.is_answered = request.tickets, [], True
        if self._reads.get(request.read_key) is request:
            del self._reads[request.read_key]
        if _is_write(request):
            self._writes_in_flight -= 1
            if self._last_write is request:
                self._writers.clear()
        if call.error is not None:
            for ticket in tickets:
                ticket.error = call.error
        elif request.read_key is not None:
            tickets = self._share_read(request, call, tickets)
        else:
            _share_write(request, call.payload, tickets)
        if not self._writes_in_flight:
            self._flush_soon()
        for ticket in tickets:
            ticket.done(ticket)

    def _share_read(self, request: _Request, call: Call, tickets: list[Ticket]) -> list[Ticket]:
        """Returns those that the reply is good for."""
        is_wait = request.command.name == "fetch"
        fetched = Fetched.decode(call.payload) if is_wait else _ANSWERED_AT_ONCE
        made_after = call.started_at
        if fetched.has_all_keys or fetched.is_for_one:  # Or else a key may have come and gone before a late wait began.
            made_after += _CLOCK_RATE_MIN * fetched.waited_seconds
        served: list[Ticket] = []
        for ticket in tickets:
            if ticket.joined_at >= made_after or not (ticket.after is None or ticket.after.is_answered):
                self._add_read(ticket, _WANTS_OWN_ITEM if fetched.is_for_one else request.command.number)
            elif fetched.is_for_one and served:
                self._add_read(ticket, _WANTS_OWN_ITEM)
            else:
                ticket.payload, ticket.values = READY if is_wait else call.payload, fetched.values
                served.append(ticket)
        return served


def _is_write(request: _Request) -> bool:
    """Any command that the server answers at once, and that is not shared, is treated as one."""
    return request.read_key is None and request.command.name not in WAITS


def _merged(first: Command, second: Command) -> Command | None:
    if first.name in ("set", "multi_set") and second.name == "set" and len(first.keys) < _MERGED_SETS_MAX:
        is_small = max(map(len, first.values + second.values)) <= _MERGED_SET_BYTES_MAX
        return Command("multi_set", first.keys + second.keys, first.values + second.values) if is_small else None
    if first.name == second.name == "add" and first.keys == second.keys and 0 < first.number < 2**32:
        return first._replace(number=first.number + 1) if second.number == 1 else None
    return None


def _share_write(request: _Request, payload: bytes, tickets: list[Ticket]) -> None:
    """Each of several additions gets the sum up to and with its own."""
    for later, ticket in enumerate(reversed(tickets)):
        is_sum = later and request.command.name == "add"
        ticket.payload = encode_number((decode_number(payload) - later + 2**63) % 2**64 - 2**63) if is_sum else payload
