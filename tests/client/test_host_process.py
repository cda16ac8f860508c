"""The client as a guest in someone's process: threads, Ctrl-C, exit and fork."""

import signal
import sys
import textwrap
import threading
from pathlib import Path

import msgpack
import psutil
import pytest

import rdzv
from tests.support.processes import ROOT
from tests.support.programs import need
from tests.support.waiting import in_background, join_all, on_each, parked, wait_until

JOIN_AIO = """
import asyncio, os, sys, rdzv.aio
async def main():
    group = await rdzv.aio.join("job", size=2, name="z")
    {}
asyncio.run(main())
"""


def test_threads_share_one_client(server):
    with rdzv.Store("job") as store:
        counts = on_each(range(8), lambda _: [store.add("n") for _ in range(200)])
    assert sorted(count for some in counts for count in some) == list(range(1, 1601))


def test_clients_leave_no_thread_or_descriptor_behind(daemon):
    def held():
        return threading.active_count(), psutil.Process().num_fds()

    before = held()
    for _ in range(5):
        on_each(join_all(2), lambda group: group.close())
    wait_until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))


def test_ctrl_c_interrupts_a_wait_and_the_client_stays_usable(server, processes):
    child = processes.python("""
        import rdzv
        store = rdzv.Store("job")
        try:
            store.get("never")
        except KeyboardInterrupt:
            print("after", store.add("n"))
        input()
    """)
    wait_until(lambda: parked(server) == 1)
    child.signal(signal.SIGINT)
    child.expect("after 1")
    assert parked(server) == 0


def test_a_storm_of_interrupts_corrupts_nothing(server, processes):
    child = processes.python("""
        import signal, rdzv
        store, armed, answered, interrupted = rdzv.Store("job", timeout=30), False, [], 0
        def interrupt(*_):
            global armed
            if armed:
                armed = False
                raise KeyboardInterrupt
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, 0.0003, 0.0003)
        for _ in range(3000):
            try:
                armed = True
                answered.append(store.add("n"))
                armed = False
            except KeyboardInterrupt:
                interrupted += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert interrupted and answered == sorted(set(answered))
        print(len(answered) <= store.add("n", 0) <= 3000)
    """)
    assert child.succeeds() == "True\n"


def test_an_interrupt_while_the_clients_thread_starts_stays_an_interrupt(server, processes):
    child = processes.python("""
        import threading, rdzv
        store, plain_wait = rdzv.Store("job"), threading.Event.wait
        def interrupted_wait(event, timeout=None):
            threading.Event.wait = plain_wait
            with event._cond:
                event._cond.release()  # as Condition.wait does, just before its `try`
                raise KeyboardInterrupt
        threading.Event.wait = interrupted_wait
        try:
            store.add("n")
        except KeyboardInterrupt:
            print("interrupted, then", store.add("n"))
    """)
    assert child.succeeds() == "interrupted, then 1\n"


def test_a_signal_handler_may_call_the_client(server, processes):
    child = processes.python("""
        import signal, rdzv
        store = rdzv.Store("job")
        signal.signal(signal.SIGTERM, lambda *_: store.set("k", "from the handler"))
        print(store.get("k"))
    """)
    wait_until(lambda: parked(server) == 1)
    child.signal(signal.SIGTERM)
    assert "from the handler" in child.succeeds()


@pytest.mark.parametrize(
    ("source", "kind", "reason"),
    [
        ("import rdzv; rdzv.join('job', size=2, name='z')", "left", "it exited without close()"),
        ("import rdzv; rdzv.join('job', size=2, name='z'); 1/0", "raised", "ZeroDivisionError: division by zero"),
        ("import rdzv\nwith rdzv.join('job', size=2, name='z'): raise SystemExit(3)", "raised", "SystemExit: 3"),
        (
            "import rdzv\nwith rdzv.join('job', size=2, name='z'): raise KeyboardInterrupt",
            "raised",
            "KeyboardInterrupt",
        ),
        (JOIN_AIO.format("pass"), "left", "it exited without close()"),
    ],
    ids=["no close", "uncaught", "exit code", "ctrl-c", "aio"],
)
def test_the_way_a_process_ends_is_told_to_the_others(server, processes, source, kind, reason):
    child = processes.python(source)
    group = rdzv.join("job", size=2, name="a")
    with pytest.raises(rdzv.GroupFailed) as caught:
        group.barrier()
    group.leave()
    assert (caught.value.kind, caught.value.reason) == (kind, reason)
    child.wait()
    assert "Exception ignored" not in child.stderr


def test_system_exit_zero_passes_the_exit_barrier(server, processes):
    child = processes.python("import rdzv, sys\nwith rdzv.join('job', size=2): sys.exit(0)")
    rdzv.join("job", size=2).close()
    assert child.wait() == 0


