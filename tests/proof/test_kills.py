"""No acknowledged write lost, no add counted twice, no barrier released early, no healthy member evicted."""

import asyncio

import pytest

from tests.proof.linearizability import NotLinearizable
from tests.proof.load import Load
from tests.support.etcd import Etcd
from tests.support.gangs import GLOO_WORKER, finish, reduced
from tests.support.processes import BIN, ROOT
from tests.support.service import Service

pytestmark = pytest.mark.timeout(600)


def on_a_folder(processes, **options):
    return Service(processes, "--state-dir=state", **options)


def on_etcd(processes):
    return Service(processes, Etcd(processes).flag, "--etcd-lease-seconds=2", servers=2)


async def kill_under_load(service, times, members=8):
    async with Load(service.endpoint, members).running() as load:
        for _ in range(times):
            await load.everyone_progresses()
            await asyncio.to_thread(service.restart)
    print(load.summary())


async def test_3_kills_of_the_server(processes):
    await kill_under_load(on_a_folder(processes), 3)


@pytest.mark.long
@pytest.mark.parametrize("times", [15, pytest.param(100, marks=pytest.mark.wide)])
async def test_many_kills_of_the_server(processes, times):
    await kill_under_load(on_a_folder(processes), times)


@pytest.mark.long
@pytest.mark.parametrize("times", [6, pytest.param(20, marks=pytest.mark.wide)])
async def test_failovers_with_paused_leaders_among_them(processes, times):
    service = on_etcd(processes)
    async with Load(service.endpoint, members=8).running() as load:
        for number in range(times):
            await load.everyone_progresses()
            if number % 5:
                await asyncio.to_thread(service.restart)
                continue
            old = await asyncio.to_thread(service.pause_past_takeover)
            if number % 10:  # the clients must find their own way; otherwise it wakes with their requests in hand
                await load.everyone_progresses()
            await asyncio.to_thread(service.resume, old)
    print(load.summary())


@pytest.mark.long
@pytest.mark.parametrize("bug", ["reply_before_commit", "no_retry_record"])
async def test_a_planted_bug_is_caught(processes, bug):
    command = [BIN / "python", "-m", "tests.proof.planted_bugs", bug]
    service = on_a_folder(processes, command=command, env={"PYTHONPATH": ROOT})
    with pytest.raises(NotLinearizable):  # noqa: PT012
        for _ in range(30):  # a kill must fall between a commit and its reply
            await kill_under_load(service, 3, members=0)


@pytest.mark.long
@pytest.mark.parametrize("make_service", [on_a_folder, on_etcd])
@pytest.mark.cases(long=["on_etcd"])
def test_a_gloo_job_trains_on_without_restarting_a_worker(processes, make_service):
    service = make_service(processes)
    options = ("--job=job", "--nnodes=2", f"--endpoint={service.endpoint}", "--max-restarts=0", "--store=relay")
    agents = [processes.agent(*options, f"--node-rank={rank}", worker=GLOO_WORKER) for rank in range(2)]
    for rank, agent in enumerate(agents):
        reduced(agent, 1, rank, 2)
    service.restart()
    if len(service.servers) > 1:
        service.resume(service.pause_past_takeover())
    assert finish(processes, agents)
    assert [agent.stderr.count("starting rank") for agent in agents] == [1, 1]
