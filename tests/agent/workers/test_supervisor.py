"""One supervisor runs generation after generation, and keeps nothing of an earlier one."""

import asyncio
import os
import select
import signal
import socket

import psutil
import pytest

from rendezvous.agent.workers.supervisor import DESCRIPTORS_PER_MESSAGE
from rendezvous.agent.workers.supervisor_client import SupervisorClient, WorkerSpec
from tests.support.gangs import RDZV_ON_A_SLOW_DISK
from tests.support.processes import is_gone
from tests.support.waiting import PATIENCE, parked, until, wait_until

# It leaves a daemon and a child that ignores TERM, and fails when it is told to.
LEAVES_PROCESSES = """
    (setsid sleep 600 &)
    (trap '' TERM; exec sleep 600) &
    echo "generation $RDZV_GENERATION: pid $$, parent $PPID"
    until [ -e "exit$RDZV_GENERATION" ]; do sleep 0.01; done
    exit "$(cat "exit$RDZV_GENERATION")"
"""


def worker_and_parent(agent, generation):
    pids = agent.expect(rf"\[0\] generation {generation}: pid (\d+), parent (\d+)\n").groups()
    return [psutil.Process(int(pid)) for pid in pids]


def sleepers(supervisor):
    def find():
        try:
            return [each for each in supervisor.children(recursive=True) if each.cmdline() == ["sleep", "600"]]
        except psutil.NoSuchProcess:
            return []

    return wait_until(lambda: len(found := find()) == 2 and found)


def end_generation(processes, generation, code):
    (processes.folder / "code").write_text(str(code))
    (processes.folder / "code").rename(processes.folder / f"exit{generation}")


def descriptors(process):
    return sorted(os.listdir(f"/proc/{process.pid}/fd"))


@pytest.mark.parametrize("options", [(), ("--mpi", "--store", "relay")], ids=["plain", "with bridges"])
def test_one_supervisor_runs_every_generation_and_nothing_is_left_of_the_last(server, processes, options):
    agent = processes.agent(
        "--job", "job", "--stop-timeout", 0.1, "--max-restarts", 2, *options, worker=LEAVES_PROCESSES
    )
    supervisors, earlier, counts = set(), [], None
    for generation in (1, 2, 3):
        worker, supervisor = worker_and_parent(agent, generation)
        supervisors.add(supervisor)
        assert all(map(is_gone, earlier))
        earlier = [worker, *sleepers(supervisor)]
        # stdin, stdout, stderr and the two ends of the pipe on which signals wake it
        wait_until(lambda supervisor=supervisor: len(descriptors(supervisor)) == 5)
        # A program that has just started has its libraries open for an instant.
        wait_until(lambda sleeper=earlier[1]: len(descriptors(sleeper)) == 3 + ("--mpi" in options))
        counts = counts or len(descriptors(agent))
        wait_until(lambda counts=counts: len(descriptors(agent)) <= counts)
        end_generation(processes, generation, 7)
    assert agent.wait() == 1
    assert (len(supervisors), all(map(is_gone, [*supervisors, *earlier]))) == (1, True)
    assert agent.stderr.count("ended: ") == 3


def test_a_killed_supervisor_is_replaced_once_its_processes_are_gone(processes):
    agent = processes.agent("--stop-timeout", 0.1, worker=LEAVES_PROCESSES)
    worker, first = worker_and_parent(agent, 1)
    family = [worker, *sleepers(first)]
    first.kill()
    _, second = worker_and_parent(agent, 2)
    assert (second != first, all(map(is_gone, family))) == (True, True)
    assert f"(pid {first.pid}) ended with code -9" in agent.stderr
    end_generation(processes, 2, 0)
    agent.succeeds()


def test_a_supervisor_that_is_killed_before_the_start_spends_no_restart(server, processes):
    options = ("--job", "job", "--nnodes", 2, "--max-restarts", 0)
    early = processes.agent(*options, worker="true")
    wait_until(lambda: parked(server) == 1)
    _, supervisor = early.tree()
    supervisor.kill()
    wait_until(lambda: not supervisor.is_running())
    assert (processes.agent(*options, worker="true").wait(), early.wait()) == (0, 0)


def test_the_supervisor_of_a_waiting_agent_ends_when_that_is_killed(server, processes):
    agent = processes.agent("--job", "job", "--nnodes", 2, worker="true")
    wait_until(lambda: parked(server) == 1)
    _, supervisor = agent.tree()
    agent.signal(signal.SIGKILL)
    assert wait_until(lambda: is_gone(supervisor))


