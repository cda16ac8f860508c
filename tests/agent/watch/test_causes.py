"""What an agent gives as the cause of a worker's failure."""

import re
import shlex
import signal
import sys

import pytest

import rdzv
from rendezvous.agent.watch.failures import REMARKS
from tests.support.hangs import status
from tests.support.processes import python

HANDLED = """
import traceback
try:
    raise KeyError("handled")
except KeyError:
    traceback.print_exc()
"""
PRINTED = "; its stderr ends with the traceback of "
DIVISION = f"{PRINTED}ZeroDivisionError: division by zero"
RAISE = "raise ValueError('real')"
# The start of what PyTorch 2.13 raised.
GLOO = "[/__w/pytorch/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:553] Connection closed by peer"


def fail(processes, worker, *options, **settings):
    """The headline from the worker's pid on, and the lines of the detail."""
    agent = processes.agent("--max-restarts", 0, *options, worker=worker, **settings)
    assert agent.wait() == 1, agent.stderr
    headline, *detail = agent.stderr.partition("rdzv: job 'local' failed")[2].splitlines()
    return re.search(r"\(pid \d+\),? (.*)", headline)[1], [line.removeprefix("  | ") for line in detail]


def command(source):
    return shlex.join(python(source))


def test_restarts_are_counted_once_and_all_end_with_the_first_cause_and_its_stderr(server, processes):
    worker = r"""
        echo $TORCHELASTIC_RESTART_COUNT $MASTER_PORT; touch $RANK.$RDZV_GENERATION
        [ $RANK = $((RDZV_GENERATION % 2)) ] || exec sleep 600
        while [ ! -e $((1 - RANK)).$RDZV_GENERATION ]; do sleep 0.01; done
        seq 100 >&2; printf 'last words \033]0;title\007' >&2; exit 7
    """
    options = ("--job", "job", "--nnodes", 2, "--max-restarts", 2)
    agents = [processes.agent(*options, "--host", f"h{index}", worker=worker) for index in range(2)]
    for agent in agents:
        assert agent.wait() == 1
        _, counts, ports = zip(*map(str.split, agent.stdout.splitlines()), strict=True)
        assert (counts, ports[0] != ports[1] != ports[2]) == (("0", "1", "2"), True)
        verdict, *tail = agent.stderr.splitlines()[-22:]
        assert verdict.startswith("rdzv: job 'job' failed with no restarts left (2 allowed by --max-restarts): host h1")
        last, first = verdict.split("; the first failure, in generation 1: host h1 (node rank 1) failed: rank 1 (pid")
        for cause in (first, last):
            assert cause.endswith(r"exited with code 7; the last line on its stderr: last words \x1b]0;title\x07")
        assert tail == [
            "  | [earlier output is cut]",
            *(f"  | {line}" for line in range(82, 101)),
            r"  | last words \x1b]0;title\x07",
        ]


def test_a_slow_culprit_is_named_and_not_the_peer_that_it_brought_down(server, processes):
    worker = f"""
        if [ $RANK = 0 ]; then echo 'RuntimeError: {GLOO}' >&2; touch down; exit 1; fi
        while [ ! -e down ]; do sleep 0.01; done; sleep 0.3; echo 'OSError: Connection reset by peer' >&2; exit 1
    """
    agent = processes.agent("--job", "job", "--nproc-per-node", 2, "--max-restarts", 0, worker=worker)
    assert agent.wait() == 1
    assert agent.stderr.splitlines()[-2].endswith(
        "exited with code 1; the last line on its stderr: OSError: Connection reset by peer"
    )


@pytest.mark.parametrize(
    ("options", "told"),
    [((), ": KeyError: 'vocabulary'"), (("--no-probe",), " after @record noted KeyError: 'vocabulary'")],
    ids=["probe", "no probe"],
)
def test_pytorchs_record_decorator_gives_the_reason(processes, tmp_path, options, told):
    worker = python("""
        import os, sys
        from torch.distributed.elastic.multiprocessing.errors import record
        os.close(2)
        record(lambda: {}["vocabulary"])()
    """)
    (scratch := tmp_path / "scratch").mkdir()
    assert fail(processes, worker, *options, env={"TMPDIR": scratch})[0] == f"exited with code 1{told}"
    assert not list(scratch.glob("rdzv-*"))


