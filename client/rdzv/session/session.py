"""The client's side of the protocol: calls and their deadlines, retries, and heartbeats.

A front end reports what happens to its connection, calls `tick` at `wake_at`, and after each of those writes
`take_output()`. It must use a session from one thread at a time.

Only the client knows a call's deadline. When that passes it sends a cancel, and the server answers with who or what is
missing. If that answer does not come within a short extra time, the slack, the call raises `Unavailable`.
"""

from __future__ import annotations

import math
import os
from typing import Any, NamedTuple, NoReturn

from rdzv.protocol.errors import (
    AuthError,
    Error,
    GroupFailed,
    InvalidRequest,
    LimitError,
    StateLost,
    Timeout,
    Unavailable,
    error_from_wire,
)
from rdzv.protocol.framing import (
    GREETING_FRAME_BYTES,
    FrameReader,
    decode_reply,
    encode_request,
    request_frame,
    request_length,
)
from rdzv.protocol.messages import SESSION_LINGER_SECONDS, Fault
from rdzv.protocol.reports import Inspect
from rdzv.session.briefing import Briefing
from rdzv.session.calls import Call, Calls
from rdzv.session.causes import to_wire
from rdzv.session.generation_state import GenerationState, RunCallback
from rdzv.session.greeting import Greeting, refusal_in
from rdzv.session.liveness import Lease, Liveness
from rdzv.session.options import SessionOptions
from rdzv.session.reclaim import Reclaim
from rdzv.session.reconnect import ReconnectPolicy, ServerUnusable

_BYE = request_frame(0, 0, encode_request("bye", (None, "")))
_PING = request_frame(0, 0, encode_request("ping"))
_CANCEL = encode_request("cancel")
_EXPLAIN = encode_request("explain")
_EXPLAIN_SECONDS_MIN, _EXPLAIN_SECONDS_MAX = 2.0, 60.0
_SLACK_SECONDS_MIN, _SLACK_SECONDS_MAX = 0.25, 2.0
_SLACK_STEPS = 4
_GENERATIONS_REMEMBERED = 2


class Traffic(NamedTuple):
    messages_sent: int
    messages_received: int
    bytes_sent: int
    bytes_received: int


