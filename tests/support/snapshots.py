"""Agents whose workers keep snapshots, and seeded faults for them."""

import os
import random
import re
import signal
import sys
import time
from contextlib import suppress

from tests.support.processes import ROOT
from tests.support.waiting import wait_until

TRAINER = ROOT / "tests/agent/snapshots/trainer.py"
PATIENCE = 150
LINE = r"generation (\d+): rank (\d+) of \d+ \(pid (\d+)\) "


class Gang:
    """Its workers print as tests/agent/snapshots/trainer.py does."""

    def __init__(self, processes, nnodes, *arguments, flags=(), script=TRAINER, job="job"):
        self._processes, self._worker = processes, [sys.executable, script, *arguments]
        self._flags = "--job", job, "--nnodes", nnodes, "--max-restarts", 30, "--no-bench", "--last-call", 0.5, *flags
        self.agents = []

    def add(self, count=1, **options):
        for _ in range(count):
            host = f"--host=node{len(self.agents)}"
            self.agents.append(self._processes.plain_agent(*self._flags, host, worker=self._worker, **options))
        return self

    def lines(self, pattern):
        """The generation, rank, pid and the groups of each, with its agent."""
        return [
            (*map(int, found[:3]), *found[3:], agent)
            for agent in self.agents
            for found in re.findall(f"{LINE}{pattern}\n", agent.stdout)
        ]

    def wait_for(self, pattern, generation, count=1):
        def look():
            found = sorted((each for each in self.lines(pattern) if each[0] == generation), key=lambda each: each[1])
            assert len(found) >= count or any(each.process.poll() is None for each in self.agents), self.log
            return len(found) >= count and found

        try:
            return wait_until(look, PATIENCE, pause=0.02)
        except AssertionError as error:
            raise AssertionError(f"no {count} lines {pattern!r} in generation {generation}:\n{self.log}") from error

    @property
    def log(self):
        return "\n".join(line for each in self.agents for line in each.stderr.splitlines() if line.startswith("rdzv"))

    def has_said(self, text):
        return wait_until(lambda: text in self.log)

    def restored(self, generation, size):
        (step,) = {each[3] for each in self.wait_for(r"restored (\w+)", generation, size)}
        return None if step == "None" else int(step)

    def last_step(self, generation):
        return max((int(each[3]) for each in self.lines(r"did step (\d+)") if each[0] == generation), default=None)

    def hold(self, generation, step):
        (self._processes.folder / f"hold-{generation}-{step}").touch()

    def ending(self, size):
        """What each rank has printed at the end, once all agents that are left have succeeded."""
        assert {each.wait(PATIENCE) for each in self.agents} - {-signal.SIGKILL, 143} == {0}, self.log
        endings = sorted(self.lines("ended with (.*)"), key=lambda each: each[:2])
        return [each[3] for each in endings[-size:]]

    def finish(self, size):
        (self._processes.folder / "finish").touch()
        return self.ending(size)

    def suffer(self, seed, faults, size, seconds):
        """Kills a worker or a host at a random moment of each generation. Returns the steps that each has cost."""
        chance, costs = random.Random(seed), []
        for generation, fault in enumerate(faults, 1):
            first = (self.restored(generation, size) or 0) + 1
            _, _, pid, agent = chance.choice(self.wait_for(f"did step {first + 2}", generation, size))
            time.sleep(chance.uniform(0, seconds))
            if fault == "host":
                agent.signal_tree(signal.SIGKILL)
                self.add()
            else:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            step = self.restored(generation + 1, size)
            assert step is not None, self.log
            costs.append(self.last_step(generation) - step)
        return costs
