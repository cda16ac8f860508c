"""What goes wrong around the agent itself does bounded harm."""

import asyncio
import json
import os
import shlex
import signal
import subprocess

import psutil
import pytest

from rendezvous import operations
from rendezvous.agent import record_files
from rendezvous.agent.plan.agent import JoinOptions
from rendezvous.agent.private_files import PrivatePath
from tests.support.processes import BIN, is_gone, python
from tests.support.waiting import join_all_aio, wait_until


def test_a_supervisor_that_was_stopped_still_ends_the_workers(processes):
    agent = processes.plain_agent(worker="echo $PPID $$; exec sleep 600")
    supervisor, worker = (psutil.Process(int(pid)) for pid in agent.expect(r"(\d+) (\d+)\n").groups())
    supervisor.suspend()
    agent.signal(signal.SIGTERM)
    assert (agent.wait(), is_gone(worker)) == (128 + signal.SIGTERM, True)


def test_the_death_of_the_supervisor_spares_the_reader_of_the_agents_output(processes):
    worker = (
        "echo run $TORCHELASTIC_RESTART_COUNT; [ $TORCHELASTIC_RESTART_COUNT = 1 ] || { kill -9 $PPID; sleep 600; }"
    )
    command = shlex.join(map(str, [BIN / "rdzv", "run", "--max-restarts=1", "sh", "-c", worker]))
    shell = processes.start("bash", "-c", f"exec {command} > >(cat) 2> >(setsid cat >&2)")
    assert shell.wait() == 0
    wait_until(lambda: "run 1" in shell.stdout and "generation 2" in shell.stderr)


@pytest.mark.long
def test_restarts_use_up_no_descriptors_or_threads_while_nobody_reads(processes):
    worker = """
        [ $RANK = 0 ] || exec sleep 600
        case $TORCHELASTIC_RESTART_COUNT in
        0) head -c 100000 /dev/zero; echo ;;
        2 | 8) touch at; while [ -e at ]; do sleep 0.02; done ;;
        esac
        echo run $TORCHELASTIC_RESTART_COUNT; exit 1
    """
    command = [BIN / "rdzv", "run", "--prefix", "--nproc-per-node=2", "--max-restarts=8", "sh", "-c", worker]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=processes.folder) as agent:
        used = []
        for _ in range(2):
            wait_until((processes.folder / "at").exists)
            used.append(psutil.Process(agent.pid).num_fds() + psutil.Process(agent.pid).num_threads())
            (processes.folder / "at").unlink()
        output = agent.stdout.read()
    assert used[1] < used[0] + 6  # A generation has four streams.
    assert output.count(b"[0] run ") == 9


@pytest.mark.parametrize(
    "step",
    [
        "rendezvous.agent.workers.output.os.pipe",
        "rendezvous.agent.workers.output.threading.Thread.start",
        "rendezvous.agent.workers.supervisor_client.socket.send_fds",
        "rendezvous.agent.workers.local.MemoryWatch",
        "rendezvous.agent.lifecycle.Monitor",
    ],
    ids=lambda step: step.rpartition(".")[2],
)
@pytest.mark.cases(quick=1)
def test_a_start_that_fails_at_any_step_leaves_nothing_behind(processes, step):
    launcher = python(f"""
        import errno
        from unittest import mock
        from rendezvous.agent.launcher import Launcher
        from rendezvous.cli.main import main

        async def start(self, start=Launcher.start):
            if self.session.group.restarts not in (1, 2, 3):
                return await start(self)
            error = RuntimeError("can't start new thread") if "Thread" in {step!r} else OSError(errno.EMFILE, "no room")
            with mock.patch({step!r}, side_effect=error):
                return await start(self)

        Launcher.start = start
        main()
    """)
    (temporary := processes.folder / "tmp").mkdir()
    worker = """
        case $TORCHELASTIC_RESTART_COUNT in 1 | 2 | 3) exec sleep 600 ;; esac
        echo "$(ls "$TMPDIR" | wc -l) folder"; read -r _; exit 1
    """
    flags = ("run", "--max-restarts=4", "--prefix")
    agent = processes.start(*launcher, *flags, "sh", "-c", worker, env={"TMPDIR": temporary})
    used = []
    for count in (1, 2):
        agent.expect(rf"(?s)(1 folder.*){{{count}}}")
        used.append(psutil.Process(agent.pid).num_fds())
        agent.tell()
    assert (agent.wait(), os.listdir(temporary)) == (1, [])
    assert used[1] < used[0] + 3
    assert agent.stderr.count("failed: the workers could not be started") == 3
    assert "Traceback" not in agent.stderr


def test_a_write_that_fails_leaves_no_draft(tmp_path):
    def pieces():
        yield b"half"
        raise OSError("No space left on device")

    folder = PrivatePath.new_folder("logs", tmp_path)
    with pytest.raises(OSError, match="No space"):
        (folder / "record.json").replace_with(pieces())
    os.close(folder.descriptor)
    assert os.listdir(folder.root) == []


async def test_each_generations_hosts_are_fetched_once_and_the_last_record_is_whole(server, tmp_path, monkeypatch):
    fetched, fetch = [], operations.fetch_hosts
    monkeypatch.setattr(operations, "fetch_hosts", lambda ask, number: fetched.append(number) or fetch(ask, number))
    options = JoinOptions(job="job", command=(), agree_on="-", size=(20, 20))
    folder, files = PrivatePath.new_folder("logs", tmp_path), record_files.RecordFiles(pytest.fail)
    monkeypatch.setattr(record_files, "_SETTLE_SECONDS", 0)

    def host_counts():
        return [len(each["hosts"]) for each in json.loads((folder.root / "record.json").read_text())["generations"]]

    groups = await join_all_aio(20)
    for _ in range(2):
        groups = await asyncio.gather(*(each.rejoin() for each in groups))
        files.write_to(folder, options)
        await files._writing
    assert host_counts() == [20, 16, 16]
    await asyncio.gather(*(each.close() for each in groups))
    await files.finish(record_files.Ending("finished"))
    os.close(folder.descriptor)
    assert (host_counts(), sorted(fetched)) == ([20] * 3, [1, 2, 3])
    assert (folder.root / "record.txt").read_text().count(" (19)") == 3


def test_output_that_a_full_disk_loses_is_told_of_once(processes):
    agent = processes.agent(worker=["seq", "100000"], before=("sh", "-c", 'exec "$@" >/dev/full', "sh"))
    assert (agent.wait(), agent.stderr.count("cannot write to stdout (No space left on device)")) == (1, 1)
