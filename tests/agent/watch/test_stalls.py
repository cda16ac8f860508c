"""Jobs in which no rank waits for another. Their workers need no PyTorch, so several run side by side."""

import os
import re
import textwrap

from tests.support import hangs
from tests.support.processes import BIN
from tests.support.waiting import peek, wait_until

START = """\
import asyncio, ctypes, os, queue, signal, socket, subprocess, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
def goes_on(): return not os.path.exists("finish")
def read_shard(): open("dead-file-system").read()
print("ready"); LOOP = "while [ ! -e finish ]; do {}; done"
"""
STALLS = {
    "read": ("read_shard()", "train.py:4 in read_shard;"),
    "loop": (
        "for step in range(9):\n  while goes_on(): print('waiting', step); time.sleep(0.01)",
        "train.py:7 in <module>;",
    ),
    "thread": (
        "threading.Thread(target=read_shard, name='feeder').start(); queue.Queue().get()",
        r"train.py:6 in <module>, and each seems to wait for its thread feeder, which is at \S+:4 in read_shard",
    ),
    "lock": (
        "(lock := threading.Lock()).acquire()\nwhile not lock.acquire(timeout=0.5): pass",
        "train.py:7 in <module>;",
    ),
    "gil": ("ctypes.PyDLL(None).sleep(600)", "train.py:6 in <module>, and each holds the GIL"),
    "child": ("subprocess.run(['cat', 'dead-file-system'], timeout=600)", "train.py:6 in <module>;"),
}
WORK = {
    "slow-download": """
        feed = subprocess.Popen(LOOP.format("echo x; sleep 0.5"), shell=True, stdout=-1)
        while os.read(feed.stdout.fileno(), 100): pass
    """,
    "download-in-a-pool": """
        feed = subprocess.Popen(LOOP.format("echo x; sleep 0.5"), shell=True, stdout=-1)
        ThreadPoolExecutor().submit(feed.stdout.read).result()
    """,
    "paced-evaluation": "for _ in iter(goes_on, False): time.sleep(0.5)",
    "short-commands": "while goes_on(): subprocess.run(['sleep', '1'], timeout=60)",
    "download-with-retries": """
        feed = subprocess.Popen(LOOP.format("echo x; sleep 0.5"), shell=True, stdout=-1)
        while goes_on():
            try: os.read(feed.stdout.fileno(), 100)
            except OSError: time.sleep(1)
    """,
    "event-loop": """
        async def evaluate():
            while goes_on(): await asyncio.sleep(0.5)
        asyncio.run(evaluate())
    """,
    "child-that-saves": "subprocess.run(LOOP.format('printf %40000s >/dev/null; sleep 0.5'), shell=True, timeout=600)",
    "child-that-computes": "subprocess.run(LOOP.format(':'), shell=True, start_new_session=True)",
    "slow-writes-with-the-gil": "while goes_on(): ctypes.PyDLL(None).usleep(3_000_000)",
    "debugger": "breakpoint()",
}


def start(processes, job, source, *options):
    (folder := processes.folder / job).mkdir()
    (script := folder / "train.py").write_text(START + textwrap.dedent(source))
    return processes.agent(f"--job={job}", "--max-restarts=0", *options, worker=[script])


def test_each_way_to_stall_is_reported_with_its_line_and_ended(server, processes):
    os.mkfifo(processes.folder / "dead-file-system")
    options = "--nproc-per-node=2", "--hang-warning=2", "--hang-timeout=6", "--stop-timeout=0.1"
    agents = {job: start(processes, job, source, *options) for job, (source, _) in STALLS.items()}
    for job, agent in agents.items():
        assert agent.wait() == 1
        assert re.search(
            rf"it hung: no rank waits for another, and none is working: ranks 0-1 stand still at \S+{STALLS[job][1]}",
            agent.stderr,
        )
        assert hangs.status(job)["generations"][0]["hang"]["verdict"] == "stalled"


def test_a_stall_is_only_reported_unless_asked_and_clears(server, processes):
    os.mkfifo(processes.folder / "dead-file-system")
    agent = start(processes, "job", "read_shard()\nwhile goes_on(): pass", "--hang-warning=1")
    hangs.hang()
    text = processes.start(BIN / "rdzv", "status", "job").succeeds()
    assert re.search(r"none is working\.\n  stalled: rank 0\n +at \S+train.py:4 in read_shard\n", text)
    (processes.folder / "dead-file-system").write_text("")
    agent.expect("the job moves again", "stderr")
    (processes.folder / "finish").touch()
    agent.succeeds()


def test_slow_work_and_a_debuggers_prompt_are_no_stall(server, processes):
    agents = {job: start(processes, job, source, "--hang-timeout=2") for job, source in WORK.items()}
    agents["no-python"] = processes.agent("--job=sh", "--hang-timeout=2", worker="echo ready; read line")
    for agent in agents.values():
        agent.expect("ready")
    until = peek(server, lambda core: core.now) + 9
    wait_until(lambda: peek(server, lambda core: core.now) > until, pause=0.1)
    (processes.folder / "finish").touch()
    agents["debugger"].tell("continue"), agents["no-python"].tell()
    assert {job: each.stderr for job, each in agents.items() if each.wait() or "hung" in each.stderr} == {}