@pytest.mark.parametrize(
    ("fault", "generations", "told"),
    [
        ("os.kill(os.getpid(), signal.SIGSTOP)", 2, "failed: rank 1: nothing heard from it for 3 s"),
        ("atexit.register(time.sleep, 600); 1 / 0", 2, "failed: rank 1: ZeroDivisionError: division by zero"),
        ("group.abort('hopeless', final=True); time.sleep(600)", 1, "aborted: rank 1: hopeless"),
    ],
    ids=["frozen", "slow to exit", "final abort"],
)
@pytest.mark.cases(quick=1)
def test_a_failure_in_the_workers_group_is_the_gangs_and_names_the_right_host(
    server, processes, fault, generations, told
):
    worker = python(f"""
        import atexit, os, signal, time, rdzv
        with rdzv.join() as group:
            if group.rank == 1:
                {fault}
            time.sleep(600)  # as in a backend that notices nothing
    """)
    options = ("--job", "job", "--nnodes", 2, "--max-restarts", 1, "--ttl", 3)
    for agent in [processes.agent(*options, "--host", host, "--name", host, worker=worker) for host in "ab"]:
        assert agent.wait() == 1
        assert agent.stderr.count(f"ended: host b ('b', node rank 1) {told}") == generations


@pytest.mark.parametrize(
    ("source", "told"),
    [
        (f"{HANDLED}\nimport sys; sys.exit(1)", f"{PRINTED}KeyError: 'handled'"),
        (f"{HANDLED}\nimport os; os._exit(1)", f"{PRINTED}KeyError: 'handled'"),
        (f"import atexit, os; atexit.register(os.close, 99); {RAISE}", ": ValueError: real"),
        ("import atexit, os, sys; atexit.register(os.close, 99); sys.exit(1)", ""),
        (f"import atexit, os; atexit.register(os.write, 2, b'noise\\n' * 25); {RAISE}", ": ValueError: real"),
        (f"import sys; sys.excepthook = lambda *_: None; {RAISE}", ": ValueError: real"),
        (f"import sys; sys.excepthook = lambda *_: sys.exit(1); {RAISE}", ": ValueError: real"),
        ("import sys; sys.excepthook(KeyError, KeyError('handled'), None); sys.exit(1)", ""),
        ("import code, sys; code.InteractiveInterpreter().runsource('1 / 0'); sys.exit(1)", DIVISION),
        (
            "import sys, threading; t = threading.Thread(target=lambda: 1 / 0); t.start(); t.join(); sys.exit(1)",
            DIVISION,
        ),
        ("import os\nif os.fork() == 0: 1 / 0\nos.wait(); os._exit(1)", DIVISION),
        ("import os, subprocess, sys; subprocess.run([sys.executable, '-c', '1 / 0']); os._exit(1)", DIVISION),
        (f"import os, sys; os.execv(sys.executable, [sys.executable, '-c', {RAISE!r}])", ": ValueError: real"),
        ("import sys; sys.exit('no data in /mnt')", ": no data in /mnt"),
        ("import sys\ntry: sys.exit('handled')\nexcept SystemExit: pass\nraise SystemExit(1)", ""),
        ("class Odd(BaseException): pass\nraise Odd('two\\nlines')", ": Odd: two lines"),
        ("raise ValueError('x' * 400)", f": ValueError: {'x' * 288}..."),
        ("if", ": SyntaxError: invalid syntax"),
        (
            "import os, resource, time; resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))\n"
            "class Slow: __del__ = lambda self, sleep=time.sleep: sleep(0.5)\n"  # The probe's thread is due meanwhile.
            "time.slow = Slow()\nwhile True: os.dup(0)",
            ": OSError: [Errno 24] Too many open files",
        ),
    ],
    ids=[
        "a handled exception",
        "a handled exception and os._exit",
        "an exit handler fails too",
        "only an exit handler fails",
        "output after the traceback",
        "a silent excepthook",
        "an excepthook that exits",
        "excepthook as a logger",
        "an interactive console",
        "a thread",
        "a forked child",
        "a helper",
        "an exec",
        "sys.exit with a text",
        "a handled sys.exit",
        "an odd exception",
        "a long message",
        "a syntax error",
        "no descriptor left",
    ],
)
@pytest.mark.cases(quick=8)
def test_a_python_workers_headline_has_its_uncaught_exception_and_any_other_only_as_printed(processes, source, told):
    assert fail(processes, python(source))[0] == f"exited with code 1{told}"


