"""What a client may do next. Each action takes the walk's random numbers and a connected peer."""

import math
import random

from rdzv.protocol.messages import Fault, Policy
from rdzv.protocol.reports import HostReport, Stack, WorkerReport, WorkerWait
from rdzv.protocol.snapshots import Held, Mark, Offer, Report, Verdict
from rdzv.protocol.tcpstore import Command, as_relayed

LARGE = bytes(500)  # a reply of this size has a row of its own
KEYS = ("a", "b", "c")
HOSTS = ("node0", "NODE0", "node1", "node2", "node3")
PMI_LINES = (
    b"cmd=init pmi_version=1 pmi_subversion=1",
    b"cmd=put key=k value=v",
    b"cmd=get key=k",
    b"cmd=get key=PMI_process_mapping",
    b"cmd=get_my_kvsname",
    b"cmd=barrier_in",
    b"cmd=barrier_in",
    b"cmd=finalize",
    b"cmd=abort exitcode=1",
    b"",
)
TCPSTORE_SHAPES = {
    **dict.fromkeys(("set", "append", "queue_push"), (1, 1)),
    **dict.fromkeys(("get", "add", "delete_key", "queue_pop", "queue_len", "count", "await_count", "watch"), (1, 0)),
    **dict.fromkeys(("check", "wait", "fetch", "multi_get"), (2, 0)),
    **dict.fromkeys(("num_keys", "list_keys"), (0, 0)),
    "compare_set": (1, 2),
    "multi_set": (2, 2),
    "ping": (0, 1),
}


def generation_of(peer):
    return peer.seat.generation if peer.seat else peer.world.last_generation


def a_value(chance):
    return chance.choice((b"", b"7", LARGE, LARGE, 3 * LARGE))


def some_keys(chance):
    return chance.choices(KEYS, k=chance.randrange(4))


def tcpstore_command(chance, shapes=TCPSTORE_SHAPES):
    name, (keys, values) = chance.choice(list(shapes.items()))
    keys = [key.encode() for key in chance.choices(KEYS, k=keys)]
    return as_relayed(Command(name, keys, [a_value(chance) for _ in range(values)], chance.randrange(4)))


def on_store(operation, arguments):
    def action(chance, peer):
        peer.send(operation, chance.choice((0, generation_of(peer))), *arguments(chance))

    return action


def one_key(chance):
    return [chance.choice(KEYS)]


def key_and_value(chance):
    return chance.choice(KEYS), a_value(chance)


def join(chance, peer, launch=None, has_policy=False):
    if peer.joining:
        peer.rejoin(chance.choice((None, "an error")))
        return
    size = peer.world.size if chance.random() < 0.9 else chance.choice((1, 2, (1, 3)))
    name = f"m{len(peer.world.peers) if chance.random() < 0.8 else chance.randrange(3)}"
    rank = chance.randrange(size) if isinstance(size, int) and chance.random() < 0.1 else None
    rules = chance if chance.random() < 0.1 else random.Random(peer.world.rules_seed)  # Agents must agree on them.
    options = {"max_restarts": rules.choice((None, None, None, 1, 1, 0)), "rejoin_timeout": chance.choice((2, 60))}
    options["last_call"] = chance.choice((0, 1))
    if has_policy or launch:
        window = rules.choice((math.inf, 5)) if options["max_restarts"] else math.inf
        options["policy"] = Policy(rules.choice((0, 0, 2)), window, True, rules.choice((0, 3, 30)))
    peer.join(
        name, size, host=chance.choice(HOSTS), rank=rank, slots=chance.choice((1, 1, 2)), launch=launch, **options
    )


def join_launch(chance, peer):
    agent, launch_id = chance.choice("abcde"), chance.choice((None, None, "id"))
    command, is_spare = chance.choice((*["sum"] * 9, "other")), chance.random() < 0.1
    join(chance, peer, (agent, launch_id, command, is_spare, chance.choice((0, 0, 50)), launch_id is not None))


def a_memory(chance, world):
    """Any that the server has given out, perhaps passed off as a later one's."""
    memory = chance.choice(world.peers).memory
    return memory and [memory[0] + chance.choice((0, 0, 2)), *memory[1:]]


def reclaim(chance, peer):
    world = peer.world
    least, most = world.size if isinstance(world.size, tuple) else (world.size, world.size)
    job_spec = least, most, 1, 1, 60, chance.choice((None, 1)), None
    spec = f"m{chance.randrange(5)}", "host", None, 5000, None, 1, "default", [], True, 6000
    failure = chance.choice(((-1, None), (-1, None), (-1, Fault("raised")), (0, Fault("left", "why"))))
    launch = chance.choice((None, (chance.choice("abcde"), None, "sum", False, 0, False)))
    world.last_generation = max(world.last_generation + (chance.random() < 0.2), 2)
    claim = world.last_generation, chance.randrange(most), most, 1, *failure, chance.choice((None, None, 0))
    claim += *(chance.random() < 0.1 for _ in range(3)), a_memory(chance, world)
    peer.send("reclaim", *job_spec, *spec, *claim, Policy(bench_hosts=True), launch)


