"""Real agents restore one whole step, or none with a reason."""

import os
import re
import signal
import sys
from itertools import pairwise

import pytest

from tests.support import hangs
from tests.support.manual import shown
from tests.support.pods import Pod
from tests.support.processes import BIN, python
from tests.support.snapshots import LINE, PATIENCE, TRAINER, Gang
from tests.support.users import WITH_PYTHON, public_folder
from tests.support.waiting import wait_until

pytestmark = pytest.mark.timeout(600)
long, wide = pytest.mark.long, lambda test: pytest.mark.long(pytest.mark.wide(test))


def held_after(gang, step, size, generation=1):
    return gang.wait_for(f"holds after step {step}", generation, size)


def safe(process, host):
    expected = {"safe_from_lost_process": process, "safe_from_lost_host": host, "trouble": ""}
    hangs.watch_status(lambda job: job["snapshots"] == expected)


def command(processes, *arguments):
    return processes.start(BIN / "rdzv", *arguments).succeeds()


def slot_bytes(agent):
    folder = f"/proc/{agent.pid}/fd"
    files = [f"{folder}/{each}" for each in os.listdir(folder)]
    return [
        os.stat(each).st_blocks * 512 for each in files if os.path.exists(each) and "rdzv-snap" in os.readlink(each)
    ]


def test_a_spare_gets_a_lost_hosts_state_from_its_partner_and_the_status_says_so(server, processes):
    gang = Gang(processes, 2, "--every=1", "--ballast=4")
    gang.hold(1, 5)
    *_, lost = held_after(gang.add(2), 5, 2)[1]
    safe(5, 5)
    assert "snapshots: step 5 is safe from a lost process, and step 5 from a lost host" in command(
        processes, "status", "job"
    )
    assert [round(each / 2**22) for each in slot_bytes(lost)] == [1] * 4
    lost.signal_tree(signal.SIGKILL)
    assert gang.add().restored(2, 2) == 5
    gang.finish(2)
    assert "rdzv: the workers resume from the snapshot of step 5\n" in gang.agents[2].stderr
    sources = re.findall(r"^     from (.*)", command(processes, "status", "job"), re.MULTILINE)
    assert sources == ["the snapshot of step 5", "no snapshot: no agent has one from this launch"]


@long
def test_a_host_and_its_partner_lost_together_give_every_rank_none(server, processes):
    gang = Gang(processes, 3, "--every=1")
    gang.hold(1, 3)
    held_after(gang.add(3), 3, 3)
    safe(3, 3)
    for agent in gang.agents[:2]:
        agent.signal_tree(signal.SIGKILL)
    assert gang.add(2).restored(2, 3) is None
    gang.finish(3)
    assert gang.log.count("the workers get no snapshot: no agent has that of step 3 for rank 0\n") == 3


@long
def test_two_failures_at_a_step_fall_back_and_a_changed_model_does(server, processes, tmp_path):
    (tmp_path / "poison-4").touch()
    gang = Gang(processes, 1, "--every=1")
    gang.hold(3, 2)
    assert [gang.add().restored(2, 1), gang.restored(3, 1)] == [4, None]
    assert gang.has_said("no snapshot: the job has failed twice after step 4, so the state may be the cause")
    ((_, _, pid, _),) = held_after(gang, 2, 1, 3)
    (tmp_path / "poison-4").unlink()
    (tmp_path / "width").write_text("18")
    os.kill(pid, signal.SIGKILL)
    assert gang.restored(4, 1) is None
    gang.finish(1)
    assert "no snapshot: that of step 2 does not fit the model, optimizer or mesh of rank 0" in gang.log


@pytest.mark.cases(quick=0, long=["7-noticed"])
@pytest.mark.parametrize("way", ["noticed", "told"])
@pytest.mark.parametrize("step", [7, 10])
def test_a_snapshot_wins_only_if_it_is_no_older_than_the_checkpoint(server, processes, step, way):
    gang = Gang(processes, 1, "--every=8", "--checkpoint-every=6", *["--tells-checkpoint"] * (way == "told"))
    gang.hold(1, step)
    os.kill(held_after(gang.add(), step, 1)[0][2], signal.SIGKILL)
    assert gang.restored(2, 1) == (None if step == 7 else 9)
    gang.finish(1)
    assert min(int(each[3]) for each in gang.lines(r"did step (\d+)") if each[0] == 2) == (7 if step == 7 else 10)
    assert (("out of date" if way == "noticed" else "older than the checkpoint, of step 6") in gang.log) == (step == 7)


