"""`rdzv barrier` and `rdzv kv`, from shell scripts."""

import json

import rdzv
from tests.support.processes import BIN

SCRIPT = """
    set -e
    rdzv kv add arrived >/dev/null
    [ "$RANK" != 0 ] || printf '%s' 'a  b' | rdzv kv set config
    rdzv barrier
    echo "$(rdzv kv get arrived) came for $(rdzv kv get config)"
    rdzv barrier
"""


def test_the_workers_of_a_gang_meet_and_share_values(processes):
    agent = processes.agent("--nproc-per-node=3", worker=SCRIPT, env={"PATH": f"{BIN}:/usr/bin:/bin"})
    assert sorted(agent.succeeds().splitlines()) == [f"[{rank}] 3 came for a  b" for rank in range(3)]


def test_a_barrier_under_slurm_names_who_is_missing(server, command):
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 3, "SLURM_PROCID": 1}
    waiting = command("barrier", "staged", "--timeout=0.2", "--size=3", env=step)
    assert waiting.wait() == 3
    assert (
        waiting.stderr == "rdzv: timed out after 0.2 s waiting in barrier 'staged': 1 of 3 came; missing ranks: 0, 2\n"
    )


def test_values_pass_exactly(server, processes, command, monkeypatch):
    monkeypatch.setenv("RDZV_JOB", "job")
    binary = bytes(range(256))
    (processes.folder / "in").write_bytes(binary)
    script = '"$0" kv set raw <in && "$0" kv append raw é && "$0" kv get raw >out && "$0" kv add -- count -2'
    assert processes.start("sh", "-c", script, BIN / "rdzv").succeeds() == "-2\n"
    assert (processes.folder / "out").read_bytes() == binary + "é".encode()
    with rdzv.Store("job") as store:
        store.set("two\nlines", "")
    assert command("kv", "keys").succeeds() == "count\nraw\ntwo\\nlines\n"
    assert json.loads(command("kv", "get", "count", "--json").succeeds()) == {"text": "-2"}
    assert list(json.loads(command("kv", "get", "raw", "--json").succeeds())) == ["base64"]
    steps = [
        ("wait", "raw", "count"),
        ("check", "raw"),
        ("add", "raw"),
        ("delete", "raw"),
        ("delete", "raw"),
        ("check", "raw"),
    ]
    assert [command("kv", *step).wait() for step in steps] == [0, 0, 5, 0, 1, 1]
