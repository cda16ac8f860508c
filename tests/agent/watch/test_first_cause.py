"""The first thing that went wrong is the cause, whatever wraps it and whoever exits first."""

import os
import re
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

from rdzv.host import free_port
from rendezvous.agent.watch.failures import signature_of
from rendezvous.agent.watch.memory import MemoryWatch
from tests.agent.watch.test_causes import GLOO, fail
from tests.support import hangs
from tests.support.processes import python
from tests.support.waiting import wait_until

THEN = "then its clean-up failed with"
NO_SHORTAGE = "the kernel's counters show no lack of memory"


@pytest.mark.parametrize(
    ("source", "told"),
    [
        ("import sys\ntry: {}['loss']\nexcept KeyError: sys.exit(1)", " after catching KeyError: 'loss'"),
        ("try: {}['loss']\nexcept KeyError: exit(1)", " after catching KeyError: 'loss'"),
        (
            f"def barrier(): raise RuntimeError('{GLOO}')\ntry: {{}}['loss']\nfinally: barrier()",
            f": KeyError: 'loss'; then its clean-up failed with RuntimeError: {GLOO}",
        ),
        ("try: {}['loss']\nexcept KeyError: int('x')", ": ValueError: invalid literal for int() with base 10: 'x'"),
        ("try: {}['loss']\nexcept KeyError: raise ValueError('no loss')", ": ValueError: no loss"),
        ("import sys\ntry: {}['loss']\nexcept KeyError: sys.exit('no loss')", ": no loss"),
        (
            "class Writer:\n def __enter__(_): pass\n def __exit__(*_): 1 / 0\nwith Writer(): {}[0]",
            ": KeyError: 0; then its clean-up failed with ZeroDivisionError: division by zero",
        ),
        ("try: {}[0]\nexcept KeyError:\n if [][0]: raise", ": IndexError: list index out of range"),
        ("import sys\ntry: {}[0]\nexcept KeyError: [][0]; sys.exit(0)", ": IndexError: list index out of range"),
        (
            "import sys\ntry: {}[0]\nexcept KeyError: [][0]; sys.exit(2)",
            f": KeyError: 0; {THEN} IndexError: list index out of range",
        ),
        ("try: {}[0]\nfinally: raise OSError('not done')", f": KeyError: 0; {THEN} OSError: not done"),
        ("raise ExceptionGroup('tasks', [ExceptionGroup('more', [KeyError(0)])])", ": KeyError: 0"),
    ],
    ids=[
        *("sys.exit", "exit", "finally", "a fallback", "other words", "an exit with words", "with"),
        *("a fallback that may raise", "one that exits with 0", "one that fails", "a raise in finally", "a group"),
    ],
)
@pytest.mark.cases(quick=4)
def test_an_exception_that_is_wrapped(processes, source, told):
    if sys.version_info < (3, 11) and source.count("finally: raise") + source.count("Group"):
        pytest.skip("it needs Python 3.11")
    assert fail(processes, python(source))[0] == f"exited with code 1{told}"


def gloo_gang(processes, body, *options, worker=("train.py",)):
    start = "import os, sys, time, traceback, datetime, torch, torch.distributed as dist\n"
    (processes.folder / "train.py").write_text(start + textwrap.dedent(body))
    shared = "--job=job", "--nnodes=2", "--max-restarts=0", "--stop-timeout=1", *options
    agents = [processes.agent(*shared, f"--host=node{n}", worker=worker) for n in range(2)]
    assert [agent.wait(hangs.PATIENCE) for agent in agents] == [1, 1]
    cause = hangs.status()["generations"][0]["cause"]
    return cause["host"], cause["reason"].replace(f"{processes.folder}/", "")


@pytest.mark.long
@pytest.mark.needs_torch("_dump_fr_trace_json")
@pytest.mark.parametrize(
    ("clean_up", "options", "told"),
    [
        ("dist.barrier()", ["--hang-timeout=8"], "rank 1 on node1 is at train.py:8 in <module> and is cleaning up"),
        ("dist.destroy_process_group(), time.sleep(600)", [], "rank 1 is cleaning up"),
    ],
    ids=["blocks", "is slow"],
)
@pytest.mark.cases(long=["blocks"])
def test_a_clean_up_that(server, processes, clean_up, options, told):
    body = f"""\
        dist.init_process_group("gloo")
        try:
            for step in range(9):
                dist.all_reduce(torch.ones(8))
                assert (dist.get_rank(), step) != (1, 3), "no such metric"
        finally:
            ({clean_up}) if dist.get_rank() else None
    """
    host, reason = gloo_gang(processes, body, *options)
    assert host == "node1"
    assert reason.startswith(f"{told} after AssertionError: no such metric at train.py:6 in <module>")