@pytest.mark.cases(quick=0, long=["replicated"])
@pytest.mark.parametrize(
    "arguments", [[], ["--kind=fsdp2"], ["--loader-by-rank"]], ids=["replicated", "FSDP2", "loader"]
)
def test_only_replicated_state_survives_a_change_of_size(server, processes, arguments):
    gang = Gang(processes, "1:2", "--every=1", *arguments, flags=["--last-call=60"])
    gang.hold(1, 3)
    *_, lost = held_after(gang.add(2), 3, 2)[0]
    safe(3, 3)
    lost.signal_tree(signal.SIGKILL)
    assert gang.restored(2, 1) == (None if arguments else 3)
    gang.finish(1)
    assert ("the ranks have gone from 2 to 1, and their state is sharded or differs" in gang.log) == bool(arguments)


@pytest.mark.cases(quick=0, long=["by a handler"])
@pytest.mark.parametrize("stops", ["by itself", "by a handler"])
def test_growth_a_pre_emption_and_a_restart_lose_no_step_with_no_checkpoint(server, processes, stops):
    gang = Gang(processes, "1:2", "--every=1000000", f"--stops={stops}", flags=["--max-restarts=0"]).add()

    def goes_on_after(change, generation, size):
        gang.wait_for(r"did step \d+", generation, 6)
        change()
        step = gang.restored(generation + 1, size)
        stopped_at = {int(each) for each in re.findall(rf"generation {generation} .* stopped at step (\d+)", gang.log)}
        assert stopped_at == {step} == {gang.last_step(generation)}

    goes_on_after(gang.add, 1, 2)
    goes_on_after(lambda: gang.agents[0].signal(signal.SIGTERM), 2, 1)
    goes_on_after(lambda: command(processes, "restart", "job"), 3, 1)
    gang.finish(1)
    assert len(gang.lines("got TERM")) == (4 if stops == "by a handler" else 0)


@pytest.mark.cases(quick=0, long=["TERM"])
@pytest.mark.parametrize("way", ["TERM", "cordon"])
def test_the_only_host_hands_its_state_to_a_spare(server, processes, way):
    gang = Gang(processes, 1, "--every=1000000", "--stops=by itself").add()
    gang.wait_for("did step 3", 1)
    gang.add().agents[1].expect("a spare for now", "stderr")
    gang.agents[0].signal(signal.SIGTERM) if way == "TERM" else command(processes, "cordon", "job", "node0")
    assert gang.restored(2, 1) == gang.last_step(1)
    gang.finish(1)
    wait_until(lambda: not any(each.process.poll() is None and slot_bytes(each) for each in gang.agents))


@wide
def test_hosts_that_are_cordoned_together_give_their_state_to_their_successors(server, processes):
    gang = Gang(processes, 2, "--kind=fsdp2", "--every=1000000", "--stops=by itself")
    gang.hold(1, 3)
    held_after(gang.add(2), 3, 2)
    for agent in gang.add(2).agents[2:]:
        agent.expect("a spare for now", "stderr")
    for host in ("node0", "node1"):
        command(processes, "cordon", "job", host)
    (processes.folder / "hold-1-3").unlink()
    assert gang.restored(2, 2) == gang.last_step(1) == 4
    wait_until(lambda: not slot_bytes(gang.agents[0]) + slot_bytes(gang.agents[1]))
    gang.finish(2)


