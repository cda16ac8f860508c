"""Too few file descriptors: dask/distributed#499."""

import asyncio
import resource
import signal
import socket
import sys
from contextlib import ExitStack
from functools import partial

import psutil
import pytest

import rdzv
from tests.support.waiting import join_all_aio
from tests.support.wire import Wire

# Counts the server's turns round its event loop, which a busy loop would run into the tens of thousands.
COUNTING_SERVER = """
import selectors, signal, sys
sys.modules["uvloop"] = None
turns, select = 0, selectors.DefaultSelector.select
def counted(self, timeout=None):
    global turns
    turns += 1
    return select(self, timeout)
selectors.DefaultSelector.select = counted
signal.signal(signal.SIGUSR1, lambda *_: print("turns", turns))
from rendezvous.cli.server import main
main()
"""


def with_descriptors(soft, hard):
    return {"preexec_fn": partial(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))}


async def test_a_low_soft_limit_is_raised(processes):
    daemon = processes.server(**with_descriptors(64, 1024))
    groups = await join_all_aio(300, endpoint=daemon.endpoint)
    assert await asyncio.gather(*(group.close() for group in groups)) == [None] * 300


def test_a_job_past_the_hard_limit_is_refused_with_the_number_needed(processes):
    daemon = processes.server(**with_descriptors(64, 128))
    with pytest.raises(rdzv.LimitError, match=r"200 members needs 264 file descriptors .* limit is 128.*ulimit"):
        rdzv.join("large", size=200, endpoint=daemon.endpoint)
    with rdzv.join("small", size=1, endpoint=daemon.endpoint) as group:
        assert group.size == 1


def test_a_client_past_the_limit_is_told_why(processes):
    daemon = processes.server(**with_descriptors(70, 70))
    with ExitStack() as stack:
        for _ in range(6):
            stack.enter_context(Wire(daemon.port)).greet()
        with pytest.raises(rdzv.LimitError, match="7 connections needs 71 file descriptors"):
            rdzv.Store("job", endpoint=daemon.endpoint).get("k")


@pytest.mark.parametrize("loop", ["uvloop", "asyncio"])
@pytest.mark.cases(quick=1)
def test_running_out_causes_no_busy_loop_and_no_flood(processes, loop):
    command = {"command": [sys.executable, "-c", COUNTING_SERVER]} if loop == "asyncio" else {}
    daemon = processes.server("--greeting-seconds", 2, **command, **with_descriptors(80, 80))
    with rdzv.Store("job", endpoint=daemon.endpoint) as store, ExitStack() as stack:
        store.set("k", "v")
        cpu_before = sum(psutil.Process(daemon.pid).cpu_times()[:2])
        idlers = [stack.enter_context(socket.create_connection(("127.0.0.1", daemon.port), 60)) for _ in range(120)]
        assert store.get("k") == b"v"
        assert idlers[0].recv(1) == b""
        assert sum(psutil.Process(daemon.pid).cpu_times()[:2]) - cpu_before < 1  # a busy loop would spend all 2 s
    with Wire(daemon.port) as wire:
        wire.socket.sendall(wire.opening())
        assert wire.read()[1] == "welcome"
    assert len(daemon.stderr.splitlines()) < 10
    if loop == "asyncio":
        daemon.signal(signal.SIGUSR1)
        assert int(daemon.expect(r"turns (\d+)\n")[1]) < 2000