def test_a_frozen_server_does_not_block_exit(daemon, processes):
    child = processes.python("""
        import math, threading, rdzv
        group = rdzv.join("job", size=1, timeout=math.inf, ttl=math.inf)
        print("joined")
        input()
        threading.Thread(target=group.store.set, args=("k", bytes(15_000_000)), daemon=True).start()
        while group.traffic.bytes_sent < 15_000_000:
            threading.Event().wait(0.01)
    """)
    child.expect("joined")
    daemon.signal(signal.SIGSTOP)
    child.tell()
    assert child.wait() == 0


def test_a_forked_child_cannot_end_its_parents_session(server, processes):
    child = processes.python("""
        import os, sys, rdzv
        with rdzv.join("job", size=2, reconnect_grace=0) as group:
            if os.fork() == 0:
                try:
                    group.barrier()
                except rdzv.Error as error:
                    print(error)
                with rdzv.Store("job") as own:
                    own.set("k", "v")
                group.leave()
                sys.exit(0)
            assert os.wait()[1] == 0
            group.barrier()
    """)
    with rdzv.join("job", size=2) as group:
        group.barrier()
    assert "a forked child must make its own" in child.succeeds()


@pytest.mark.parametrize(
    "source",
    [
        "import os, sys, rdzv; rdzv.join('job', size=2, name='z'); os.write(1, b'%d\\n' % os.fork()); sys.stdin.read()",
        JOIN_AIO.format("os.write(1, b'%d\\n' % os.fork()); sys.stdin.read()"),
    ],
    ids=["blocking", "aio"],
)
def test_a_forked_child_cannot_prolong_its_parents_session(server, processes, source):
    parent = processes.python(source)
    group = rdzv.join("job", size=2, name="a")
    waiting = in_background(group.barrier)
    parent.expect("^0")
    forked = psutil.Process(int(parent.expect("^[1-9][0-9]*")[0]))
    parent.signal(signal.SIGKILL)
    assert "its connection closed" in waiting.exception(60).reason
    assert forked.is_running()
    group.leave()


@pytest.mark.parametrize(
    ("store", "add"), [("rdzv.Store", "store.add('n')"), ("rdzv.aio.Store", "asyncio.run(store.add('n'))")]
)
def test_forks_of_an_unused_store_get_sessions_of_their_own(server, processes, store, add):
    child = processes.python(f"""
        import asyncio, os, rdzv
        store = {store}("job")
        for _ in range(3):
            if os.fork() == 0:
                print({add})
                os._exit(0)
            os.wait()
        print({add})
    """)
    assert child.succeeds().split() == ["1", "2", "3", "4"]


def test_a_thread_that_could_not_start_is_started_by_the_next_call(server, monkeypatch):
    def refuse(self):
        raise RuntimeError("can't start new thread")

    with rdzv.Store("job") as store:
        with monkeypatch.context() as patched:
            patched.setattr(threading.Thread, "start", refuse)
            with pytest.raises(RuntimeError, match="new thread"):
                store.add("n")
        assert store.add("n") == 1


def test_a_reconnection_waits_until_a_thread_can_be_started(proxy, monkeypatch):
    refused = []

    def refuse(self):
        refused.append(self.name)
        raise RuntimeError("can't start new thread")

    with rdzv.Store("job", endpoint=proxy.endpoint) as store:
        store.add("n")
        with monkeypatch.context() as patched:
            patched.setattr(threading.Thread, "start", refuse)
            patched.setattr("rdzv.threads._reserve", {})
            proxy.cut()
            wait_until(lambda: len(refused) >= 2)
        assert store.add("n") == 2


@pytest.mark.parametrize("python", [sys.executable, "python3.12.2"], ids=["this Python", "3.12.2"])
def test_a_client_reconnects_and_calls_back_after_the_main_thread_has_ended(proxy, processes, python):
    need(python)
    source = textwrap.dedent("""
        import sys, threading, rdzv
        group = rdzv.join("job", size=1, endpoint=sys.argv[1], reconnect_grace=60)

        def train():
            threading.main_thread().join()
            print("alone")
            input()
            print(group.store.add("n"))
            told = threading.Event()
            group.on_failure(lambda error: 1 / 0)
            group.on_failure(lambda error: (print(error.kind), told.set()))
            group.abort("enough")
            told.wait()
            input()

        threading.Thread(target=train).start()
    """)
    (processes.folder / "msgpack").symlink_to(Path(msgpack.__file__).parent)  # it also works as plain Python
    endpoint = proxy.endpoint.replace("127.0.0.1", "localhost")  # a name takes a thread to look up
    child = processes.start(python, "-c", source, endpoint, env={"PYTHONPATH": ROOT / "client"})
    child.expect("^alone")
    proxy.cut()
    child.tell()
    child.expect("^ZeroDivisionError", "stderr")
    child.tell()
    assert child.succeeds() == "alone\n1\naborted\n"
    assert proxy.connections == 2
