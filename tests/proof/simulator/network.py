"""TCP as programs see it: bytes in order, but late, in other pieces, cut off, or lost for good."""

import asyncio
from collections import deque

from tests.proof.simulator.machines import Machine

_END_OF_STREAM = None


class End(asyncio.Transport):
    """One side of a connection."""

    def __init__(self, network, machine):
        super().__init__({"sockname": ("10.0.1.1", 1), "peername": ("10.0.1.2", 2)})
        self._network, self.machine = network, machine
        self.peer = self.protocol = None
        self.held_until = 0  # nothing arrives here before then
        self.deaf = self.closed = False
        self._inbox, self._on_the_way = deque(), deque()
        self._reading = True
        machine.ends.append(self)

    def attach(self, protocol):
        self.protocol = protocol
        protocol.connection_made(self)
        self.machine.call_soon(self._read)

    def write(self, data):
        if self.closed or not data:
            return
        data, random = bytes(data), self._network.random
        cut = random.randrange(len(data)) if random.random() < 0.1 else 0
        for part in filter(None, (data[:cut], data[cut:])):
            self.peer.expect(part)
        # TCP repeats nothing, but a client that reconnects does. This tries it at every other moment too.
        if self._network.repeats(data) and self.machine.accept is None:
            self.peer.expect(data)

    def expect(self, data):
        self._on_the_way.append(data)
        self.machine.call_later(self._network.delay(), self._arrive)

    def close(self):
        if not self.closed:
            self.vanish(silently=False)
            if self.protocol is not None:
                self.machine.call_soon(self.protocol.connection_lost, None)

    abort = close

    def vanish(self, silently):
        if not self.closed and not silently:
            self.peer.expect(_END_OF_STREAM)
        self.closed = True

    def reset(self):
        """What is on its way is lost, and both sides find out."""
        for end in (self, self.peer):
            end._on_the_way.clear()
            end._on_the_way.append(_END_OF_STREAM)
            end.machine.call_later(self._network.delay(), end._arrive)

    def is_closing(self):
        return self.closed

    def pause_reading(self):
        self._reading = False

    def resume_reading(self):
        self._reading = True
        self.machine.call_soon(self._read)

    def set_write_buffer_limits(self, high=None, low=None):
        pass

    def get_write_buffer_size(self):
        return 0

    def _arrive(self):
        if self.machine.time() < self.held_until:
            self.machine.call_at(self.held_until, self._arrive)
        elif self._on_the_way and not self.deaf:
            self._inbox.append(self._on_the_way.popleft())
            self._read()

    def _read(self):
        while self._inbox and self._reading and self.protocol is not None and not self.closed:
            data = self._inbox.popleft()
            if data is _END_OF_STREAM:
                self.close()
            else:
                self.protocol.data_received(data)


class Network:
    def __init__(self, world):
        self.random = world.random
        self.servers: dict[str, Machine] = {}  # by address
        self.cut_off: set[Machine] = set()
        self.holds: dict[Machine, float] = {}  # for how long a machine's next connection is held on its way
        self.is_faulty = True

    def delay(self):
        return self.random.uniform(0, 0.1 if self.is_faulty and self.random.random() < 0.05 else 0.002)

    def repeats(self, data):
        is_request = not any(word in data for word in (b"hello", b"\xa4open", b"cancel", b"bye"))
        return self.is_faulty and is_request and self.random.random() < 0.05

    async def connect(self, client, address, factory):
        await asyncio.sleep(self.delay())
        server = self.servers.get(address)
        if self.cut_off & {client, server}:
            await asyncio.Event().wait()
        if server is None or not server.alive or server.accept is None:
            raise ConnectionRefusedError
        near, far = End(self, client), End(self, server)
        near.peer, far.peer = far, near
        far.held_until = client.time() + self.holds.pop(client, 0)
        server.call_at(far.held_until, lambda: far.attach(server.accept()))
        near.attach(factory())
        return near, near.protocol
