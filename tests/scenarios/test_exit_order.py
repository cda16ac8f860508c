"""The server's process exits straight after the last barrier, and one reader is slow: vllm#18506."""

import rdzv
from tests.support.waiting import in_background
from tests.support.wire import Wire, join_arguments

ROUNDS = 200

# Each round is a forked process of its own, which saves importing everything 200 times.
HOST = """
    import os, sys, rdzv, rendezvous, uvloop
    for _ in sys.stdin:
        if os.fork() == 0:
            with rendezvous.serve() as server:
                print("port", server.port)
                with rdzv.join("job", size=3, name="a", endpoint=server.endpoint) as group:
                    group.barrier("last")
            os._exit(0)
        print("exit", os.wait()[1])
"""


def member(port):
    with rdzv.join("job", size=3, name="b", endpoint=f"127.0.0.1:{port}", timeout=30, exit_timeout=30) as group:
        group.barrier("last")
    return "passed"


def test_all_succeed_200_times_running(processes):
    host = processes.python(HOST)
    for finished in range(ROUNDS):
        host.tell()
        port = int(host.expect(rf"\A(?:port \d+\nexit 0\n){{{finished}}}port (\d+)\n")[1])
        ordinary = in_background(member, port)
        with Wire(port) as slow:
            slow.greet().call("join", *join_arguments(3, "c"))
            slow.call("barrier", 1, "last", [])
            slow.send("close", 1)
            host.expect(rf"\A(?:port \d+\nexit 0\n){{{finished + 1}}}")  # it reads only once the server is gone
            assert slow.read() == [3, "ok", None]
        assert ordinary.result() == "passed"