def test_a_module_has_its_exception_too(processes, tmp_path):
    (tmp_path / "train.py").write_text(RAISE)
    assert fail(processes, [sys.executable, "-m", "train"])[0] == "exited with code 1: ValueError: real"


@pytest.mark.parametrize(
    ("script", "told"),
    [
        ("{python} train.py 2>/dev/null; exit $?", "1 just after train.py ended with ValueError: real"),
        ("{python} train.py; {python} -c 'raise SystemExit(1)'", f"1{PRINTED}ValueError: real"),
        ("{python} train.py; exit 3", f"3{PRINTED}ValueError: real"),
        ("{python} train.py; sleep 3; exit 1", f"1{PRINTED}ValueError: real"),
        ("echo 'Error: retrying' >&2; echo 'disk full' >&2; exit 1", "1; the last line on its stderr: disk full"),
    ],
    ids=["its last command", "a later Python", "another code", "it went on", "no Python"],
)
@pytest.mark.cases(quick=2)
def test_a_scripts_headline_says_only_what_is_known(processes, tmp_path, script, told):
    (tmp_path / "train.py").write_text(RAISE)
    assert fail(processes, script.format(python=sys.executable))[0] == f"exited with code {told}"


def test_a_crash_on_the_way_out_does_not_hide_the_exception(processes):
    headline, _ = fail(processes, python(f"import atexit, os; atexit.register(os.abort); {RAISE}"))
    assert headline == "was killed by SIGABRT on its way out after ValueError: real"


@pytest.mark.parametrize(
    "error",
    [
        "RuntimeError('Lock wait timeout after 50ms; try restarting transaction')",
        "type('SFTPError', (OSError,), {})('Connection closed by peer')",
        "TimeoutError('the client socket has timed out')",
        "SystemExit('db: Lock wait timeout after 5000ms')",
        "RuntimeError('cannot read /opt/gloo/transport.conf: I/O error')",
    ],
)
@pytest.mark.cases(quick=2)
def test_a_host_whose_own_error_sounds_like_a_peers_is_benched(server, processes, error):
    worker = python(f"""
        import os, time
        if os.environ["RDZV_HOST"] == "bad":
            raise {error}
        time.sleep(600 * (int(os.environ["RDZV_GENERATION"]) < 3))
    """)
    options = ("--job=job", "--nnodes=2", "--last-call=0")
    agents = [
        processes.agent(*options, f"--host={host}", "--restart-backoff=0", worker=worker) for host in ("bad", "good")
    ]
    agents[0].expect("generation 2 of job 'job' ended: host bad .* exited with code 1", "stderr")
    assert [(each["host"], each["state"]) for each in status()["standing"]] == [("bad", "benched")]
    assert {each["cause"]["symptom"] for each in status()["generations"] if each["cause"]} == {None}


def test_an_agent_whose_report_is_refused_says_so_and_exits(server, processes, monkeypatch):
    def refuse(*_):
        raise rdzv.LimitError("no room")

    monkeypatch.setitem(server.server.core._dispatcher._handlers, "abort", refuse)
    agent = processes.plain_agent("--job=job", worker="exit 3")
    assert agent.wait() != 0
    assert "the server refused the report of a failure: no room" in agent.stderr


def test_a_scripts_own_words_on_stderr_are_no_symptom(processes):
    agent = processes.plain_agent(worker=["sh", "-c", "echo 'mysql: Lock wait timeout after 5000ms' >&2; exit 1"])
    assert agent.wait() == 1
    assert re.search(r"rank 0 \(pid \d+\) exited with code 1", agent.stderr)