def barrier(chance, peer):
    ranges = chance.choice(([], [], [], [0, 2], [0, 1, 2, 3]))
    peer.send("barrier", generation_of(peer), chance.choice("xxy"), ranges)


def collective(chance, peer):
    kind = chance.choice((*[peer.world.collective] * 9, "all_gather"))
    count = 1 if "gather" in kind else 0 if not peer.seat or peer.seat.rank else peer.seat.size ** (kind == "scatter")
    peer.send("collective", generation_of(peer), kind, 0, False, [a_value(chance) for _ in range(count)])


def close_without_waiting(chance, peer):
    peer.send("close", generation_of(peer)).cancel()
    peer.bye()


def abort(chance, peer):
    kind = chance.choice(("died", "raised", "aborted", "left", "resize"))
    peer.send(
        "abort",
        generation_of(peer),
        [kind, "why", chance.choice(("", "a traceback" * 50)), None],
        chance.random() < 0.1,
    )


def fail_again(chance, peer):
    for _ in range(2):
        peer.send("abort", generation_of(peer), ["raised", "why", "", None, ""], False)
        peer.world.advance(0.2)
        for each in peer.world.peers:
            if each.joining and each.joining.done:
                each.rejoin()


def should_stop(chance, peer):
    peer.send("should_stop", generation_of(peer), chance.randrange(2), chance.choice((None, 1, 2, 9)))


def stop_at_a_step(chance, peer):
    peer.send("restart_job", "")
    for each in 2 * peer.world.peers:
        should_stop(chance, each)


def progress(chance, peer):
    times = chance.choice((1, 60)), chance.choice((2, math.inf))
    waits = chance.randrange(2), 0, True, chance.randrange(3), 30, b"\0\x50"
    peer.send("progress", generation_of(peer), *times, *waits, 0, 0, None)


def report(chance, peer):
    """Each agent of the job answers, with workers in any state."""
    for each in [peer, *(other for other in peer.world.peers if other.told("inspect"))]:
        wait = WorkerWait(chance.choice(("collective", "peer", "init", "rdzv")), "recv", "0", 1, (0, 3, 1))
        state = chance.choice(("running", "running", "held", "left", "failed", "unknown"))
        worker = WorkerReport(chance.randrange(3), state, "a.py:1 in f", "", chance.choice((None, wait)), {"0": 0})
        encoded = HostReport([worker], [Stack("", "a.py:1 in f", [worker.rank])]).encode()
        each.send("report", generation_of(each), (each.told("inspect") or [(0, 1)])[-1][1], encoded)


def hang(chance, peer):
    for each in peer.world.peers:
        progress(chance, each)
    peer.world.advance(chance.choice((0, 3)))
    if chance.random() < 0.5:
        symptom = chance.choice(("timed_out", "lost_peer"))
        peer.send("abort", generation_of(peer), ["raised", "why", "", symptom], False)
    peer.world.advance(0.2)
    report(chance, peer)


def snapshots(chance, peer):
    """Each agent of the job offers one, or reports on a round."""
    has_chosen, previous = chance.random() < 0.5, Verdict(chance.randrange(2))
    for each in peer.world.peers:
        held = [Held(rank, Mark(1, 1), 1, 2, b"") for rank in range(chance.randrange(3))]
        if has_chosen:
            report = Report(previous, 1, chance.choice((1, 1, 2)), trouble=chance.choice(("", "", "", "no room")))
            each.send("snapshot", generation_of(each), *report)
        else:
            each.send("offer", generation_of(each), *Offer(0.0, Mark(), held, [], [b""] * chance.choice((0, 1, 1, 2))))


def time_out(chance, peer):
    if peer.waiting:
        peer.timed_out = chance.choice(list(peer.waiting.values())).cancel()


def resume(chance, peer):
    if pending := getattr(peer, "timed_out", None):
        pending.retry()


def explain(chance, peer):
    for pending in list(peer.waiting.values()):
        peer.transmit([pending.id, pending.lane, "explain", []])


def status(chance, peer):
    view = chance.choice(("server", "jobs", "summary", "job", "members", "barriers", "history", "standing"))
    peer.send("status", view, chance.random() < 0.3, chance.randrange(2), 10)


