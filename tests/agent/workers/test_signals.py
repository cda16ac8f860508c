"""Which of a worker's processes gets a signal, and that none of them is left."""

import signal
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.agent.scripts import scripts
from tests.support.processes import is_gone, python
from tests.support.waiting import wait_until

# A child that ignores TERM, a stopped one, and a daemon that has left the worker's session and lost its parent.
UNRULY = """
    (trap '' TERM; exec sleep 600) &
    sh -c 'kill -STOP $$' &
    (setsid env -i sleep 600 &)
    echo ready $$
    wait
"""


def unruly_processes(agent):
    agent.expect("ready")
    wait_until(lambda: [process.name() for process in agent.tree()].count("sleep") == 2)
    wait_until(lambda: psutil.STATUS_STOPPED in [process.status() for process in agent.tree()])
    return agent.tree()[1:]


@pytest.mark.parametrize("fault", ["worker fails", "agent killed", "supervisor killed"])
def test_no_process_of_a_worker_is_left(processes, fault):
    agent = processes.agent("--max-restarts", 0, "--stop-timeout", 0.5, worker=UNRULY)
    supervisor, *_ = tree = unruly_processes(agent)
    worker = psutil.Process(int(agent.expect(r"ready (\d+)")[1]))
    {"worker fails": worker, "agent killed": agent.process, "supervisor killed": supervisor}[fault].kill()
    assert agent.wait() == (-signal.SIGKILL if fault == "agent killed" else 1)
    assert wait_until(lambda: all(map(is_gone, tree)), patience=60 if fault == "agent killed" else 0)


def test_a_worker_dies_even_with_both_its_agent_and_its_supervisor(processes):
    agent = processes.agent(worker="echo $$; exec sleep 600")
    worker = psutil.Process(int(agent.expect(r"\] (\d+)\n")[1]))
    supervisor = worker.parent()
    supervisor.suspend()
    agent.signal(signal.SIGKILL)
    supervisor.kill()
    assert wait_until(lambda: is_gone(worker))


@pytest.mark.parametrize("manner", ["the whole host", "workers first", "twice"])
def test_a_host_that_is_stopped_has_left_and_spends_no_restart(server, processes, manner):
    options = ("--job", "job", "--nnodes", "1:2", "--max-restarts", 0, "--last-call", 600)
    leaver, stayer = (processes.agent(*options, worker="echo; [ $WORLD_SIZE = 1 ] || exec sleep 600") for _ in range(2))
    leaver.expect(r"\] ")
    tree = leaver.tree()
    for process in {"the whole host": tree, "workers first": tree[::-1], "twice": tree[:1]}[manner]:
        with suppress(psutil.NoSuchProcess):  # A shell ends by itself once its command has.
            process.terminate()
    if manner == "twice":
        leaver.expect("passing it to the workers", "stderr")
        leaver.signal(signal.SIGTERM)
    assert (stayer.wait(), "left: its agent got SIGTERM" in stayer.stderr) == (0, True)


def test_what_a_failed_worker_left_running_is_ended(processes):
    agent = processes.plain_agent(worker="(setsid sleep 600 & echo $!); exit 1")
    assert (agent.wait(), psutil.pid_exists(int(agent.stdout))) == (1, False)


def test_a_stopped_worker_is_woken_to_take_its_term(processes):
    agent = processes.agent(
        "--stop-timeout", "inf", worker="trap 'echo saved; exit' TERM; echo $$; kill -STOP $$; sleep 9"
    )
    worker = psutil.Process(int(agent.expect(r"\] (\d+)\n")[1]))
    wait_until(lambda: worker.status() == psutil.STATUS_STOPPED)
    agent.signal(signal.SIGTERM)
    assert (agent.wait(), "saved" in agent.stdout) == (143, True)


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP"])
@pytest.mark.cases(quick=1)
def test_signals_are_forwarded_and_only_a_second_ctrl_c_kills(processes, name):
    worker = python("""
        import signal, time
        for name in ("SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1"):
            signal.signal(signal.Signals[name], lambda number, _: print(signal.Signals(number).name))
        print("ready")
        time.sleep(600)
    """)
    number = signal.Signals[f"SIG{name}"]
    agent = processes.agent(
        "--stop-timeout",
        "inf",
        worker=worker,
        preexec_fn=lambda: [signal.signal(n, signal.SIG_DFL) for n in (number, signal.SIGINT)],
    )
    agent.expect("ready")
    for each in (signal.SIGUSR1, number):
        agent.signal(each)
        agent.expect(each.name)
    if name != "INT":
        wait_until(lambda: agent.signal(number) or "still have their time to stop" in agent.stderr)
        assert "killing" not in agent.stderr
    wait_until(lambda: agent.signal(signal.SIGINT) or "killing what is still running" in agent.stderr)
    assert (agent.wait(), "Traceback" in agent.stderr) == (128 + number, False)