@pytest.mark.long
@pytest.mark.parametrize(
    ("call", "peer", "symptom"),
    [
        ("dist.all_reduce(torch.ones(1), async_op=True).wait()", "os._exit(0)", "lost_peer"),
        ("dist.all_reduce(torch.ones(1), group=group)", "time.sleep(600)", "timed_out"),
        ("dist.monitored_barrier(timeout=timedelta(seconds=1))", "time.sleep(600)", "timed_out"),
        (
            "dist.distributed_c10d._get_default_store().wait(['k'], timedelta(seconds=1))",
            "time.sleep(600)",
            "timed_out",
        ),
    ],
    ids=["a closed connection", "a collective", "a monitored barrier", "a key"],
)
def test_the_client_and_the_probe_know_pytorchs_real_errors(processes, call, peer, symptom):
    worker = python(f"""
        import os, time, torch, torch.distributed as dist
        from datetime import timedelta
        from rdzv.session.causes import fault_of
        dist.init_process_group("gloo")
        dist.barrier()
        group = dist.new_group(timeout=timedelta(seconds=3))
        dist.barrier()
        if dist.get_rank():
            {peer}
        try:
            {call}
        except Exception as error:
            print(fault_of(error).symptom)
            raise
    """)
    agent = processes.plain_agent("--nproc-per-node=2", worker=worker)
    assert (agent.wait(), agent.stdout) == (1, f"{symptom}\n")
    assert re.search(rf"rank 0 \(pid \d+\){REMARKS[symptom]} exited", agent.stderr)


def test_a_lost_peer_is_told_by_the_uncaught_exception(processes):
    worker = python(f"""
        import atexit, os, time
        if os.environ["RANK"] == "0":
            atexit.register(open, "down", "w")
            atexit.register(os.write, 2, b"noise\\n" * 25)
            raise RuntimeError("step failed") from RuntimeError("{GLOO}")
        while not os.path.exists("down"):
            time.sleep(0.01)
        time.sleep(0.5)
        os.write(2, b"retrying after: {GLOO}\\n")
        raise ValueError("real")
    """)
    assert fail(processes, worker, "--nproc-per-node", 2)[0] == "exited with code 1: ValueError: real"


@pytest.mark.parametrize("options", [(), ("--no-probe",)], ids=["probe", "no probe"])
def test_a_long_chain_of_tracebacks_is_kept_whole(processes, tmp_path, options):
    frames = 100
    source = "".join(f"def f{index}(): f{index + 1}()\n" for index in range(frames))
    source += f"def f{frames}(): raise KeyError('first')\ntry: f0()\nexcept KeyError: {RAISE}"
    (tmp_path / "t.py").write_text(source)
    plain = processes.start(sys.executable, "t.py")
    plain.wait()
    _, detail = fail(processes, ["t.py"], *options)
    assert list(filter(None, detail)) == list(filter(None, plain.stderr.splitlines()))
    assert len(detail) > 2 * frames


def test_the_detail_has_the_traceback_once_and_marks_a_cut(processes):
    _, detail = fail(processes, python(f"import atexit, os; atexit.register(os.write, 2, b'noise\\n' * 25); {RAISE}"))
    assert detail[:24] == [
        "[the end of its stderr]",
        "[earlier output is cut]",
        *["noise"] * 20,
        "[its uncaught exception]",
        "Traceback (most recent call last):",
    ]
    assert detail[-1] == "ValueError: real"


def test_a_flood_on_stderr_does_not_cut_the_traceback(processes):
    _, detail = fail(processes, python(f"import atexit, os; atexit.register(os.write, 2, b'x' * 50_000); {RAISE}"))
    assert detail[:4] == [
        "[the end of its stderr]",
        "[earlier output is cut]",
        "[its uncaught exception]",
        "Traceback (most recent call last):",
    ]


@pytest.mark.parametrize(("variables", "has_stack"), [({}, True), ({"PYTHONFAULTHANDLER": ""}, False)])
def test_a_segfault_has_its_python_stack_unless_that_is_turned_off(processes, monkeypatch, variables, has_stack):
    monkeypatch.delenv("PYTHONFAULTHANDLER", raising=False)
    worker = python("""
        import ctypes
        def descend(depth): descend(depth - 1) if depth else ctypes.string_at(0)
        descend(30)
    """)
    headline, detail = fail(processes, worker, env=variables)
    assert headline == "was killed by SIGSEGV"
    assert ("Fatal Python error: Segmentation fault" in detail) == has_stack
    assert sum(line.endswith(" in descend") for line in detail) == 31 * has_stack


def test_a_worker_that_has_failed_and_does_not_exit_ends_the_gang(processes):
    """Its thread stands for a checkpoint that is being written, which a TERM would cut short."""
    worker = python("""
        import os, threading, time
        def save():
            while not os.path.exists("stopped"):
                time.sleep(0.01)
            open("saved", "w")
            time.sleep(600)
        threading.Thread(target=save).start()
        raise ValueError("real")
    """)
    script = f"[ $RANK = 0 ] && exec {shlex.join(worker)}; trap 'touch stopped; exit' TERM; sleep 600 & wait"
    headline, detail = fail(processes, script, "--nproc-per-node", 2, "--stop-timeout", 2, "--linger-timeout", 1)
    assert headline == "had not exited 1 s after its main thread ended with ValueError: real"
    assert (detail[-1], (processes.folder / "saved").exists()) == ("ValueError: real", True)


