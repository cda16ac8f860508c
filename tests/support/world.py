"""The core with no sockets and a clock that the test turns. Everything still passes through msgpack."""

import math
import os
from itertools import count

import msgpack

from rdzv.protocol.errors import error_from_wire
from rdzv.protocol.framing import decode_reply
from rdzv.protocol.messages import VERSION, Fault, Launch, Policy, RankAssignment
from rdzv.protocol.tokens import expiry_of, narrowed, proofs
from rendezvous.core.base.limits import Limits
from rendezvous.core.core import Core
from rendezvous.core.persistence.changes import RowTree
from rendezvous.core.sessions.access import Access
from rendezvous.server.egress.outbox import frame_parts
from tests.support.invariants import check_invariants

MANY_SESSIONS = 200  # with more, the invariants are checked only every so many steps, or a test would take minutes


def through_msgpack(value):
    return msgpack.unpackb(msgpack.packb(value))


class World:
    def __init__(self, token=None, keep_rows=True, **limits):
        self.core = Core(Limits(**limits), Access(token, lambda: self.now, os.urandom), keeps_rows=keep_rows)
        self.now, self.steps = 0.0, 0
        self.rows = {} if keep_rows else None
        self.peers = []
        self.log = []
        self.by_connection = {}
        self.numbers = count(1)

    def peer(self, job="job", **options):
        peer = Peer(self, job, **options)
        self.peers.append(peer)
        return peer.connect()

    def applicant(self, name, size, *, job="job", ttl=math.inf, grace=1, workers_of=0, **options):
        peer = self.peer(job, ttl=ttl, grace=grace, workers_of=workers_of)
        peer.join(name, size, **options)
        return peer

    def group(self, count, size=None, **options):
        """Members m0, m1, ... of a sealed generation."""
        peers = [self.applicant(f"m{index}", size or count, **options) for index in range(count)]
        if not peers[0].joining.done:
            self.advance(options.get("last_call", 5))
        assert [peer.seat.rank for peer in peers] == list(range(count))
        return peers

    def advance(self, seconds):
        end = self.now + seconds
        while self.core.next_deadline <= end:
            self.now = max(self.now, self.core.next_deadline)
            self.core.tick(self.now)
            self.settle()
        self.now = end

    def take_batch(self):
        self.steps += 1
        if len(self.core.sessions) <= MANY_SESSIONS or self.steps % MANY_SESSIONS == 0:
            check_invariants(self.core)
        return self.core.take_batch()

    def settle(self):
        batch = self.take_batch()
        self.log += [line.text for line in batch.log_lines]
        for path, row in batch.changes:
            if row is None:
                self.rows = {other: kept for other, kept in self.rows.items() if other[: len(path)] != path}
            else:
                self.rows[path] = through_msgpack(row)
        for connection, replies in batch.sends.items():
            for request_id, reply in replies:
                if peer := self.by_connection.get(connection):
                    peer.deliver(b"".join(frame_parts(request_id, reply)))
        for connection, _ in batch.hang_ups:
            if (peer := self.by_connection.pop(connection, None)) and peer.connection == connection:
                peer.connection = None

    def restart(self):
        """Replace the core by one made from the rows alone."""
        connected = [peer for peer in self.peers if peer.connection]
        self.core = self.restored_core()
        self.by_connection.clear()
        self.settle()
        for peer in connected:
            peer.connect()

    def restored_core(self):
        core = Core(self.core.limits, self.core.access)
        (tree := RowTree()).apply(self.rows.items())
        core.restore(tree, self.now)
        return core


class Pending:
    def __init__(self, peer, request_id, lane, operation, arguments):
        self.peer, self.id, self.lane = peer, request_id, lane
        self.message = [request_id, lane, operation, list(arguments)]
        self.done, self.payload, self.error = False, None, None

    @property
    def result(self):
        assert self.done, "it is still waiting"
        if self.error:
            raise self.error
        return self.payload

    def cancel(self):
        self.peer.transmit([self.id, self.lane, "cancel", []])
        return self

    def retry(self):
        self.done, self.payload, self.error = False, None, None
        self.peer.waiting[self.id] = self
        self.peer.transmit(self.message)
        return self


