"""rdzv's own waits, workers with no probe, `rdzv stacks`, and the record's files."""

import json
import re
import signal
import sys
import textwrap

import psutil
import pytest

from rdzv.protocol.tokens import job_token
from rendezvous.agent.watch.probe.silence import Stillness
from tests.agent.watch.test_probe import OTHER_PYTHONS
from tests.support import hangs
from tests.support.hangs import hang, suspects, waiting
from tests.support.processes import BIN, python
from tests.support.waiting import wait_until

SCRIPT = """\
import asyncio, os, time, rdzv, rdzv.aio
def load(secret="hunter2"):
    while os.environ["RANK"] == "2" and os.environ["RDZV_GENERATION"] == "1": time.sleep(0.02)
async def in_asyncio():
    async with rdzv.aio.join() as group:
        load()
        await group.barrier("ready")
"""


def gang(processes, source, *options, hosts=2, before=""):
    (script := processes.folder / "train.py").write_text(SCRIPT + textwrap.dedent(source))
    shared = ("--job=job", f"--nnodes={hosts}", f"--nproc-per-node={4 // hosts}", "--hang-warning=1", *options)
    worker = f"{before} {sys.executable} {script}; exit $?"
    return [processes.agent(*shared, f"--host=node{index}", worker=worker) for index in range(hosts)]


def loading(processes):
    return [(2, "node1", f"{processes.folder}/train.py:3 in load")]


@pytest.mark.parametrize(
    ("source", "title"),
    [
        ("group = rdzv.join(); load(); group.barrier('ready')", "in barrier 'ready'"),
        ("group = rdzv.join(); load(); group.store.get('shard')", "for key 'shard'"),
        pytest.param("load(); rdzv.join()", "to join", marks=pytest.mark.long),
        pytest.param("load(); rdzv.Store().get('shard')", "in a call of rdzv", marks=pytest.mark.long),
        pytest.param("asyncio.run(in_asyncio())", "in barrier 'ready'", marks=pytest.mark.long),
    ],
)
@pytest.mark.cases(quick=1)
def test_a_wait_in_rdzv_behind_a_shell_script(server, processes, source, title):
    gang(processes, source)
    hang(lambda found: (suspects(found), waiting(found)) == (loading(processes), [([[0, 1], [3, 3]], title)]))


@pytest.mark.long
def test_rdzvs_own_timeout_blames_the_rank_that_did_not_come(server, processes):
    source = """
        with rdzv.join() as group:
            load()
            group.barrier('ready', timeout=4)
    """
    agents = gang(processes, source, "--hang-warning=60")
    assert [agent.wait() for agent in agents] == [0, 0]
    hung = hangs.status()["generations"][-1]
    assert (hung["cause"]["kind"], suspects(hung["hang"])) == ("hung", loading(processes))


def test_a_worker_with_no_probe_shows_its_state_and_its_last_output(server, processes):
    gang(processes, "rdzv.join()", before="[ $RANK != 2 ] || { echo 'copying <data>'; sleep 600; };")
    found = hang(lambda found: len(found["suspects"]) == 1)
    note = "has no probe: sleep is sleeping, and last wrote 'copying <data>'"
    assert found["suspects"] == [{"rank": 2, "host": "node1", "where": None, "note": note}]
    assert f"rank 2 on node1: {note}\n" in processes.start(BIN / "rdzv", "stacks", "job").succeeds()


@pytest.mark.parametrize(
    "interpreter", [pytest.param(path, marks=[pytest.mark.long] * bool(i)) for i, path in enumerate(OTHER_PYTHONS)]
)
def test_stacks_come_from_a_python_without_rdzv_and_hold_no_values(server, processes, interpreter):
    (script := processes.folder / "é.py").write_text(
        "import ctypes, os, time\n"
        "def work(secret):\n"
        "    print('working')\n"
        "    ctypes.PyDLL(None).sleep(600) if os.environ['RANK'] == '1' else time.sleep(600)\n"
        "work('hunter2')\n"
    )
    agent = processes.agent("--job=job", "--nproc-per-node=3", "--host=node", worker=[interpreter, script])
    agent.expect(r"(?s)(working\n.*){3}")
    frames = f"  {script}:5 in <module>\n  {script}:4 in work\n"
    expected = f"rank 1 on node: holds the GIL\n{frames}2 ranks (0, 2), the first on node\n{frames}"
    assert processes.start(BIN / "rdzv", "stacks", "job").succeeds() == expected
    assert hangs.status()["generation"] == 1


def test_stacks_need_the_jobs_token(processes):
    server = processes.server(env={"RDZV_TOKEN": "secret"})

    def stacks(job, token):
        return processes.start(BIN / "rdzv", "stacks", job, "--endpoint", server.endpoint, env={"RDZV_TOKEN": token})

    own = job_token("secret", "job")
    options = ("--job=job", "--endpoint", server.endpoint)
    processes.agent(*options, worker="echo up; sleep 600", env={"RDZV_TOKEN": own}).expect("up")
    commands = [
        stacks("job", ""),
        stacks("job", job_token("secret", "other")),
        stacks("job", own),
        stacks("no", "secret"),
    ]
    assert [each.wait() for each in commands] == [6, 6, 0, 7]