@pytest.mark.cases(quick=0, long=["lost"])
@pytest.mark.parametrize("state", ["lost", "kept"])
def test_snapshots_go_on_after_a_restart_of_the_server(processes, monkeypatch, state):
    options = ["--state-dir=state"] * (state == "kept")
    server = processes.server(*options)
    monkeypatch.setenv("RDZV_ENDPOINT", server.endpoint)
    gang = Gang(processes, 2, "--every=1").add(2)
    gang.wait_for("did step 5", 1, 2)
    server.end()
    gang.wait_for(f"did step {gang.last_step(1) + 5}", 1, 2)
    processes.server(*options, port=server.port)
    step = gang.last_step(1)
    hangs.watch_status(lambda job: job["snapshots"] and (job["snapshots"]["safe_from_lost_host"] or 0) > step)
    gang.agents[1].signal_tree(signal.SIGKILL)
    assert gang.add().restored(2, 2) > step
    gang.finish(2)


@wide
def test_a_second_launch_under_the_name_begins_afresh(server, processes):
    first = Gang(processes, 1, "--steps=3", "--every=1").add().ending(1)
    second = Gang(processes, 1, "--steps=3", "--every=1").add()
    assert (second.ending(1), second.lines("restored (.*)")[0][3]) == (first, "None")


@long
def test_the_sidecar_keeps_them_for_its_main_container(server, processes, tmp_path):
    (tmp_path / "hold-1-3").touch()
    pod = Pod(processes, 0, "--nnodes=1")
    main = pod.start_main([sys.executable, TRAINER, "--every=1", "--steps=5"], HOME=tmp_path, GLOO_SOCKET_IFNAME="lo")
    os.kill(int(main.expect(f"{LINE}holds after step 3", patience=PATIENCE)[3]), signal.SIGKILL)
    assert re.findall(r"restored (\w+)", main.succeeds(PATIENCE)) == ["None", "3"]


@long
def test_memory_that_the_system_refuses_turns_them_off_with_one_line(server, processes):
    gang = Gang(processes, 2, "--every=1", "--ballast=4", "--steps=9")
    gang.add().add(before=["prlimit", "--fsize=2000000"]).ending(2)
    reason = "on node1, the system refused 4.1 MiB of memory (File too large)"
    assert gang.log.count(f"snapshots are off, so a restart begins at the last checkpoint: {reason}") == 2
    assert f"snapshots are off: {reason}" in command(processes, "status", "job")


@long
def test_by_default_a_costly_snapshot_is_taken_seldom_and_a_cheap_one_at_each_step(server, processes):
    def steps_between(job, *arguments):
        gang, seen = Gang(processes, 1, *arguments, job=job).add(), []

        def note(status):
            step = (status["snapshots"] or {}).get("safe_from_lost_process")
            seen.extend([step] * (step not in (None, *seen)))
            return len(seen) > 5

        hangs.watch_status(note, job)
        gang.agents[0].end()
        return min(later - earlier for earlier, later in pairwise(seen[1:]))

    assert steps_between("cheap", "--pause=0.5") == 1
    assert steps_between("costly", "--pause=0.02", "--ballast=64") > 2


def test_another_user_gets_nothing_from_the_agents_socket(server, processes):
    asks = python("""
        import os, sys
        from rdzv.protocol.messages import VERSION
        import msgpack, socket
        channel = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        channel.connect("\\0" + os.environ["RDZV_SNAPSHOTS"][1:])
        try:
            channel.send(msgpack.packb(["restore", VERSION, 1, 0, b"", None]))
            print(os.getuid(), "is answered:", bool(channel.recv(999)))
        except ConnectionError:
            print(os.getuid(), "is answered: False")
    """)
    with public_folder() as folder:
        answers = [
            processes.plain_agent(f"--job={len(user)}", worker=[*user, *asks], cwd=folder).succeeds()
            for user in ((), WITH_PYTHON)
        ]
    assert answers == ["0 is answered: True\n", "65534 is answered: False\n"]


@long
def test_the_manuals_loop_goes_on_after_a_failure(processes):
    source = f"""
import os, torch
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
schedule, steps, load_checkpoint = torch.optim.lr_scheduler.StepLR(optimizer, 1), 3, lambda: 0
def train_one_step():
    assert (os.environ["RDZV_GENERATION"], step) != ("1", 2)
    print("step", step)
{shown("snapshots.md", "load_checkpoint").text}"""
    agent = processes.plain_agent("--max-restarts=1", worker=[sys.executable, "-c", source])
    assert agent.succeeds() == "step 1\nstep 2\n"