@pytest.mark.long
@pytest.mark.needs_torch("_dump_fr_trace_json")
@pytest.mark.parametrize("leave", ["sys.exit(1)", "raise SystemExit(1)", "os._exit(1)"])
@pytest.mark.cases(long=2)
def test_a_rank_that_timed_out_is_not_blamed_though_its_framework_prints_that_and_exits(server, processes, leave):
    body = f"""\
        try:
            import no_such_extension
        except ImportError:
            dist.init_process_group("gloo")
            dist.barrier()
            group = dist.new_group(timeout=datetime.timedelta(seconds=5))
            time.sleep(600 * dist.get_rank())
        try:
            dist.all_reduce(torch.ones(8), group=group)
        except Exception:
            traceback.print_exc()
            print("Set a variable for the complete trace.", file=sys.stderr)
            {leave}
    """
    host, reason = gloo_gang(processes, body)
    assert (host, reason.partition(",")[0]) == ("node1", "rank 1 on node1 is at train.py:8 in <module>")


@pytest.mark.long
@pytest.mark.needs_torch("_dump_fr_trace_json")
@pytest.mark.parametrize("leave", ["raise SystemExit(1)", "os._exit(1)"])
@pytest.mark.cases(long=1)
def test_a_rank_that_exits_without_a_word_is_not_blamed_if_its_wait_had_not_ended(server, processes, leave):
    body = f"""\
        dist.init_process_group("gloo")
        dist.barrier()
        group = dist.new_group(timeout=datetime.timedelta(seconds=6))
        time.sleep(600 * dist.get_rank())
        try:
            dist.all_reduce(torch.ones(8), group=group)
        finally:
            {leave}
    """
    host, reason = gloo_gang(processes, body)
    assert (host, reason.partition(",")[0]) == ("node1", "rank 1 on node1 is at train.py:5 in <module>")


@pytest.mark.long
@pytest.mark.needs_torch("_dump_fr_trace_json")
@pytest.mark.parametrize("then", ["os._exit(1)", "time.sleep(600)"], ids=["has ended", "runs on"])
@pytest.mark.cases(long=1)
def test_it_is_blamed_if_its_wait_had_ended_and_its_peers_python(server, processes, then):
    body = f"""\
        dist.init_process_group("gloo")
        dist.barrier()
        time.sleep(3 * dist.get_rank())
        dist.all_reduce(torch.ones(8))
        if dist.get_rank() == 0:
            os._exit(1)
        try:
            dist.all_reduce(torch.ones(8))
        except RuntimeError:
            open("lost", "w")
            {then}
    """
    # The agent of rank 1 has no exit code when it is asked, as in the moment after any exit.
    script = f"{sys.executable} train.py; [ $RANK = 0 ] || sleep 600; until [ -e lost ]; do sleep 0.05; done; exit 1"
    host, reason = gloo_gang(processes, body, worker=script)
    assert (host, reason.startswith("rank 0 (pid")) == ("node0", True), reason


@pytest.mark.long
@pytest.mark.needs_torch("_dump_fr_trace_json")
def test_a_rank_that_leaves_early_is_the_cause_though_it_was_last_seen_in_a_long_wait(server, processes):
    body = """\
        dist.init_process_group("gloo")
        dist.barrier()
        time.sleep(4 * (dist.get_rank() == 3))
        dist.all_reduce(torch.ones(8))
        if dist.get_rank() == 3:
            dist.recv(torch.ones(8), 0)
        time.sleep(600 * dist.get_rank())
        dist.destroy_process_group()
    """
    host, reason = gloo_gang(processes, body, "--nproc-per-node=2")
    assert (host, reason.partition(",")[0]) == ("node0", "rank 0 left early")


@pytest.mark.long
def test_a_python_that_raised_is_the_cause_though_its_script_goes_on(server, processes):
    body = """\
        dist.init_process_group("gloo")
        dist.barrier()
        assert dist.get_rank() == 0, "no such metric"
        dist.all_reduce(torch.ones(8))
    """
    script = f"{sys.executable} train.py; [ $RANK = 0 ] || sleep 600; exit 1"
    host, reason = gloo_gang(processes, body, worker=script)
    assert (host, "after AssertionError: no such metric; then rank 0" in reason) == ("node1", True), reason