def test_a_duplicate_or_another_signal_does_not_cut_the_time_short(processes):
    """pocket-tts#277"""
    worker = python("""
        import signal, time
        signal.signal(signal.SIGTERM, lambda *_: (print("saving"), input(), print("saved"), exit()))
        print("ready")
        time.sleep(600)
    """)
    agent = processes.agent("--stop-timeout", "inf", worker=worker)
    agent.expect("ready")
    agent.signal(signal.SIGTERM)
    agent.expect("got SIGTERM: passing it", "stderr")
    agent.signal(signal.SIGHUP)
    agent.signal(signal.SIGTERM)
    agent.expect("got SIGTERM again", "stderr")
    agent.tell()
    assert (agent.wait(), agent.stdout) == (143, "[0] ready\n[0] saving\n[0] saved\n")


@pytest.mark.parametrize("script", scripts("TERM"))
@pytest.mark.cases(quick=4)
def test_a_program_gets_term_once_and_its_helpers_end_after_it(processes, script):
    agent = processes.agent("--stop-timeout", "inf", worker=script)
    agent.expect("ready")
    tree = agent.tree()
    agent.signal(signal.SIGTERM)
    assert (agent.wait(), agent.stdout.splitlines()[1:]) == (143, ["[0] saved after SIGTERM with its helper"])
    assert all(map(is_gone, tree))


@pytest.mark.parametrize("script", scripts("USR1"))
@pytest.mark.cases(quick=3)
def test_usr1_reaches_the_program_once_and_kills_no_script(processes, script):
    agent = processes.agent("--max-restarts", 0, worker=script)
    agent.expect("ready")
    agent.signal(signal.SIGUSR1)
    assert agent.succeeds().splitlines()[1:] == ["[0] saved after SIGUSR1 with its helper"]


def test_a_signal_that_nothing_in_a_script_handles_is_not_dropped_in_silence(processes):
    agent = processes.agent("--max-restarts", 0, worker="echo ready; read go")
    agent.expect("ready")
    agent.signal(signal.SIGUSR2)
    agent.expect("nothing handles SIGUSR2", "stderr")
    agent.tell()
    agent.succeeds()


def test_the_children_of_a_launcher_that_passes_nothing_on_get_their_turn(processes):
    child = "trap 'sleep 0.2; echo saved; exit' TERM; echo ready; sleep 600 & wait"
    launcher = python(f"import subprocess; subprocess.run(['sh', '-c', {child!r}], start_new_session=True)")
    agent = processes.agent("--stop-timeout", "inf", worker=launcher)
    agent.expect("ready")
    wait_until(lambda: "sleep" in [process.name() for process in agent.tree()])
    agent.signal(signal.SIGTERM)
    assert (agent.wait(), agent.stdout) == (143, "[0] ready\n[0] saved\n")


@pytest.mark.long
def test_a_worker_can_fetch_one_more_batch_and_save(processes):
    """KempnerForge#177"""
    worker = python("""
        import signal, torch
        batches, stop = iter(torch.utils.data.DataLoader(range(10**6), num_workers=2)), []
        signal.signal(signal.SIGTERM, lambda *_: stop.append(True))
        next(batches), next(batches), print("ready")
        while not stop:
            next(batches)
        print("saved", len([next(batches) for _ in range(100)]))
    """)
    agent = processes.agent("--stop-timeout", "inf", worker=worker)
    agent.expect("ready")
    agent.signal(signal.SIGTERM)
    assert (agent.wait(), agent.stdout) == (143, "[0] ready\n[0] saved 100\n")


@pytest.mark.long
@pytest.mark.parametrize("on_term", ["SIG_DFL", "SIG_IGN"])
def test_no_shared_memory_is_left_after_a_restart(processes, on_term):
    """plato#241"""
    worker = python(f"""
        import os, signal, time
        if os.environ["RDZV_GENERATION"] == "1" and os.environ["RANK"] == "1":
            while not os.path.exists("fail"):
                time.sleep(0.01)
            os._exit(1)
        if os.environ["RDZV_GENERATION"] == "1":
            import torch
            torch.multiprocessing.set_sharing_strategy("file_system")
            batches = iter(torch.utils.data.DataLoader(range(100), num_workers=1))
            kept = [next(batches), torch.ones(8).share_memory_()]
            signal.signal(signal.SIGTERM, signal.{on_term})
            print("ready")
            time.sleep(600)
    """)
    agent = processes.agent("--nproc-per-node", 2, "--stop-timeout", 1, worker=worker)
    agent.expect("ready")
    tree = agent.tree()

    def files():
        return [file for process in tree for file in Path("/dev/shm").glob(f"torch_{process.pid}_*")]

    assert files()
    (processes.folder / "fail").touch()
    agent.succeeds()
    assert (files(), all(map(is_gone, tree))) == ([], True)