class Peer:
    def __init__(self, world, job, ttl=math.inf, grace=1, token=None, workers_of=0, address="10.0.0.1"):
        self.address = address
        self.workers_of = workers_of
        self.world, self.job, self.ttl, self.grace, self.token = world, job, ttl, grace, token
        self.session = len(world.peers).to_bytes(16, "big")
        self.attempt = self.last_id = 0
        self.connection = self.joining = self.challenge = None
        self.answers_probes = True
        self.has_said_goodbye = False
        self.waiting = {}
        self.events = []
        self.received = []  # the size of each message

    def connect(self):
        self.attempt += 1
        self.connection = next(self.world.numbers)
        self.world.by_connection[self.connection] = self
        self.world.core.connected(self.connection, self.world.now)
        key, nonce = self.token and narrowed(self.token, self.job), self.token and bytes(16)
        self.transmit([0, 0, "hello", [VERSION, self.job, expiry_of(key or "") or 0, nonce]])
        proof = proofs(key, nonce, self.challenge[0])[1] if key and self.challenge else None
        opening = [proof, self.session, self.attempt, self.attempt > 1, self.ttl, self.grace, self.address]
        self.transmit([0, 0, "open", [*opening, self.workers_of]])
        for pending in list(self.waiting.values()):
            self.transmit(pending.message)
        return self

    def disconnect(self):
        self.world.core.disconnected(self.connection, self.world.now)
        del self.world.by_connection[self.connection]
        self.connection = None
        self.world.settle()

    def transmit(self, message):
        if self.connection:
            self.world.core.receive(self.connection, through_msgpack(message), self.world.now)
            self.world.settle()

    def deliver(self, frame):
        self.received.append(len(frame))
        request_id, kind, payload = decode_reply(frame[4:])
        if kind == "challenge":
            self.challenge = payload
        elif not request_id:
            self.events.append((kind, payload))
            if kind == "probe" and self.answers_probes:
                self.ping()
        elif pending := self.waiting.pop(request_id, None):
            pending.done, pending.payload = True, payload
            pending.error = error_from_wire(payload) if kind == "error" else None

    def send(self, operation, *arguments, lane=None):
        if lane is None:
            busy = {pending.lane for pending in self.waiting.values()}
            lane = next(lane for lane in count() if lane not in busy)
        self.last_id += 1
        return Pending(self, self.last_id, lane, operation, arguments).retry()

    def on_job(self, operation, *arguments, **options):
        return self.send(operation, 0, *arguments, **options)

    def on_group(self, operation, *arguments, **options):
        return self.send(operation, self.seat.generation, *arguments, **options)

    def ping(self):
        self.transmit([0, 0, "ping", []])

    def bye(self, kind=None, reason=""):
        self.has_said_goodbye = True
        self.transmit([0, 0, "bye", [kind and Fault(kind, reason), reason]])

    def join(
        self,
        name,
        size,
        *,
        multiple_of=1,
        last_call=5,
        rejoin_timeout=60,
        max_restarts=None,
        host="host",
        address=None,
        rank=None,
        slots=1,
        role="default",
        topology=(),
        launch=None,
        policy=None,
        is_agent=False,
    ):
        least, most = size if isinstance(size, tuple) else (size, size)
        terms = [least, most, multiple_of, last_call, rejoin_timeout, max_restarts, None]
        self._application = [
            *terms,
            name,
            host,
            address,
            5000,
            rank,
            slots,
            role,
            list(topology),
            is_agent or bool(launch),
            6000,
        ]
        self._policy = policy or (Policy() if launch else None)
        self._last_seat, self.joining = (
            None,
            self.send("join", *self._application, None, self._policy, launch and Launch(*launch)),
        )
        return self.joining

    def reclaim(self, old, failure=(None, -1, ""), launch=None, server_seat=None, doubts=(False, False), **changes):
        """As the new session of `old`, a peer in another world."""
        self._application, self._policy, self._last_seat = old._application, old._policy, old.seat._replace(**changes)
        seat, self.joining = self._last_seat, Pending(self, 0, 0, "join", ())
        kind, rank, reason = failure
        claim = seat.generation, seat.rank, seat.size, seat.restarts, rank, kind and Fault(kind, reason)
        claim += server_seat, bool(old.told("stopping")), *doubts, old.memory
        return self.send("reclaim", *self._application, *claim, self._policy, launch and Launch(*launch))

    @property
    def memory(self):
        return next(reversed(self.told("memory")), None)

    def rejoin(self, reason=None):
        self._last_seat = self.seat
        self.joining = self.send("join", *self._application, reason and Fault("raised", reason), self._policy, None)
        return self.joining

    @property
    def seat(self):
        """The latest that it was given."""
        if self.joining is None:
            return None
        return (
            RankAssignment(*self.joining.payload) if self.joining.done and not self.joining.error else self._last_seat
        )

    def barrier(self, name="default", ranges=(), **options):
        return self.on_group("barrier", name, list(ranges), **options)

    def collective(self, kind, *parts, root=0, pickle=False, **options):
        return self.on_group("collective", kind, root, pickle, list(parts), **options)

    def close(self, **options):
        return self.on_group("close", **options)

    def abort(self, kind="aborted", reason="", detail="", final=False, symptom=None, signature=""):
        return self.on_group("abort", Fault(kind, reason, detail, symptom, signature), final)

    def told(self, kind):
        return [payload for event, payload in self.events if event == kind]

    @property
    def ending(self):
        """What it was last told of the end of a generation."""
        endings = self.told("ended")
        return error_from_wire(endings[-1][1]) if endings else None