@pytest.mark.long
@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("time.sleep(600)", r"it hung: rank 0 on \S+ is at \S+train.py:4 in work and holds up its other processes"),
        ("{}['loss']", r"exited with code 1: .*Process 1 terminated with the following error: KeyError: 'loss'"),
    ],
    ids=["stuck", "raises"],
)
def test_a_rank_under_spawn(processes, fault, told):
    (processes.folder / "train.py").write_text(
        "import time, torch, torch.distributed as dist\n"
        "def work(rank):\n"
        "    dist.init_process_group('gloo', rank=rank, world_size=2); dist.barrier()\n"
        f"    {fault} if rank else {'time.sleep(600)' if 'loss' in fault else 'dist.barrier()'}\n"
        "if __name__ == '__main__': torch.multiprocessing.spawn(work, nprocs=2)\n"
    )
    agent = processes.agent("--max-restarts=0", "--hang-timeout=10", worker=["train.py"])
    assert agent.wait() == 1
    assert re.search(told, agent.stderr)


@pytest.mark.long
@pytest.mark.parametrize(
    "call",
    [
        "os.environ['MASTER_PORT'] = '{}'; dist.init_process_group('gloo')",
        "dist.init_process_group('gloo', 'tcp://127.0.0.1:{}', rank=0, world_size=2)",
    ],
    ids=["variables", "init_method"],
)
def test_a_script_that_dials_its_own_port_is_told_so(server, processes, call):
    worker = python(f"import os, torch.distributed as dist; {call.format(port := free_port())}")
    agent = processes.agent("--job=job", "--hang-warning=1", worker=worker)
    agent.expect(rf"for a store at \S+:{port}, which the script has chosen and nobody hosts .*--store rank0", "stderr")


@pytest.mark.parametrize(
    ("call", "told"),
    [
        (
            "ctypes.CDLL('libstdc++.so.6')._ZSt20__throw_length_errorPKc(b'sizes differ')",
            "std::length_error: sizes differ",
        ),
        (
            "ctypes.CDLL(None)['__assert_fail'](b'n > 0', b'kernel.c', 7, b'f')",
            r".*kernel.c:7: f: Assertion `n > 0' failed\.",
        ),
    ],
    ids=["C++", "an assertion"],
)
def test_the_reason_for_an_abort_is_found_before_a_dump_of_any_length(processes, call, told):
    worker = python(f"""
        import ctypes, threading, time
        def descend_through_layers(depth, then): descend_through_layers(depth - 1, then) if depth else then()
        for _ in range(20):
            threading.Thread(target=descend_through_layers, args=(90, lambda: time.sleep(600))).start()
        descend_through_layers(90, lambda: {call})
    """)
    headline, detail = fail(processes, worker)
    assert re.fullmatch(f"was killed by SIGABRT: {told}", headline)
    assert "Fatal Python error: Aborted" in detail[:5]


def test_a_kill_offers_no_old_warning_as_its_reason(processes):
    headline, detail = fail(processes, python("import os, warnings; warnings.warn('old API'); os.kill(os.getpid(), 9)"))
    assert re.fullmatch(rf"was killed by SIGKILL; ({NO_SHORTAGE}|.* a process on this host)", headline)
    assert detail == ["[its last output, which may be old and is not the reason]", "<string>:1: UserWarning: old API"]


@pytest.fixture
def small_cgroup():
    """It is inside this process's own, so it only tightens the limit."""
    own = MemoryWatch()._limit
    try:
        (folder := own.parent / f"rdzv-test-{os.getpid()}").mkdir()
    except OSError as error:
        pytest.skip(f"it needs to make a cgroup: {error}")
    try:
        if not (folder / own.name).exists():
            pytest.skip("it needs a cgroup with a memory limit")
        (folder / own.name).write_text(str(256 * 2**20))
        yield folder
    finally:
        wait_until(lambda: not (folder / "cgroup.procs").read_text())
        folder.rmdir()


@pytest.mark.long
def test_a_kill_for_lack_of_memory_is_told_with_the_limit(small_cgroup, processes):
    enter = "sh", "-c", 'echo $$ >"$0"/cgroup.procs && exec "$@"', small_cgroup
    headline, _ = fail(
        processes, python("batches = [os.urandom(1) * 2**24 for os in [__import__('os')] * 64]"), before=enter
    )
    assert headline.endswith("the kernel has just killed a process of this cgroup, whose limit is 0.25 GiB")