def test_the_workers_files_are_removed_when_the_agent_is_killed(processes):
    agent = processes.agent(worker='touch "$RDZV_PROBE_FILE"; echo "$RDZV_PROBE_FILE"; exec sleep 600')
    file = agent.expect(r"\] (.+)\n")[1]
    assert os.path.exists(file)
    agent.signal(signal.SIGKILL)
    assert wait_until(lambda: not os.path.exists(file))


def test_the_workers_folder_is_removed_when_the_agent_is_killed_just_before_their_start(processes):
    agent = processes.start(*RDZV_ON_A_SLOW_DISK, "run", "--", "true", env={"TMPDIR": processes.folder})
    agent.expect("waiting for the disk")
    (folder,) = processes.folder.glob("rdzv-*")
    agent.signal(signal.SIGKILL)
    assert wait_until(lambda: not folder.exists())


class Generation:
    """Shell workers under a client in this process."""

    def __init__(self, client):
        self._client, self.messages = client, []

    async def start(self, script, count=1, environment=None):
        pipes = [os.pipe() for _ in range(count)]
        self._readers = [reader for reader, _ in pipes]
        with open(os.devnull, "r+b") as null:
            streams = [null.fileno()] * 3
            specs = [
                WorkerSpec(["bash", "-c", script], {"SLOT": str(slot)}, None, streams, {"OUT": pipes[slot][1]})
                for slot in range(count)
            ]
            try:
                shared = dict(os.environ) | (environment or {})
                await self._client.start(shared, specs, self.messages.append)
            finally:
                for _, writer in pipes:
                    os.close(writer)
        return self

    async def outputs(self):
        """Each pipe ends only when no process holds it, the supervisor included."""

        def read(descriptor):
            with open(descriptor) as pipe:
                return pipe.read()

        return [await asyncio.wait_for(asyncio.to_thread(read, each), PATIENCE) for each in self._readers]

    async def stop(self):
        self._client.stop(signal.SIGTERM, PATIENCE)
        await self._client.wait_stopped()


@pytest.fixture
async def client(monkeypatch):
    monkeypatch.setattr("rendezvous.agent.workers.supervisor.adopt_orphans", lambda: None)  # It would outlast the test.
    client = SupervisorClient()
    yield client
    await client.close()


async def test_messages_that_come_too_late_for_a_generation_do_not_reach_the_next(client):
    first = await Generation(client).start("exit 3")
    await until(lambda: ["exited", 0, 3] in first.messages)
    client.stop(signal.SIGTERM, PATIENCE)
    wait_until(lambda: client._socket in select.select([client._socket], [], [], 0)[0])  # `stopped` is not yet read.
    client.stop(signal.SIGKILL, 0)
    client.forward(signal.SIGUSR1)
    await client.wait_stopped()

    second = await Generation(client).start("trap 'exit 5' TERM; exec {OUT}>&-; while :; do sleep 0.01; done")
    assert await second.outputs() == [""]
    await second.stop()
    assert ([each[0] for each in first.messages], second.messages[1:]) == (["started", "exited"], [["exited", 0, 5]])
    await first.outputs()


async def test_each_of_many_workers_gets_its_own_descriptors_beside_a_large_environment(client):
    count = DESCRIPTORS_PER_MESSAGE // 4 + 1
    large = {f"LARGE{index}": "x" * 100_000 for index in range(5)}
    for _ in range(2):
        generation = await Generation(client).start('echo "$SLOT ${#LARGE4}" >&"$OUT"', count, large)
        assert await generation.outputs() == [f"{slot} 100000\n" for slot in range(count)]
        await generation.stop()


async def test_descriptors_of_a_start_that_failed_do_not_go_to_the_next_generation(client, monkeypatch):
    send_fds = socket.send_fds

    def fail_after_sending(*arguments):
        send_fds(*arguments)
        raise OSError("too many references")

    failed = Generation(client)
    with monkeypatch.context() as patch:
        patch.setattr(socket, "send_fds", fail_after_sending)
        with pytest.raises(OSError, match="too many references"):
            await failed.start("echo first >&$OUT")
    second = await Generation(client).start("echo second >&$OUT")
    assert (await failed.outputs(), await second.outputs(), failed.messages) == ([""], ["second\n"], [])
    await second.stop()