@pytest.mark.long
def test_a_scripts_python_that_has_failed_and_does_not_exit_counts_once_it_is_the_only_one(processes):
    stalled = command("""
        import atexit, os, sys, time
        while not os.path.exists("started"):
            time.sleep(0.01)
        atexit.register(time.sleep, 600)
        sys.exit(3)
    """)
    trainer = command("import time; open('started', 'w'); time.sleep(3); open('trained', 'w')")
    headline, _ = fail(processes, f"{stalled} & {trainer}; wait", "--stop-timeout", 0.1, "--linger-timeout", 1)
    assert headline == "had not exited 1 s after a Python command ended with sys.exit(3)"
    assert (processes.folder / "trained").exists()


@pytest.mark.long
def test_pytorchs_own_hook_and_a_data_loaders_exception(processes):
    worker = python("""
        import sys, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        assert sys.excepthook is not sys.__excepthook__
        try:
            list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda batch: 1 / 0))
        except ZeroDivisionError:
            pass
        raise ValueError("real")
    """)
    headline, detail = fail(processes, worker)
    assert (headline, sum("ValueError: real" in line for line in detail)) == ("exited with code 1: ValueError: real", 1)


@pytest.mark.long
def test_the_loss_of_worker_0s_store_is_explained_on_another_host(server, processes):
    """inference#4421"""
    worker = python("""
        import os, time, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.barrier()
        while dist.get_rank():
            dist.distributed_c10d._get_default_store().add("steps", 1)
            time.sleep(0.01)
    """)
    options = ("--job", "job", "--nnodes", 2, "--max-restarts", 0, "--store", "rank0")
    for agent in [processes.agent(*options, worker=worker) for _ in range(2)]:
        assert agent.wait() == 1
        agent.expect(
            r"^rdzv: job 'job' failed .* rank 0, which hosts PyTorch's store, has already exited with 0 "
            r"\(--store agent .* rank 1 .*DistNetworkError",
            "stderr",
        )


def test_the_loss_of_the_store_with_an_agent_that_left_the_exit_barrier_is_explained(server, processes):
    loses_the_store = command(
        "raise type('DistNetworkError', (Exception,), {'__module__': 'torch.distributed'})('pipe')"
    )
    worker = f"[ $RANK = 0 ] || {{ read line; exec {loses_the_store}; }}"
    first, second = (
        processes.plain_agent("--job=job", "--nnodes=2", f"--node-rank={rank}", worker=worker) for rank in range(2)
    )
    first.expect("waiting in the exit barrier", "stderr")
    first.signal(signal.SIGTERM)
    assert (first.wait(), "PyTorch's store ends with this agent" in first.stderr) == (143, True)
    second.tell()
    assert second.wait() == 1
    assert "PyTorch's store has ended with node rank 0, since its agent got SIGTERM" in second.stderr


@pytest.mark.parametrize("worker_0", ["exit 0", "exec sleep 600"])
@pytest.mark.cases(quick=1)
def test_worker_0_is_named_for_a_lost_store_only_if_it_has_exited(processes, worker_0):
    loses_the_store = command(
        "raise type('DistNetworkError', (Exception,), {'__module__': 'torch.distributed'})('pipe')"
    )
    worker = f"[ $RANK = 0 ] && {worker_0}; exec {loses_the_store}"
    agent = processes.agent("--nproc-per-node", 2, "--max-restarts", 0, "--store", "rank0", worker=worker)
    assert (agent.wait(), "--store agent" in agent.stderr) == (1, worker_0 == "exit 0")


@pytest.mark.long
def test_a_backends_error_that_was_only_logged_is_not_taken_for_the_cause(processes):
    worker = command("import sys; print('DistNetworkError, retried and recovered', file=sys.stderr); sys.exit(3)")
    headline, _ = fail(processes, f"[ $RANK = 0 ] || exec {worker}", "--nproc-per-node", 2)
    assert headline == "exited with code 3"