def pmi(chance, peer):
    peer.send("pmi", generation_of(peer), chance.randrange(3), peer.last_id, chance.choice(PMI_LINES))


def meet(chance, peer):
    peer.send("meet", "m", chance.choice((2, 2, 3)), chance.choice((None, 0, 1)), "host")


def stop_answering(chance, peer):
    peer.answers_probes = False


# By the operation that each is chiefly for. A test demands that none is missing.
ACTIONS = {
    "join": join,
    "join_launch": join_launch,
    "join_policy": lambda chance, peer: join(chance, peer, has_policy=True),
    "reclaim": reclaim,
    "quit": lambda chance, peer: peer.send("quit", "Ctrl-C"),
    "fail again": fail_again,
    "give_up": lambda chance, peer: peer.send("give_up", generation_of(peer), Fault("raised", "why"), 42),
    "plan_stop": lambda chance, peer: peer.send(
        "plan_stop", generation_of(peer), chance.choice(("left", "resize")), ""
    ),
    "should_stop": should_stop,
    "restart_job": stop_at_a_step,
    "cordon": lambda chance, peer: peer.send("cordon", chance.choice(HOSTS), "repair"),
    "uncordon": lambda chance, peer: peer.send("uncordon", chance.choice(HOSTS)),
    "host_check": lambda chance, peer: peer.send("host_check", "node0", chance.choice((None, "no disk"))),
    "remind": lambda chance, peer: peer.send("remind", chance.random() < 0.8, a_memory(chance, peer.world)),
    "warn": lambda chance, peer: peer.send("warn", generation_of(peer), "no route"),
    "barrier": barrier,
    "collective": collective,
    "close": lambda chance, peer: peer.send("close", generation_of(peer)),
    "close(wait=False)": close_without_waiting,
    "abort": abort,
    "bye": lambda chance, peer: peer.bye(chance.choice((None, "left", "raised"))),
    "cancel": time_out,
    "resume": resume,
    "explain": explain,
    "ping": lambda chance, peer: peer.ping(),
    **dict.fromkeys(("hello", "open"), lambda chance, peer: peer.connect()),
    "disconnect": lambda chance, peer: peer.disconnect(),
    "freeze": stop_answering,
    "history": lambda chance, peer: peer.send("history"),
    "members": lambda chance, peer: peer.send("members", chance.choice((0, generation_of(peer)))),
    "status": status,
    "hosts": lambda chance, peer: peer.send("hosts", generation_of(peer), chance.randrange(3), 2),
    "stacks": lambda chance, peer: peer.send("stacks"),
    "progress": progress,
    "report": report,
    "hang": hang,
    "find": lambda chance, peer: peer.send("find", chance.choice(("1", "m")), 0, 2),
    "logs": lambda chance, peer: peer.send("logs", 0, None, chance.choice((None, [0, 1])), None, 5, None),
    "lines": lambda chance, peer: peer.send("lines", chance.randint(1, 2), [[1, "text", [0, 1], 0.5]], ""),
    "describe": lambda chance, peer: peer.send("describe", "train.py", "me", "/src", ""),
    "subscribe": lambda chance, peer: peer.send("subscribe", chance.random() < 0.3, []),
    **dict.fromkeys(("offer", "snapshot"), snapshots),
    "outdate": lambda chance, peer: peer.send("outdate", generation_of(peer), 2, chance.choice(("", "why"))),
    "await_signal": lambda chance, peer: peer.send("await_signal", generation_of(peer)),
    "abort_job": lambda chance, peer: peer.send("abort_job", "enough"),
    "drop_job": lambda chance, peer: peer.send("drop_job", ""),
    "too_large": lambda chance, peer: peer.send("too_large", generation_of(peer), peer.world.collective, 0, False, 9),
    "meet": meet,
    "pmi": pmi,
    "tcpstore": on_store("tcpstore", tcpstore_command),
    "add": on_store("add", lambda chance: (chance.choice(KEYS), 1)),
    "compare_set": on_store("compare_set", lambda c: (c.choice(KEYS), c.choice((None, b"7")), a_value(c))),
    "multi_set": on_store("multi_set", lambda chance: (list(KEYS[:2]), [a_value(chance), a_value(chance)])),
    "keys": on_store("keys", lambda chance: [chance.choice(("", "a"))]),
    **{name: on_store(name, key_and_value) for name in ("set", "append", "queue_push")},
    **{name: on_store(name, one_key) for name in ("get", "delete", "queue_pop", "queue_len")},
    **{name: on_store(name, lambda chance: [some_keys(chance)]) for name in ("check", "wait", "multi_get")},
}
LEASES = ({}, {}, {"ttl": 5}, {"grace": 0}, {"grace": math.inf})
