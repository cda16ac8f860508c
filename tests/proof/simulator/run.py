"""One seed: faults first, then a healed world in which everything must finish."""

import asyncio
import os
from collections import Counter, defaultdict
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import rdzv.aio
from rdzv.protocol.messages import NO_JOB
from rdzv.session.credentials import default_token
from rendezvous.core.core import Core
from rendezvous.core.sessions.access import Access
from rendezvous.server.connections.base import InactiveConnection
from rendezvous.server.connections.native import NativeConnection
from rendezvous.server.drop_log import DropLog
from rendezvous.server.role import Role
from tests.proof import linearizability
from tests.proof.simulator import faults, gang, programs
from tests.proof.simulator.guarantees import Witness, check_core
from tests.proof.simulator.machines import Machine, World
from tests.proof.simulator.network import Network
from tests.proof.simulator.storage import Medium, SimulatedStorage

FAULTS = 8
SECONDS_TO_FINISH = 200
JOBS = ("a", "b")


def simulate(seed, *, fenced=True, tell=None, with_agents=False):
    """Returns counts of what happened."""
    world = World(seed)
    small_pieces = patch("rendezvous.journal.records.PIECE_BYTES", 400)
    frequent_snapshots = patch("rendezvous.journal.journal._GARBAGE_BYTES_MIN", 50_000)
    with world.in_charge(), small_pieces, frequent_snapshots:
        try:
            return Run(world, fenced, tell, with_agents).play()
        except Exception as error:
            again = f"python -m tests.proof.simulator {seed}{' --agents' * with_agents}"
            raise AssertionError(f"seed {seed} fails at {world.now:.3f} s ({again}): {error!r}") from error


class Run:
    def __init__(self, world, fenced, tell, with_agents):
        self.world, self._tell = world, tell
        self.gang = gang.GangWitness() if with_agents else None
        world.network = Network(world)
        self.medium = Medium(world, shared=world.random.random() < 0.5)
        self.medium.is_fenced = fenced
        self.addresses = ["10.0.0.1", "10.0.0.2"][: 1 + self.medium.shared]
        self.endpoint = ",".join(self.addresses)
        self.servers, self.members, self.store_users, self._programs = {}, [], [], {}
        self.witness, self.histories, self.counts = Witness(), defaultdict(list), Counter()
        self.is_healed = False

    def play(self):
        world = self.world
        for address in self.addresses:
            self.start_server(address)
        story = world.nature.start(self._story())
        while not story.done():
            self._step()
        story.result()
        give_up_at = world.now + SECONDS_TO_FINISH
        while busy := [machine.name for machine, task in self._programs.items() if machine.alive and not task.done()]:
            assert world.now < give_up_at, f"{busy} made no progress in a healed world"
            self._step()
        world.step()  # so that the last program's exception is seen
        for task in self._programs.values():
            if task.done():
                task.result()
        assert self.witness.has_finished, "the job never finished"
        for history in self.histories.values():
            linearizability.check(history)
        return self.counts + Counter(compactions=self.medium.compactions, terms=self.medium.term)

    def start_server(self, address):
        machine = self.world.network.servers[address] = Machine(self.world, address)
        server = self.servers[address] = SimpleNamespace(machine=machine, role=None)
        server.storage = SimulatedStorage(self.medium, machine)

        async def serve():
            role = server.role = Role(
                partial(Core, None, Access(default_token(NO_JOB).text, float, os.urandom)), server.storage, DropLog()
            )
            await role.start()
            machine.accept = lambda: (
                NativeConnection(role.driver, None) if role.driver else InactiveConnection(role.why_not, 10)
            )
            raise await role.failure

        machine.start(serve())

    def start_member(self):
        machine = Machine(self.world, f"m{len(self.members)}")
        self.members.append(machine)
        self._programs[machine] = machine.start((gang.agent if self.gang else programs.member)(self, machine.name))

    def some_server(self):
        """Mostly the active one."""
        active = [address for address, server in self.servers.items() if server.role and server.role.driver]
        return self.world.random.choice(active * 3 + self.addresses)

    def clients(self):
        return [machine for machine in (*self.members, *self.store_users) if machine.alive]

    def harm(self, machine):
        self.witness.harmed.add(machine.name)
        return machine

    async def _story(self):
        random = self.world.random
        for job in JOBS:
            async with rdzv.aio.Store(job, endpoint=self.endpoint) as store:
                await store.add("key", 0)
        for _ in range(5):
            self.start_member()
        for index, job in enumerate(JOBS * (0 if self.gang else 2)):
            machine = Machine(self.world, f"user{index}")
            self.store_users.append(machine)
            endpoint = ",".join(random.sample(self.addresses, len(self.addresses)))
            self._programs[machine] = machine.start(programs.store_user(self, job, endpoint))

        # The service has one fault at a time. Those of clients overlap it, and each other.
        tracks = random.choice(
            [[faults.OF_THE_SERVICE], [faults.OF_CLIENTS], [faults.OF_THE_SERVICE, faults.OF_CLIENTS]]
        )
        await asyncio.gather(*map(self._inflict, [*tracks, *[gang.OF_AN_OPERATOR] * bool(self.gang)]))
        self.is_healed, self.world.network.is_faulty = True, False

    async def _inflict(self, choices):
        random = self.world.random
        for _ in range(FAULTS):
            await asyncio.sleep(random.expovariate(0.5))
            fault = random.choice(choices)
            self.counts[fault.__name__] += 1
            if self._tell:
                self._tell(f"{self.world.now:.3f} {fault.__name__}")
            await fault(self, random)

    def _step(self):
        self.world.step()
        for server in self.servers.values():
            if server.role and server.role.driver:
                check_core(server.role.driver.core)
