"""The probe's reading of PyTorch, and its manners as a guest."""

import json
import os
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rendezvous.agent.watch import probe
from rendezvous.agent.watch.probe.folder import ProbeFolder
from rendezvous.agent.watch.probe.site import _rdzv_waits
from rendezvous.frames import innermost_own
from tests.support.processes import python


@given(st.sets(st.integers(0, 60), max_size=30))
def test_runs_hold_the_very_ranks(ranks):
    runs = _rdzv_waits._runs(sorted(ranks))
    assert [rank for index in range(0, len(runs), 3) for rank in range(*runs[index : index + 3])] == sorted(ranks)


def test_a_group_of_any_size_is_short():
    assert _rdzv_waits._runs(list(range(3, 10**6, 8))) == [3, 10**6 - 4, 8]
    assert _rdzv_waits._runs([n * n for n in range(1000)]) == []


class Group:
    def rank(self):
        return 2

    def size(self):
        return 4


def entry(name, number, retired, group="0", is_p2p=False):
    fields = {"profiling_name": name, "collective_seq_id": number, "retired": retired, "is_p2p": is_p2p}
    return fields | {"process_group": [group, "desc"], "input_sizes": [[2, 3]], "time_created_ns": number}


@pytest.mark.parametrize("recorder", ["_dump_nccl_trace_json", "_dump_nccl2_trace_json"])
@pytest.mark.parametrize(
    ("entries", "wait", "counts"),
    [
        (  # The CPU has run ahead, and the GPU is still in the oldest.
            [entry("nccl:broadcast", 1, True), entry("nccl:all_reduce", 2, False), entry("nccl:barrier", 3, False)],
            ("collective", "all_reduce of size 2x3", "0", 2, [0, 4, 1]),
            {"0": 3},
        ),
        ([entry("nccl:recv 0<-1", 0, False, "pair", True)], ("peer", "recv", "", 0, [3, 4, 1]), {}),
        ([entry("nccl:coalesced", 0, False, "pair", True)], ("other", "coalesced", "", 0, []), {}),
    ],
)
def test_entries_in_the_form_of_nccls_recorder(monkeypatch, recorder, entries, wait, counts):
    status = {"0": {"last_enqueued_collective": "3", "last_completed_collective": "1"}}

    def dump(with_entries, only_active):
        return json.dumps({"pg_status": status} | ({"entries": entries} if with_entries else {})).encode()

    default, pair = Group(), Group()
    world = SimpleNamespace(default_pg=default, pg_names={default: "0", pair: "pair"}, pg_map={})
    world.pg_group_ranks = {default: dict.fromkeys(range(4)), pair: {2: 0, 3: 1}}
    bindings = SimpleNamespace(_distributed_c10d=SimpleNamespace(**{recorder: dump}))
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(_C=bindings))
    monkeypatch.setitem(sys.modules, "torch.distributed.distributed_c10d", SimpleNamespace(_world=world))
    monkeypatch.setattr(_rdzv_waits, "_LAUNCHED_AS", ("2", "4"))
    waits = _rdzv_waits.Waits()
    assert [waits.glance(None), waits.glance(None), waits.moves] == [("collective", True)] * 2 + [1]
    assert waits.look(None) == {"wait": wait, "counts": counts, "has_had_groups": True}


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
        while not any(each.name.endswith(".look") and each.stat().st_size > 20 for each in os.scandir(folder)):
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