def test_the_counters_of_cgroup_v2_are_read_too(tmp_path):
    (own := tmp_path / "cgroup").write_text("0::/pod\n")
    (tmp_path / "memory.max").write_text("max\n")
    (events := tmp_path / "memory.events").write_text("oom 3\noom_kill 3\noom_group_kill 0\n")
    watch = MemoryWatch(own, tmp_path)
    assert "cgroup" not in watch.shortage().text
    events.write_text("oom 4\noom_kill 4\noom_group_kill 0\n")
    assert watch.shortage() == (True, "for lack of memory, the kernel has just killed a process of this cgroup")


def test_quitting_a_debugger_restarts_nothing(processes):
    agent = processes.agent(worker=python("breakpoint()\nprint('trained')"))
    agent.tell("quit\ny")
    assert (agent.wait(), "generation 2" in agent.stderr) == (1, False)
    assert "exited with code 1, as its debugger was quit" in agent.stderr


def test_nor_does_quitting_one_after_an_exception(server, processes):
    source = "import pdb\ntry: {}[0]\nexcept KeyError: pdb.post_mortem(); raise"
    agent = processes.agent("--job=job", worker=python(source))
    agent.expect(r"\(Pdb\)")
    folder = agent.tree()[-1].environ()["RDZV_PROBE_DIR"]
    wait_until(lambda: [each for each in Path(folder).glob("*.progress") if each.read_bytes().startswith(b"(")])
    agent.tell("quit")
    assert (agent.wait(), "generation 2" in agent.stderr) == (1, False)
    assert "KeyError: 0; it has just left a debugger, so it is not restarted" in agent.stderr


@pytest.mark.parametrize(
    ("one", "other", "are_same"),
    [
        ("OSError: [Errno 28] No space left: '/shared/tmpwfypzvci'", "OSError: [Errno 28] No space left: '/x/b'", True),
        ("RuntimeError: unexpected pos 64 vs 0", "RuntimeError: unexpected pos 4096 vs 3968", True),
        ("OSError: [Errno 28] No space left", "OSError: [Errno 5] Input/output error", False),
        ("KeyError: 'loss'", "KeyError: 'step'", False),
    ],
)
def test_which_errors_are_the_same(one, other, are_same):
    assert (signature_of(one) == signature_of(other), signature_of(f"{one}: uncorrectable ECC error")) == (are_same, "")


def test_hosts_that_all_fail_to_load_are_not_blamed(server, processes):
    worker = python("""
        import os, pickle, rdzv
        rdzv.join().barrier()
        raise EOFError(f"checkpoint-{os.environ['RANK']}.pt is truncated")
    """)
    options = "--job=job", "--nnodes=2", "--max-restarts=2", "--restart-backoff=0"
    agents = [processes.agent(*options, f"--host=node{n}", worker=worker) for n in range(2)]
    for agent in agents:
        assert agent.wait() == 1
        assert re.search(r"rdzv: job 'job' failed .*?: no host is at fault, as .*EOFError: checkpoint-", agent.stderr)


@pytest.mark.long
def test_a_full_shared_disk_benches_no_more_hosts_once_it_has_followed_the_rank(server, processes):
    worker = python("""
        import os, time
        if os.environ["RANK"] == "0":
            os.write(os.open("/dev/full", os.O_WRONLY), b"checkpoint")
        time.sleep(600)
    """)
    options = "--job=job", "--nnodes=2", "--max-restarts=50", "--restart-backoff=0"
    for n in range(4):
        processes.agent(*options, f"--host=node{n}", worker=worker)
    job = hangs.watch_status(lambda job: job["generation"] > 6 and job)
    assert [each["state"] for each in job["standing"]] == ["cleared"]
    assert job["generations"][1]["cause"]["text"].startswith("no host is at fault, as other hosts have had the same")


def test_a_huge_message_costs_the_agent_no_memory(server, processes):
    worker = python("""
        import os, time
        from pathlib import Path
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            text = "x " * 27_000_000
            Path(os.environ["TORCHELASTIC_ERROR_FILE"]).write_text('{"message": {"message": "%s"}}' % text)
            raise ValueError("batch: " + text)
        print("restarted")
        time.sleep(600)
    """)
    agent = processes.agent("--job=job", "--log-dir=logs", "--redirects=2", worker=worker)
    agent.expect("restarted")
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{agent.pid}/status").read_text())[1]) * 1024
    assert peak < psutil.Process(agent.pid).memory_info().rss + 30 * 2**20
    assert "exited with code 1: ValueError: batch: x x " in agent.stderr
