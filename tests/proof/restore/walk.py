"""One walk. After each step the core keeps its invariants, and a core restored from its rows knows what it knows."""

import random

from rdzv.protocol.errors import Error
from rdzv.protocol.tcpstore import Command
from rendezvous.core.compat.pmi import Pmi
from rendezvous.core.jobs.registry import JOB_BYTES
from tests.proof.restore.actions import ACTIONS, LEASES, TCPSTORE_SHAPES, tcpstore_command
from tests.support.invariants import check_invariants
from tests.support.world import World, through_msgpack

STEPS = 60
ONLY_RELAYED = ("count", "await_count", "watch", "fetch")
ON_THE_PORT = {name: shape for name, shape in TCPSTORE_SHAPES.items() if name not in ONLY_RELAYED}
ON_THE_PORT |= {"barrier": (1, 0), "cancel_wait": (0, 0)}
TIGHT_LIMITS = (
    {"max_job_bytes": 3000},
    {"max_total_bytes": JOB_BYTES + 2900},
    {"max_value_bytes": 600},
    {"max_sessions": 4},
    {"max_job_workers": 3},
)


class Walk:
    def __init__(self, seed):
        chance = self.chance = random.Random(seed)
        world = self.world = World(**(chance.choice(TIGHT_LIMITS) if chance.random() < 0.3 else {}))
        world.size = chance.choice((1, 2, 2, 2, 3, (1, 2), (2, 3)))
        world.collective = chance.choice(("broadcast", "all_gather", "gather", "scatter"))
        world.last_generation = 1
        self.stock_clients = {}
        self.story = []
        self.world.rules_seed = seed
        self.first_join = chance.choice(("join", "join_policy", "join_launch", "join_launch", "reclaim"))
        # Each walk has a few kinds of step, so that it goes deep with those.
        own = [self.pass_time, self.restart, self.newcomer, self.worker, self.stock_client, self.come_back]
        self.steps = [*chance.sample(list(ACTIONS), chance.randint(2, 8)), *chance.sample(own, 3), self.restart]
        self.steps += chance.sample(["join", "barrier", "collective", "close(wait=False)", "bye", "cancel"], 3)

    def run(self):
        for _ in range(self.chance.randint(2, 4)):
            self.newcomer()
        for _ in range(STEPS):
            step, connected = self.chance.choice(self.steps), [peer for peer in self.world.peers if peer.connection]
            if callable(step) or not connected:
                step = step if callable(step) else self.newcomer
                self.story.append(step.__name__)
                step()
            else:
                peer = self.chance.choice(connected)
                self.story.append(f"{self.world.peers.index(peer)}: {step}")
                ACTIONS[step](self.chance, peer)
            self.compare_with_restored()
        self.end()

    def newcomer(self, **options):
        peer = self.world.peer(**self.chance.choice(LEASES), **options)
        if self.chance.random() < 0.9:
            ACTIONS[self.first_join if self.chance.random() < 0.8 else "join"](self.chance, peer)

    def worker(self):
        seats = [peer.seat for peer in self.world.peers if peer.seat and not peer.workers_of]
        self.world.last_generation = max((seat.generation for seat in seats), default=1)
        self.newcomer(workers_of=self.world.last_generation)

    def pass_time(self):
        self.world.advance(self.chance.choice((0.05, 0.2, 0.2, 1.5, 3, 20, 100, 700)))

    def restart(self):
        for peer in self.world.peers:
            if self.chance.random() < 0.2:  # it is not back at once, and perhaps never
                peer.connection = None
        self.stock_clients.clear()
        self.world.restart()

    def come_back(self):
        if away := [peer for peer in self.world.peers if not peer.connection and not peer.has_said_goodbye]:
            self.chance.choice(away).connect()

    def stock_client(self):
        world, slot = self.world, self.chance.randrange(2)
        if slot not in self.stock_clients:
            world.core.connected(connection := next(world.numbers), world.now)
            client = world.core.open_tcpstore(connection, "job", self.chance.randbytes(16), world.now)
            if not isinstance(client, Error):
                self.stock_clients[slot] = connection, client
        elif not world.core.greeted(self.stock_clients[slot][0]):
            del self.stock_clients[slot]
        else:
            try:
                command = Command(*tcpstore_command(self.chance, ON_THE_PORT))
                world.core.receive_command(self.stock_clients[slot][1], command, world.now)
            except Error:
                world.core.receive(self.stock_clients.pop(slot)[0], [0, 0, "bye", [None, ""]], world.now)
        world.settle()

    def restore(self):
        restored = self.world.restored_core()
        assert not restored.jobs.set_aside, restored.batch.log_lines[-1].text
        check_invariants(restored)
        return restored

    def compare_with_restored(self):
        restored = self.restore()
        jobs = [each for job in self.world.core.jobs.by_name.values() for each in job.with_children()]
        # A failure is announced early if the loss of all connections leaves nobody to report a better cause.
        if not any(job.state == "failing" and not job.membership.seats.by_name for job in jobs):
            assert promised(restored) == promised(self.world.core), "a restored core differs"

    def end(self):
        """Once everyone has gone, nothing may be left but the job's last generation number."""
        world = self.world
        self.story.append("all leave")
        for connection, _ in self.stock_clients.values():
            world.core.receive(connection, [0, 0, "bye", [None, ""]], world.now)
        for peer in world.peers:
            if not peer.has_said_goodbye:
                peer.waiting.clear()
                peer.connect().bye()
        world.advance(2 * world.core.limits.record_seconds)
        assert (world.core.used_bytes, world.core.sessions, world.core.jobs.by_name) == (0, {}, {})
        assert (world.core.jobs.records.by_name, world.core.jobs.records.used_bytes) == ({}, 0)
        assert set(world.rows) <= {("retired", "job")}