class Session:
    def __init__(self, options: SessionOptions, run_callback: RunCallback, wall_clock_lead: float) -> None:
        self.options = options
        self.reconnect = ReconnectPolicy(options.endpoints)
        self.ended: Error | None = None  # what calls raise once the session is over
        self.closed = False  # this side ended it, so leaving `with` has nothing left to do
        self.wake_at = math.inf
        self.briefing = Briefing()
        self._id = b""
        self._run_callback = run_callback
        self._calls = Calls()
        self._generations: dict[int, GenerationState] = {}
        self._output: list[bytes] = []
        self._reader = FrameReader()
        self._encryption = None
        if options.tls is not None:
            from rdzv.session.encryption import Encryption  # it imports ssl, which is slow

            self._encryption = Encryption(options.tls)
        self._liveness = Liveness(options.ttl, options.server_timeout, wall_clock_lead, options.outlives_server)
        self._reclaim = Reclaim() if options.outlives_server else None

        self._messages_sent = self._messages_received = self._bytes_sent = self._bytes_received = 0
        self._attempts = 0
        self._connected = False
        self._address = ""  # this end's
        self._greeting: Greeting | None = None  # until the peer has proved that it has the token
        self._established = False  # a server has welcomed this session at least once
        self._is_known = False  # a server has welcomed its present id
        self._frame_bytes_max = GREETING_FRAME_BYTES
        self._held_back: list[Call] = []  # until the welcome says how large a frame may be

    # From the caller

    @property
    def traffic(self) -> Traffic:
        return Traffic(self._messages_sent, self._messages_received, self._bytes_sent, self._bytes_received)

    @property
    def unreachable_since(self) -> float:
        """When the server began to leave heartbeats unanswered, or infinity."""
        return self._liveness.unreachable_since

    @property
    def is_connected(self) -> bool:
        return self._liveness.welcomed

    @property
    def lease(self) -> Lease:
        return self._liveness.lease

    def generation_state(self, generation: int) -> GenerationState:
        return self._generations.get(generation) or self._generations.setdefault(
            generation, GenerationState(self._run_callback)
        )

    def submit(self, call: Call, now: float) -> None:
        state = self._generations.get(call.operation.generation)
        if ended := (state and state.ended) or self.ended:
            call.finish(None, ended.copy())
            return
        if self._reclaim is not None and self._reclaim.needs_lost_state(call):
            call.finish(None, self._reclaim.loss.copy())
            return
        try:
            self._calls.start(call)
        except LimitError as error:
            call.finish(None, error)
        if call.done:
            return
        if self._reclaim is not None and call.operation.resume_key == "join":
            self._reclaim.join_sent(call.operation)
        if self.options.on_wait is not None and not call.operation.quiet:
            call.explain_at = now + _EXPLAIN_SECONDS_MIN
        self.wake_at = min(self.wake_at, call.deadline, call.explain_at)
        self._transmit(call, now)

    def abandon(self, call: Call) -> None:
        """The caller was cancelled or interrupted."""
        if call.done:
            self._calls.keep_result(call)
        elif self._calls.in_flight.get(call.id) is call:
            self._cancel(call)
            self._calls.remove(call, resumable=True)

    def end(self, error: Error, fault: Fault | None = None, reason: str = "", *, failed: bool = False) -> None:
        """Send `bye` if there is a connection. Every call, waiting or later, raises `error`."""
        if self.ended is not None:
            return
        if self._connected and self._greeting is None:
            self._output.append(request_frame(0, 0, encode_request("bye", (fault and to_wire(fault), reason))))
        for state in list(self._generations.values()):
            state.end(error, failed=failed)
        self.closed = not failed
        self.ended, self.wake_at = error, math.inf
        for call in list(self._calls.in_flight.values()):
            self._finish(call, None, error.copy())

    def confirm_lease(self, now: float) -> None:
        if self._liveness.welcomed and self.ended is None:
            self._ping(now)
            self.wake_at = min(self.wake_at, self._liveness.next_check_at)

    def detach(self) -> None:
        """In a forked child: end the session without telling the server or waking any caller."""
        self.ended = Error("this client belongs to the parent process: a forked child must make its own")
        self.closed = True

    # From the front end

    def take_output(self) -> bytes:
        output = b"".join(self._output)
        self._messages_sent += len(self._output)
        self._bytes_sent += len(output)
        self._output.clear()
        if self._encryption is None:
            return output
        return self._encryption.encrypt(output) if self._connected else b""

    def connection_made(self, address: str, now: float) -> None:
        self._connected, self._address, self._reader = True, address, FrameReader()
        if self._encryption is not None:
            self._encryption.connection_made(self.reconnect.endpoint)
        self._liveness.asked_at = self._liveness.sent_at = self._liveness.connected_at = now
        self.reconnect.greeting(now)
        self._greeting = Greeting(self.options.job, self.options.token)
        self._output.append(request_frame(0, 0, encode_request("hello", self._greeting.hello)))
        self.wake_at = min(self.wake_at, self._liveness.next_check_at)

    def connection_lost(self, error: OSError | None, now: float) -> float:
        """The connection, or the attempt at one, is over. Returns the seconds to wait before the next."""
        self._connected = False
        self._liveness.connection_ended(now)
        self._output.clear()
        self._held_back.clear()
        self._set_spare(False, now)
        if self._established:
            self._liveness.mark_unreachable(now)
            self.wake_at = min(self.wake_at, self._liveness.next_check_at)
        return self.reconnect.failed(error, now)

    def receive(self, data: bytes, now: float) -> None:
        """Raises `ConnectionError` if the connection is of no more use."""
        self._liveness.heard_at = now
        if self._encryption is not None:
            try:
                data = self._encryption.decrypt(data)
            except AuthError as error:
                self._connected = False
                self._distrust(AuthError(f"{self.reconnect.endpoint} {error}"), str(error))
                return
        self._bytes_received += len(data)
        self._reader.feed(data)
        try:
            while self.ended is None and (frame := self._reader.next_frame()) is not None:
                request_id, kind, payload = decode_reply(frame)
                self._messages_received += 1
                if self._greeting is not None:
                    self._on_greeting_answered(self._greeting, kind, payload, now)
                elif request_id:
                    self._on_reply(request_id, kind, payload, now)
                else:
                    self._on_event(kind, payload, now)
        except (LimitError, InvalidRequest):
            if self._established:
                raise ConnectionAbortedError("the server's reply made no sense") from None
            self._connected = False
            text = f"{self.reconnect.endpoint} answered, but it is not an rdzv server: check the endpoint's port"
            self.end(Unavailable(text, "refused"), failed=True)
        if self._liveness.welcomed:
            self._liveness.answered()

    def tick(self, now: float) -> None:
        """Raises `TimeoutError` if the server has been silent for so long that a new connection is worth a try."""
        if now < self.wake_at:
            return
        for call in list(self._calls.in_flight.values()):
            if call.deadline <= now:
                self._on_deadline(call, now)
            elif call.explain_at <= now:
                self._request_explanation(call, now)
        if now >= self._liveness.give_up_at:
            error = self.reconnect.unavailable(self.options.server_timeout, now)
            self.end(error, Fault("left", "it could not reach the server"), failed=True)
            return
        silent = now >= self._liveness.reconnect_at
        if silent:
            self._connected = False
            self._liveness.connection_ended(now)
        elif now >= self._liveness.heartbeat_at:
            self._ping(now)
        deadlines = (min(call.deadline, call.explain_at) for call in self._calls.in_flight.values())
        self.wake_at = min(self._liveness.next_check_at, min(deadlines, default=math.inf))
        if silent:
            raise TimeoutError

    def _ping(self, now: float) -> None:
        self._output.append(_PING)
        self._liveness.pinged(now)

    @property
    def is_claiming(self) -> bool:
        """The server's answers then say nothing of the seat."""
        return self._reclaim is not None and self._reclaim.claim is not None

    # The greeting

    def _on_greeting_answered(self, greeting: Greeting, kind: str, payload: Any, now: float) -> None:
        if kind == "inactive":
            raise ServerUnusable(f"is not active: {payload}")
        if refusal := refusal_in(kind, payload):
            self._distrust(refusal, f"refused this client: {refusal}")
        elif kind != "challenge":
            raise InvalidRequest("no challenge came")
        else:
            try:
                self._open(greeting.answer(payload), now)
            except AuthError as error:
                self._output.append(_BYE)  # so that the server can say so too
                self._distrust(AuthError(f"the server at {self.reconnect.endpoint} {error}"), str(error))

    def _distrust(self, error: Error, text: str) -> None:
        """A running job keeps trying. It must outlast a bad certificate, and a stranger on its server's port."""
        if self._established:
            raise ServerUnusable(text)
        self.end(error, failed=True)

    def _open(self, proof: bytes | None, now: float) -> None:
        """Send every unanswered request again too. The server's lanes make that harmless."""
        self._id = self._id or os.urandom(16)  # only now, so that forks of an unused client do not share one
        self._greeting, calls = None, list(self._calls.in_flight.values())
        self._attempts += 1
        self._liveness.asked_at = self._liveness.sent_at = now
        # A request sent so long ago may have taken effect in a session that the server has since forgotten.
        resume = self._is_known or any(
            now - call.sent_at > SESSION_LINGER_SECONDS and call.operation.resume_key != "join" for call in calls
        )
        opening = self.options.opening(proof, self._id, self._attempts, resume, self._address)
        self._output.append(request_frame(0, 0, encode_request("open", opening)))
        for call in calls:
            self._transmit(call, now)

    # Calls

    def _transmit(self, call: Call, now: float) -> None:
        is_behind_claim = self._reclaim is not None and self._reclaim.claim not in (None, call)
        if not self._connected or self._greeting is not None or is_behind_claim:
            return
        encoded, if_too_large = call.operation.encoded, call.operation.if_too_large
        if call.operation.with_age is not None:
            encoded = call.operation.with_age(max(now - call.started_at, 0))
        length = request_length(encoded)
        if self._liveness.welcomed and length > self._frame_bytes_max and if_too_large:
            encoded = if_too_large(length)  # the server then fails the collective for every member
            length = request_length(encoded)
        if not self._liveness.welcomed and (self._held_back or length > GREETING_FRAME_BYTES):
            self._held_back.append(call)
        elif length > self._frame_bytes_max:
            fact = f"the size of the {call.operation.name} request is {length}"
            limit = f"the server's limit of {self._frame_bytes_max} (--max-frame-bytes)"
            self._finish(call, None, LimitError(f"{fact}, past {limit}"))
        else:
            self._output.append(request_frame(call.id, call.lane, encoded))
            self._liveness.sent_at, call.sent_at = now, min(call.sent_at, now)
            if call.expired:
                self._cancel(call)

    def _cancel(self, call: Call) -> None:
        if self._connected and self._greeting is None:
            self._output.append(request_frame(call.id, call.lane, _CANCEL))

    def _request_explanation(self, call: Call, now: float) -> None:
        call.explain_at = now + min(now - call.started_at, _EXPLAIN_SECONDS_MAX)
        if self._liveness.welcomed:
            self._output.append(request_frame(call.id, call.lane, _EXPLAIN))
        else:
            self._report_wait(f"waiting for a server: {self.reconnect.describe_outage(now)[1]}")

    def _report_wait(self, text: str) -> None:
        if self.options.on_wait is not None:
            self._run_callback(self.options.on_wait, text)

    def _on_deadline(self, call: Call, now: float) -> None:
        """The slack passes in steps, so that a pause of this process uses only one and is not blamed on the server."""
        if call.slack_steps == _SLACK_STEPS or (self.reconnect.is_down and not self._connected):
            self._finish(call, None, self.reconnect.unavailable(call.timeout, now), resumable=True)
            return
        call.slack_steps += 1
        call.deadline = now + min(max(call.timeout / 10, _SLACK_SECONDS_MIN), _SLACK_SECONDS_MAX) / _SLACK_STEPS
        if not call.expired:
            call.expired = True
            self._cancel(call)

    def _on_reply(self, request_id: int, kind: str, payload: Any, now: float) -> None:
        call = self._calls.in_flight.get(request_id)
        error = error_from_wire(payload) if kind == "error" else None
        if not isinstance(error, Timeout):
            if call is not None:
                self._finish(call, payload, error)
                if self._reclaim is not None and call is self._reclaim.claim:
                    self._on_claim_answered(self._reclaim, error, now)
                elif not self.is_claiming:
                    self._liveness.confirmed(call.sent_at)
        elif call is None:
            self._calls.cancel_confirmed(request_id)
        elif call.expired:  # otherwise this answers the cancel of the earlier call that was resumed
            error.args = (str(error).replace("timed out", f"timed out after {call.timeout:g} s", 1),)
            self._finish(call, None, error, resumable=call.operation.survives_timeout or call.resumed)

    def _finish(self, call: Call, payload: Any, error: Error | None, *, resumable: bool = False) -> None:
        self._calls.remove(call, resumable=resumable)
        call.finish(payload, error)
        if self._reclaim is not None and call.operation.resume_key == "join" and error is None:
            self._reclaim.seated(call)

    # A server that has lost its state

    def _start_anew(self, reclaim: Reclaim, loss: StateLost, now: float) -> NoReturn:
        """Open another session on the next connection, and claim the seat before anything else is sent."""
        self._id, self._is_known, calls = b"", False, list(self._calls.in_flight.values())
        reclaim.loss, lease = loss, self.lease
        if now < min(lease.confirmed_at + self.options.ttl, lease.dropped_at + self.options.reconnect_grace):
            self.briefing.outage_since = lease.confirmed_at  # The new server came before the seat could be lost.
        if (reclaim.seat or reclaim.is_spare or self.briefing.memory) and reclaim.claim is None:
            self._report_wait("the server has lost its state, so the job is being formed again")
            state = None if reclaim.seat is None else self.generation_state(reclaim.seat.generation)
            self.submit(reclaim.new_claim(state, calls, self.briefing, self.lease.confirmed_at, now), now)
        for call in calls:
            call.sent_at = math.inf
            if reclaim.needs_lost_state(call):
                self._finish(call, None, loss.copy())
        raise ServerUnusable("has lost its state")

    def _on_claim_answered(self, reclaim: Reclaim, error: Error | None, now: float) -> None:
        reclaim.claim = None
        if isinstance(error, GroupFailed):  # the server has no seat for this member, which may join as a newcomer
            reclaim.seat = None
            self.briefing.note("unseated", (error.generation, True))
            self._on_ended(error.generation, error)
            for call in [
                call for call in self._calls.in_flight.values() if call.operation.generation == error.generation
            ]:
                self._finish(call, None, error.copy())
        elif error is not None:
            self.end(error, failed=True)
        elif reclaim.seat is not None and not reclaim.is_spare:
            self.briefing.reclaimed = reclaim.seat.generation
            self._report_wait("the job has been formed again on the server")
        if self.ended is None:
            self._ping(now)
        for call in list(self._calls.in_flight.values()):
            self._transmit(call, now)

    # Events

    def _on_event(self, kind: str, payload: Any, now: float) -> None:
        if kind == "welcome":
            self.briefing.server_host = payload[2]
            self._on_welcome(payload[1], now)
            self.briefing.note(kind, None)
        elif kind == "pong":
            self._liveness.ponged(is_seat_known=not self.is_claiming)
        elif kind == "refused":
            self._connected = False
            error = self.briefing.outcome or error_from_wire(payload)
            if isinstance(error, StateLost) and self._reclaim is not None:
                self._start_anew(self._reclaim, error, now)
            self.end(error, failed=True)
        elif kind == "probe":
            self._ping(now)
        elif kind == "spare":
            if self._reclaim is not None:
                self._reclaim.is_spare = payload
            self._set_spare(payload, now)
            if self.options.on_spare is not None:
                self._run_callback(self.options.on_spare, payload)
        elif kind == "waiting":
            self.generation_state(payload[0]).set_waiting(payload[1])
        elif kind == "inspect":
            self.generation_state(payload[0]).tell_agent(Inspect(*payload[1:]))
        elif kind == "notice":
            self.generation_state(payload[0]).tell_agent(payload[1])
        elif kind == "stop":
            stop = self.generation_state(payload[0]).stop
            stop.is_asked = True
            self.submit(Call(stop.question(payload[0]), math.inf, now, lambda: None), now)
        elif kind == "stopping":
            self.generation_state(payload[0]).stop.announcement = payload[1]
            self.generation_state(payload[0]).tell_agent(payload[1])
        elif kind == "holdup" and payload[0] in self._calls.in_flight:
            self._report_wait(payload[1])
        elif kind == "ended":
            self._on_ended(payload[0], error_from_wire(payload[1]))
        else:
            self.briefing.note(kind, payload)

    def _on_welcome(self, frame_bytes_max: int, now: float) -> None:
        self._liveness.welcomed = self._established = self._is_known = True
        self._liveness.answered()
        self._frame_bytes_max, self._reader.max_bytes = frame_bytes_max, 2**32
        self.reconnect.reached(now)
        self.wake_at = min(self.wake_at, self._liveness.heartbeat_at)
        held_back, self._held_back = self._held_back, []
        for call in held_back:
            if self._calls.in_flight.get(call.id) is call:
                self._transmit(call, now)

    def _set_spare(self, is_spare: bool, now: float) -> None:
        """A spare's join has no deadline while a generation is live. It gets a new one when that is no longer known."""
        for call in self._calls.in_flight.values():
            if call.operation.resume_key == "join" and not call.expired:
                call.deadline = math.inf if is_spare else min(call.deadline, now + call.timeout)
                self.wake_at = min(self.wake_at, call.deadline)

    def _on_ended(self, generation: int, error: Error) -> None:
        self.generation_state(generation).end(error, failed=isinstance(error, GroupFailed))
        self._calls.forget_generation(generation)
        for number in sorted(self._generations)[: -_GENERATIONS_REMEMBERED - 1]:
            del self._generations[number]
