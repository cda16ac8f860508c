"""Processes as event loops that take turns on one virtual clock."""

import asyncio
import math
import time
from contextlib import ExitStack, contextmanager
from random import Random
from types import SimpleNamespace
from unittest.mock import patch


class Machine(asyncio.BaseEventLoop):
    def __init__(self, world, name):
        super().__init__()
        self.world, self.name = world, name
        self.alive, self.paused_until = True, 0
        self.ends = []  # of its connections
        self.accept = None  # a server's factory of protocols
        self._selector = SimpleNamespace(select=lambda timeout: [])
        self.set_exception_handler(lambda loop, context: world.errors.append(context))
        world.machines.append(self)

    @property
    def due(self):
        if not self.alive:
            return math.inf
        work_at = 0 if self._ready else self._scheduled[0].when() if self._scheduled else math.inf
        return max(work_at, self.paused_until)

    def start(self, coroutine):
        task = self.create_task(coroutine)
        task.add_done_callback(lambda task: task.cancelled() or task.result())  # an exception fails the run
        self.world.tasks.append(task)
        return task

    def step(self):
        asyncio.events._set_running_loop(self)
        try:
            self._run_once()
        finally:
            asyncio.events._set_running_loop(None)

    def kill(self, *, silently=False):
        """Silently is a loss of power: no peer is told."""
        self.alive = False
        for end in self.ends:
            end.vanish(silently)

    async def create_connection(self, factory, address, port, family):
        return await self.world.network.connect(self, address, factory)

    def time(self):
        return self.world.now

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass


class World:
    def __init__(self, seed):
        self.random = Random(seed)
        self.now = 1000.0
        self.machines, self.tasks, self.errors = [], [], []
        self.network = None
        self.nature = Machine(self, "nature")  # runs what no fault can stop

    def step(self):
        due = [machine.due for machine in self.machines]
        self.now = max(self.now, min(due)) + 1e-6
        self.random.choice([each for each, at in zip(self.machines, due, strict=True) if at <= self.now]).step()
        for context in self.errors:
            raise context.get("exception") or AssertionError(context["message"])

    @contextmanager
    def in_charge(self):
        """Of time and chance, for all code in this process."""
        with ExitStack() as stack:
            stack.enter_context(patch.object(time, "monotonic", lambda: self.now))
            stack.enter_context(patch.object(time, "time", lambda: 1.8e9 + self.now))
            stack.enter_context(patch("os.urandom", self.random.randbytes))
            stack.enter_context(patch("rdzv.session.join_config.free_port", lambda other_than: other_than + 1))
            stack.enter_context(patch("rdzv.aio.link.open_links", set()))
            stack.callback(self._end)
            yield

    def _end(self):
        for machine in self.machines:
            machine.kill(silently=True)
        for machine in self.machines:
            while tasks := asyncio.all_tasks(machine):
                for task in tasks:
                    task.cancel()
                machine.step()
            machine.close()