def promised(core):
    """All that clients may rely on after a restart."""
    jobs = {
        f"{each.name}/{each.parent_generation}": _job(each)
        for job in core.jobs.by_name.values()
        for each in job.with_children()
    }
    records = {name: _record(record) for name, record in core.jobs.records.by_name.items()}
    return through_msgpack([jobs, core.jobs.retired, records])


def _record(record):
    """A job of which only spares were left is over once it has been restored."""
    generations = [
        (n, each._replace(ending=each.ending and each.ending.to_wire())) for n, each in record.generations.items()
    ]
    return record.run.started_at, record.run.failures, record.run.outcome and record.run.outcome.to_wire(), generations


def _job(job):
    membership, rules, stop = job.membership, job.restart_rules, job.planned_stop
    launches = job.launches if job is job.root else None
    return {
        "last generation": job.last_generation,
        "outcome": job.outcome and job.outcome.to_wire(),
        "history": [(number, ending.to_wire()) for number, ending in job.history.endings.items()],
        "launch": launches and (membership.seats.by_name or launches.late_reply) and sorted(launches.agents),
        "late": launches and launches.late_reply and launches.late_reply.payload,
        "store": _store(job.kv.store),
        "standing": ({state: list(marks.items()) for state, marks in job.standing.marks.items()}, job.standing.blame),
        "restarts": membership.seats.by_name
        and (rules.policy, rules.first_failure, rules.quick_failures, [round(at, 6) for at in rules.failed_at]),
        "stop": stop and (stop.cause, stop.last_position, stop.stopped_at, stop.has_leaver),
        "sessions": {session.id.hex(): _session(job, session) for session in job.sessions},
        # Without a seated member, all that is left of a generation goes with the connections of its spares.
        "generation": membership.seats.by_name and (membership.job_spec, job.restarts, _generation(membership)),
    }


def _store(store):
    return {key: bytes(value) for key, value in store.values.items()}, {
        key: list(queue) for key, queue in store.queues.items()
    }


def _session(job, session):
    kept = {str(lane): (r.id, r.kept.kind, r.kept.payload) for lane, r in session.lanes.items() if r.kept}
    outcome = job.participants.kept_outcomes.get(session)
    return session.attempt, job.participants.generations.get(session), outcome and outcome.payload, kept


def _generation(membership):
    generation = membership.generation
    rounds = {repr(tuple(key)): list(map(_round, queue)) for key, queue in generation.rounds.open.items()}
    return {
        "state": (generation.number, generation.live, generation.ended, generation.closes_job, generation.is_last),
        "gone": sorted(generation.gone.items()),
        "cause": not generation.ended and generation.cause and generation.cause._replace(at=0),
        "members": [(m.session.id, m.spec, m.stayed, m in membership.seats) for m in generation.members],
        "stores": (_store(generation.kv.store), _store(Pmi.of(generation).store)),
        "rounds": (rounds, generation.rounds.exit and _round(generation.rounds.exit)),
    }


def _round(round_):
    return sorted(round_.absent), sorted(round_.parts.items()), round_.refusal and round_.refusal.to_wire()


def walk(seed):
    one = Walk(seed)
    try:
        one.run()
    except Exception as error:
        raise AssertionError(f"seed {seed} fails with {error!r:.400} after: {', '.join(one.story)}") from error
