"""Watching goes on, or says that it cannot, when its folder is full or gone and when stacks do not fit."""

import json
import re
import shutil
import subprocess

import pytest

from tests.support.processes import BIN, python

WORKER = python("""
    import os, time, rdzv
    group = rdzv.join()
    print("running", os.environ["RDZV_PROBE_DIR"])
    def load(depth):
        load(depth - 1) if depth else time.sleep(600)
    while not (group.rank == 1 and os.path.exists("hang") and load(90)):
        group.barrier()
        time.sleep(0.05)
""")
OPTIONS = "--job=job", "--nproc-per-node=2", "--hang-timeout=3"
NAMED = r"it hung: rank 1 on \S+ is at <string>:6 in load, while rank 0 waits in barrier"


def test_a_folder_that_fills_up_is_told_and_hides_no_hang_then_or_after_a_restart(server, processes):
    if subprocess.call(["unshare", "--mount", "true"]):
        pytest.skip("it needs a mount namespace, for a small file system")
    (small := processes.folder / "small").mkdir()
    mount = "unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=2m none "$TMPDIR" && exec "$@"', "sh"
    agent = processes.agent(*OPTIONS, "--max-restarts=1", worker=WORKER, before=mount, env={"TMPDIR": small})
    agent.expect(r"(?s)running.*running")
    subprocess.call(f"cat /dev/zero >/proc/{agent.pid}/root{small}/filler", shell=True, stderr=subprocess.DEVNULL)
    (processes.folder / "hang").touch()
    agent.expect(r"the probes cannot write to \S+ \(No space left on device\), so processes that start now", "stderr")
    assert agent.wait() == 1
    assert re.search(f"(?s)generation 1 of job 'job' ended: {NAMED}", agent.stderr)
    assert re.search(f"(?s)generation 2 of job 'job' ended: {NAMED}", agent.stderr)


def test_a_folder_that_a_cleaner_removes_is_made_again(server, processes):
    (scratch := processes.folder / "scratch").mkdir()
    agent = processes.agent(*OPTIONS, "--max-restarts=0", worker=WORKER, env={"TMPDIR": scratch})
    agent.expect(r"(?s)running.*running")
    scratch.rename(removed := processes.folder / "removed")
    shutil.rmtree(removed, ignore_errors=True)
    (processes.folder / "hang").touch()
    assert agent.wait() == 1
    assert (bool(re.search(NAMED, agent.stderr)), list(scratch.iterdir())) == (True, [])


def test_deep_stacks_lose_their_middle_and_what_is_left_out_is_counted(server, processes):
    (folder := processes.folder / ("deep" * 50)).mkdir()
    (folder / "train.py").write_text(
        "import os, threading, time\n"
        "def descend(depth, then): descend(depth - 1, then) if depth else then()\n"
        + "".join(f"def step{rank}(): print('ready'); time.sleep(600)\n" for rank in range(4))
        + "for _ in range(40): threading.Thread(target=time.sleep, args=[600]).start()\n"
        "descend(300, globals()['step' + os.environ['RANK']])\n"
    )
    processes.agent("--job=job", "--nproc-per-node=4", worker=[folder / "train.py"]).expect(r"(?s)(ready.*){4}")
    found = json.loads(processes.start(BIN / "rdzv", "stacks", "job", "--all", "--json").succeeds())
    assert found["stacks_left_out"] == 4 * (40 - 32)
    for rank, stack in enumerate(found["stacks"]):
        frames = stack["frames"]
        assert (frames[0][-11:], frames[-1][-8:]) == ("in <module>", f"in step{rank}")
        assert sum(int(each.split()[1]) if each.startswith("... ") else 1 for each in frames) == 303
    assert len(found["stacks"]) == 4
