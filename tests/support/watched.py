"""Agents of the simulated world, with workers whose state a test sets."""

import math

from rdzv.protocol.reports import HostReport, Stack, WorkerReport, WorkerWait

SLOTS = 2
SLEEP, STEP = "train.py:7 in load", "train.py:9 in step"


class Gang:
    def __init__(self, world, size=2, warning=60, timeout=math.inf, **options):
        self.world, self.times, self.size = world, (warning, timeout), size
        self.agents = [world.applicant(f"m{n}", size, host=f"node{n}", slots=SLOTS, **options) for n in range(size)]
        self.begin()

    def begin(self):
        self.moves, self.moved_at, self.sleeper, self.answered = 0, self.world.now, None, {}
        self.is_working, self.works, self.worked_at, self.steps = True, 0, self.world.now, None
        self.states, self.mute, self.has_timed_out = {}, set(), False
        self.summarize()

    def rejoin(self):
        for agent in self.agents:
            agent.rejoin()
        self.begin()

    def move(self, sleeper=None):
        """All do a collective. A `sleeper` then stays away from the next."""
        self.moves, self.moved_at, self.sleeper = self.moves + 1, self.world.now, sleeper
        self.summarize()

    def run(self, seconds, moving=False):
        """Agents answer at once, and send a summary each second."""
        for _ in range(seconds):
            self.world.advance(1)
            self.move() if moving else self.summarize()
            self.answer()

    def summarize(self):
        still = self.world.now - self.moved_at
        if self.is_working:
            self.works, self.worked_at = self.works + 1, self.world.now
        work = self.works, self.world.now - self.worked_at, self.steps and list(self.steps.seen_from(self.world.now))
        for n, agent in self.speaking():
            agent.on_group(
                "progress", *self.times, self.moves, still, self.sleeper is not None, n * SLOTS, 0, bytes(2), *work
            )

    def answer(self):
        for n, agent in self.speaking():
            for generation, serial, *_ in agent.told("inspect")[self.answered.get(n, 0) :]:
                if generation == agent.seat.generation:
                    agent.on_group("report", serial, self.report(n).encode())
            self.answered[n] = len(agent.told("inspect"))
        self.world.advance(0.2)

    def speaking(self):
        return [(n, agent) for n, agent in enumerate(self.agents) if n not in self.mute]

    def report(self, n):
        workers = list(map(self.worker, range(n * SLOTS, (n + 1) * SLOTS)))
        return HostReport(workers, [Stack("", each.where, [each.rank]) for each in workers], self.has_timed_out)

    def worker(self, rank):
        if rank in self.states:
            return WorkerReport(rank, self.states[rank], note="has exited")
        if self.sleeper in (None, rank):
            return WorkerReport(rank, "running", SLEEP, counts={"0": self.moves})
        wait = WorkerWait("collective", "all_reduce", "0", self.moves + 1, (0, self.size * SLOTS, 1))
        return WorkerReport(rank, "running", STEP, "", wait, {"0": self.moves + 1})

    def status(self):
        return look(self.world)


def look(world, view="job", job="job"):
    (viewer := world.peer(job)).send("status", "summary", False, 0, 1)
    found = viewer.send("status", view, False, 0, 1000).result
    viewer.bye()
    return found
