"""Writes the state folder that stands for today's format: `python -m tests.journal.formats.write FOLDER`.

Run it once, for a new format version. The folder of a format that has been released must never be written again.
"""

import os
import sys
from contextlib import ExitStack
from unittest.mock import patch

import rendezvous
from rdzv.protocol.messages import Policy
from tests.support.waiting import wait_until
from tests.support.wire import Wire, frame, join_arguments

LARGE = bytes(range(256)) * 2


def secret(name):
    return name.encode().ljust(16)


def write(folder):
    with ExitStack() as stack:
        server = stack.enter_context(rendezvous.serve(state_dir=folder))

        def session(job, name, **fields):
            return stack.enter_context(Wire(server.port)).greet(job=job, session=secret(name), **fields)

        def group(job, size):
            wires = [session(job, f"{job}{rank}") for rank in range(size)]
            for rank, wire in enumerate(wires):
                wire.send("join", *join_arguments(size, f"m{rank}"))
            for wire in wires:
                assert wire.read()[1] == "ok"
            return wires

        def settle(wire):
            wire.socket.sendall(frame(0, 0, "ping", []))
            wait_until(lambda: wire.read()[1] == "pong")

        def tell_steps(wire, number):
            steps = ["optimizer", 10 * number, 10 * number + 14, 0, 0, 0.5]
            wire.send("progress", number, 60, 600, 1, 0, False, 0, 0, b"", 1, 0, steps)
            wait_until(lambda: wire.read()[1] == "pong")

        # In the snapshot
        keys = session("keys", "keys")
        keys.call("multi_set", 0, ["text", "é", "gone"], [b"value", LARGE, b""])
        keys.call("queue_push", 0, "queue", b"first")
        (finished,) = group("finished", 1)
        finished.call("close", 1)
        failed = group("failed", 2)
        failed[1].call("abort", 1, ["raised", "bad batch", "traceback", "lost_peer", ""], False)
        with patch("rendezvous.journal.journal._GARBAGE_BYTES_MIN", 0):
            for _ in range(20):
                keys.call("add", 0, "count", 1)

        # In the log
        keys.call("delete", 0, "gone")
        keys.call("queue_push", 0, "queue", b"second")
        keys.call("add", 0, "count", 1)
        running = group("running", 2)
        running[0].call("set", 1, "own", b"of the generation")
        running[0].call("pmi", 1, 0, 0, b"cmd=put key=k value=v")
        for wire in running:
            wire.send("collective", 1, "all_gather", 0, False, [LARGE], lane=1)
            settle(wire)
        running[0].send("barrier", 1, "half", [], lane=2)
        worker = session("running", "worker", workers_of=1)
        worker.call("set", 0, "child", b"of the workers")
        log = session("appended", "log")
        log.call("set", 0, "log", 2 * LARGE)
        log.call("append", 0, "log", b"end")
        agent = session("aborted", "agent")
        agent.send("join", *join_arguments(2, "m0", policy=Policy(), launch=["node0", "id", "sum", False, 0, False]))
        settle(agent)
        session("aborted", "operator").call("abort_job", 30 * "wrong data")
        policy = Policy(bench_hosts=True)
        hosts = [session("benched", f"host{index}") for index in range(2)]
        for number in (1, 2, 3):
            for index, wire in enumerate(hosts):
                wire.send("join", *join_arguments(2, f"m{index}", f"node{index}", policy))
            for wire in hosts:
                wait_until(lambda wire=wire: wire.read()[1] == "ok")
            if number < 3:
                tell_steps(hosts[0], number)
                hosts[1].send("abort", number, ["raised", "bad memory", "", None, "signed"], False)
                wait_until(lambda: hosts[1].read()[1] == "error")
        for operation, *arguments in [("cordon", "node9", "new disks"), ("restart_job", "new code")]:
            session("benched", operation).call(operation, *arguments)
        for step, wire in enumerate(hosts):
            wire.send("should_stop", 3, 0, step)
            settle(wire)
        agents = [session("deserted", f"agent{index}") for index in range(2)]
        for index, wire in enumerate(agents):
            arguments = join_arguments(
                2, f"m{index}", f"node{index}", Policy(), [f"node{index}", None, "sum", False, 0, False]
            )
            wire.send("join", *arguments[:5], 0, *arguments[6:])
        for wire in agents:
            wait_until(lambda wire=wire: wire.read()[1] == "ok")
        agents[0].call("describe", "train.py", "owner", "/folder", "logs")
        tell_steps(agents[0], 1)
        agents[1].send("abort", 1, ["left", "its agent got SIGTERM", "", None, ""], False)
        wait_until(lambda: agents[1].read()[1] == "error")
        departed = session("keys", "departed", attempt=2)
        departed.socket.sendall(frame(0, 0, "bye", [None, ""]))
        departed.read_to_end()


if __name__ == "__main__":
    os.environ.setdefault("RDZV_TOKEN", "only for this run")
    write(sys.argv[1])
