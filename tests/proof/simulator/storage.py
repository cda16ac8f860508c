"""A disk or an etcd. What is sent to it may land after its sender has been killed, paused or deposed."""

import asyncio

from rendezvous.journal.storage import StorageFull, StorageLost

LEASE_SECONDS = 3


class Medium:
    def __init__(self, world, shared):
        self.world, self.shared = world, shared
        self.pieces = {}
        self.term = 0
        self.lease_ends_at = self.slow_until = self.full_until = 0
        self.is_fenced = True
        self.compactions = 0
        self._ever_stored = {}

    def store(self, pieces):
        for key, value in pieces:
            assert self._ever_stored.setdefault(key, value) == value, (
                "two servers have written one piece of the journal"
            )
            self.pieces[key] = value


class SimulatedStorage:
    name = "the simulated state"

    def __init__(self, medium, machine):
        self.shared = medium.shared
        self.cut_off_until = 0
        self._medium, self._machine, self._world = medium, machine, medium.world
        self._term = None

    async def acquire(self, on_standby):
        while not await self._remotely(self._claim):
            on_standby("it is a standby")
            await asyncio.sleep(0.1)

    async def hold(self):
        while True:
            await asyncio.sleep(0.5)
            try:
                if self.shared and not await asyncio.wait_for(self._remotely(self._renew), LEASE_SECONDS):
                    raise StorageLost("its lease has ended")
            except asyncio.TimeoutError:
                raise StorageLost("it is cut off") from None

    async def release(self):
        pass

    async def read(self, before):
        for piece in await self._fenced(lambda: sorted(p for p in self._medium.pieces.items() if p[0] < before)):
            yield piece

    async def write(self, pieces):
        if pieces and self._world.now < self._medium.full_until:
            raise StorageFull("it is full")
        for some in [[piece] for piece in pieces] or [[]]:
            await self._fenced(lambda some=some: self._medium.store(some))

    async def delete(self, start, before):
        def delete():
            self._medium.pieces = {
                key: value for key, value in self._medium.pieces.items() if not start <= key < before
            }
            self._medium.compactions += 1

        await self._fenced(delete)

    def _claim(self):
        medium = self._medium
        if not self._machine.alive or (self.shared and self._world.now < medium.lease_ends_at):
            return False
        self._term = medium.term = medium.term + 1
        return self._renew()

    def _renew(self):
        if self._term == self._medium.term:
            self._medium.lease_ends_at = self._world.now + LEASE_SECONDS
        return self._term == self._medium.term

    async def _fenced(self, work):
        medium, term = self._medium, self._term
        outcome = await self._remotely(lambda: [work()] if term == medium.term or not medium.is_fenced else [])
        if not outcome:
            raise StorageLost("another server has taken over")
        return outcome[0]

    async def _remotely(self, work):
        world, answer = self._world, self._machine.create_future()

        def serve():
            result = work()
            self._machine.call_later(world.random.uniform(0, 0.003), lambda: answer.done() or answer.set_result(result))

        arrives_at = max(world.now, self._medium.slow_until, self.cut_off_until) + world.random.uniform(0, 0.01)
        world.nature.call_at(arrives_at, serve)
        return await answer