@pytest.mark.long
def test_the_log_dir_keeps_the_story_of_a_job_with_no_server(processes):
    source = "group = rdzv.join(); load(); group.barrier('ready'); group.close()"
    (agent,) = gang(processes, source, "--hang-timeout=5", "--log-dir=logs", hosts=1)
    agent.succeeds()
    [folder] = processes.folder.glob("logs/job_*")
    record = json.loads((folder / "record.json").read_text())
    hung = record["generations"][1]
    assert (record["state"], record["failures"], record["lost_seconds"] >= 5) == ("finished", 1, True)
    assert (hung["hang"]["suspects"][0]["rank"], hung["hosts"][0]["host"]) == (2, "node0")
    text = (folder / "record.txt").read_text()
    assert re.search(
        r"  1: it hung: rank 2 on node0 .*\n     \d{4}-.* to .*\n     on node0 \(0-3\)\n     rank 2 on", text
    )
    assert (folder / "agent-node0.log").read_text() == re.sub(r"(?m)^\[\d\] .*\n", "", agent.raw_stderr)


def test_the_record_is_written_when_a_scheduler_ends_a_hung_job(processes):
    (agent,) = gang(processes, "group = rdzv.join(); load(); group.barrier('ready')", "--log-dir=logs", hosts=1)
    [record] = wait_until(lambda: list(processes.folder.glob("logs/job_*/record.txt")))
    wait_until(lambda: "train.py:3 in load" in record.read_text())
    agent.signal(signal.SIGTERM)
    assert agent.wait() == 128 + signal.SIGTERM
    assert re.search(r"its agent got SIGTERM\n.*\n.*\n     hung since .*: rank 2 on node0", record.read_text())


@pytest.mark.parametrize("value", ["0", "soon", "-1"])
def test_a_bad_time_is_refused_by_name(processes, value):
    agent = processes.agent(f"--hang-timeout={value}", worker="true")
    assert (agent.wait(), agent.stderr.startswith("rdzv: --hang-timeout: ")) == (2, True)


@pytest.mark.long
@pytest.mark.parametrize("flags", [(), ("--no-probe",)], ids=["with the probe", "without"])
def test_a_thread_that_watches_for_a_key_causes_no_restart(server, processes, flags):
    source = """
        import threading
        group = rdzv.join()
        threading.Thread(target=group.store.get, args=["stop"], daemon=True).start()
        (work := threading.Thread(target=lambda: [time.sleep(0.5) for _ in range(12)])).start()
        work.join()
        group.close()
    """
    (agent,) = gang(processes, source, "--hang-timeout=2", "--max-restarts=0", *flags, hosts=1)
    agent.succeeds()
    assert ("with no probe, the hang warning" in agent.stderr, "seems hung" in agent.stderr) == (bool(flags),) * 2


def test_a_busy_thread_that_has_had_no_cpu_time_is_not_still(processes):
    worker = processes.python("""
        import threading, time
        (probe := threading.Thread(target=time.sleep, args=[600])).start()
        print(probe.native_id, flush=True)
        while True: pass
    """)
    probe, process = int(worker.expect(r"(\d+)\n")[1]), psutil.Process(worker.pid)
    wait_until(lambda: process.cpu_times().user > 0.3)
    assert not Stillness(worker.pid, probe).is_still()


@pytest.mark.long
def test_a_worker_whose_busy_threads_starve_the_probe_is_never_made_to_dump_its_stacks(server, processes, tmp_path):
    busy = python("""
        import sys, threading
        def spin():
            go.wait()
            while True: pass
        go = threading.Event()
        threads = [threading.Thread(target=spin) for _ in range(40)]
        [each.start() for each in threads], print("ready"), sys.setswitchinterval(0.05), go.set(), threads[0].join()
    """)
    processes.agent("--job=job", worker=busy, env={"TMPDIR": tmp_path}).expect("ready")
    wait_until(lambda: "is too busy to answer" in processes.start(BIN / "rdzv", "stacks", "job").succeeds())
    (dumps,) = tmp_path.glob("rdzv-*/*.process")
    assert "Thread" not in dumps.read_text()


def test_native_code_that_computes_with_the_gil_gives_its_stack(server, processes):
    worker = python("import re; print('ready'); re.match('(a+)+$', 99 * 'a' + 'b')")
    processes.agent("--job=job", worker=worker).expect("ready")
    wait_until(lambda: "holds the GIL\n  <string>:1" in processes.start(BIN / "rdzv", "stacks", "job").succeeds())


def test_a_fault_in_the_monitor_is_told_once_and_the_hang_is_still_found(server, processes, monkeypatch, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT + "group = rdzv.join(); load(); group.barrier('ready')")
    agent = processes.python(
        """
        import itertools
        from rendezvous.agent.watch.progress import HostProgress
        from rendezvous.cli.main import main
        calls, note = itertools.count(), HostProgress.note
        HostProgress.note = lambda *arguments: note(*arguments) if next(calls) > 1 else 1 / 0
        main()
        """,
        *("run", "--job=job", "--host=node1", "--nproc-per-node=3", "--hang-warning=1", tmp_path / "train.py"),
    )
    hang(lambda found: suspects(found) == loading(processes))
    assert agent.stderr.count("a look for hangs has failed through a fault in rdzv: ZeroDivisionError") == 1
