"""The probe's reading of PyTorch, and its manners as a guest."""

import os
import sys
import threading
import weakref
from functools import partial
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rendezvous.agent.watch import probe
from rendezvous.agent.watch.probe.folder import ProbeFolder
from rendezvous.frames import innermost_own
from tests.support.processes import python

with patch.object(sys, "path", [*sys.path, str(probe.SITE_FOLDER)]):
    import _rdzv_gpu
    import _rdzv_stacks
    import _rdzv_waits


@given(st.sets(st.integers(0, 60), max_size=30))
def test_runs_hold_the_very_ranks(ranks):
    runs = _rdzv_waits._runs(sorted(ranks))
    assert [rank for index in range(0, len(runs), 3) for rank in range(*runs[index : index + 3])] == sorted(ranks)


def test_a_group_of_any_size_is_short():
    assert _rdzv_waits._runs(list(range(3, 10**6, 8))) == [3, 10**6 - 4, 8]
    assert _rdzv_waits._runs([n * n for n in range(1000)]) == []


@pytest.mark.parametrize(
    ("call", "callee"),
    [
        ("note()", "note"),
        ("int(holder.note())", "note"),
        ("holder.first(1).note(\n    str(2),\n    key=len([]))", "note"),
        ("holder.first(holder.note())", "note"),
        ("holder + 1", ""),
    ],
)
def test_the_function_that_a_thread_stands_in_is_found(call, callee):
    found = []

    def note(*_, **__):
        found.append(_rdzv_gpu.callee_of(sys._getframe(1)))
        return 0

    # A partial is native code, so its caller stays at the call.
    methods = {"note": staticmethod(partial(note)), "__add__": partial(note), "first": lambda self, _: self}
    exec(call, {"note": partial(note), "holder": type("Holder", (), methods)()})
    assert found == [callee] or sys.version_info < (3, 11)  # which knows no columns


LIBRARY, TORCH = "/usr/lib/python3.12/queue.py:9 in get", "/v/lib/python3.12/site-packages/torch/x.py:1 in f"
SCRIPT, INSTALLED = "/v/bin/trainer:8 in <module>", "/v/lib/python3.12/site-packages/trainer/loop.py:5 in fit"


@pytest.mark.parametrize(
    ("frames", "own"),
    [
        (["a.py:1 in f", INSTALLED, "/src/b.py:2 in g", TORCH, LIBRARY], "/src/b.py:2 in g"),
        (["a.py:1 in f", INSTALLED, TORCH], "a.py:1 in f"),
        ([SCRIPT, INSTALLED, TORCH, LIBRARY], INSTALLED),
        (["<string>:3 in <module>", TORCH], "<string>:3 in <module>"),
        ([TORCH, LIBRARY], LIBRARY),
        ([], ""),
    ],
)
def test_where_is_the_innermost_frame_of_the_users_own_code(frames, own):
    assert innermost_own(frames) == own


def test_the_thread_imports_nothing_and_is_not_listed(processes):
    source = """
        import os, sys, threading, time
        before = set(sys.modules)
        folder = os.environ["RDZV_PROBE_DIR"]
        with open(f"{folder}/request", "w") as request:
            request.write("1")
        while not any(each.name[-5:] == ".look" and b"main" in open(each, "rb").read() for each in os.scandir(folder)):
            time.sleep(0.01)
        print(set(sys.modules) - before, "torch" in before, threading.active_count())
    """
    assert processes.agent(worker=python(source)).succeeds() == "[0] set() False 1\n"


def test_the_thread_takes_no_signal_that_the_program_waits_for(processes):
    source = """
        import os, signal, time
        numbers = {signal.SIGTERM, signal.SIGRTMIN}
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        for number in numbers:
            os.kill(os.getpid(), number)
        print({signal.sigwait(numbers) for _ in numbers} == numbers)
    """
    assert processes.agent("--max-restarts=0", worker=python(source)).succeeds() == "[0] True\n"


def test_the_thread_writes_to_no_descriptor_that_the_program_has_taken_over(server, processes):
    source = """
        import os, rdzv
        os.closerange(3, 100)
        files = [open(f"file-{n}", "w") for n in range(10)]
        try:
            rdzv.Store().get("never", timeout=1)
        except rdzv.Timeout:
            pass
    """
    processes.agent("--job=job", "--max-restarts=0", worker=python(source)).succeeds()
    assert [path.read_text() for path in processes.folder.glob("file-*")] == [""] * 10


def test_a_plain_fork_gets_no_thread_and_the_folder_is_removed(processes):
    source = """
        import os
        if os.fork() == 0:
            print(len(os.listdir("/proc/self/task")), os.environ["RDZV_PROBE_DIR"])
            os._exit(0)
        os.wait()
    """
    _, threads, folder = processes.agent(worker=python(source)).succeeds().split()
    assert (threads, os.path.exists(folder)) == ("1", False)


@pytest.mark.parametrize(("module", "ending"), [("torch.distributed", "OSError: pair closure"), ("other", None)])
def test_a_worker_that_fails_before_the_first_sample_leaves_its_exception(processes, tmp_path_factory, module, ending):
    folder = tmp_path_factory.mktemp("probe")
    source = f"import sys; sys.modules[{module!r}] = sys; raise OSError('pair closure')"
    assert processes.start(*python(source), env=probe.variables(folder)).wait() == 1
    (process,) = ProbeFolder(folder).poll(checks_all=True)
    assert (process.sample and process.sample.ending) == ending


def test_a_look_at_a_thread_keeps_none_of_its_variables_alive():
    def train():
        kept.append(weakref.ref(_batch := threading.Event()))
        inside.set(), go_on.wait()

    kept, inside, go_on = [], threading.Event(), threading.Event()
    (thread := threading.Thread(target=train)).start()
    inside.wait()
    frame = _rdzv_stacks.other_threads(detailed=True)[thread.ident]
    go_on.set(), thread.join()
    assert ("train" in [name for *_, name in _rdzv_stacks.stack_of(frame)], kept[0]()) == (True, None)
