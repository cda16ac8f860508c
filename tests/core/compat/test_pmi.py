import ast

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rdzv
from rdzv.protocol import pmi
from rendezvous.core.compat.pmi import process_mapping
from tests.support.world import World

INIT = b"cmd=init pmi_version=1 pmi_subversion=1 "
BARRIER, OUT = b"cmd=barrier_in", b"cmd=barrier_out\n"


class Worker:
    """Speaks through a session of its own, as a bridge does."""

    def __init__(self, world, generation, rank):
        self.peer, self.generation, self.rank, self.turn = world.peer(), generation, rank, 0

    def say(self, line):
        self.turn += 1
        return self.peer.send("pmi", self.generation, self.rank, self.turn, line)


@pytest.fixture
def agents(world):
    return world.group(2, slots=2)


@pytest.fixture
def workers(world, agents):
    return [Worker(world, 1, rank) for rank in range(4)]


def cause(world, agents):
    world.advance(1)
    return agents[0].ending.rank, agents[0].ending.reason


def test_values_are_shared_and_a_get_never_waits(agents, workers):
    assert workers[0].say(b"cmd=put kvsname=x key=k value=a=b\xff").result == b"cmd=put_result rc=0 msg=success\n"
    assert workers[3].say(b"cmd=get kvsname=x key=k ").result == b"cmd=get_result rc=0 msg=success value=a=b\xff\n"
    assert b"rc=-1" in workers[3].say(b"cmd=get kvsname=x key=other").result
    assert b"rc=-1" in workers[3].say(b"cmd=lookup_name service=x").result
    assert agents[0].on_group("keys", "").result == []


def test_each_generation_of_each_server_has_a_name_of_its_own(world, agents, workers):
    names = {worker.say(b"cmd=get_my_kvsname").result for worker in workers}
    assert len(names) == 1
    for agent in agents:
        agent.rejoin()
    world.advance(1)
    names.add(Worker(world, 2, 0).say(b"cmd=get_my_kvsname").result)
    elsewhere = World()
    elsewhere.peer()  # sessions are numbered here, not random
    elsewhere.group(1)
    names.add(Worker(elsewhere, 1, 0).say(b"cmd=get_my_kvsname").result)
    assert len(names) == 3
    assert isinstance(workers[0].say(b"cmd=get_appnum").error, rdzv.GroupFailed)


def test_an_arrival_counts_once_through_retries_and_restarts(world, workers):
    for _ in range(2):
        early = [worker.say(BARRIER) for worker in workers[:3]]
        workers[0].peer.connect()
        world.restart()
        assert early[0].cancel().error.missing == [3]
        early[0].retry()
        assert not any(each.done for each in early)
        workers[1].peer.disconnect()
        assert workers[3].say(BARRIER).result == OUT
        workers[1].peer.connect()
        assert [each.result for each in early] == [OUT] * 3


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ([b"cmd=abort exitcode=7 message=it is over"], "called MPI_Abort with code 7"),
        ([INIT, pmi.EXITED], "exited without calling MPI_Finalize"),
        ([b"cmd=init pmi_version=2"], "asked for PMI version '2', and rdzv speaks version 1"),
        ([b"mcmd=spawn"], "called MPI_Comm_spawn, and rdzv starts no processes for MPI"),
        ([b"cmd=put value=secret"], "sent a PMI request that rdzv cannot serve: 'put'"),
    ],
)
def test_what_fails_the_generation(world, agents, workers, lines, reason):
    waiting = workers[0].say(BARRIER)
    for line in lines:
        workers[2].say(line)
    assert cause(world, agents) == (1, f"rank 2 {reason}")
    assert waiting.error.reason == f"rank 2 {reason}"


@pytest.mark.parametrize("order", [1, -1])
def test_a_worker_may_skip_mpi_only_if_all_do(world, agents, workers, order):
    for worker, line in [(workers[3], pmi.EXITED), (workers[0], INIT)][::order]:
        world.advance(1)
        assert agents[0].ending is None
        worker.say(line)
    assert cause(world, agents) == (1, "rank 3 exited without calling MPI_Init, in which the others wait")


def test_an_abort_explains_its_own_death_but_not_anothers(world):
    for job, dying, kind in (("own", 1, "aborted"), ("other", 0, "died")):
        peers = world.group(3, job=job)
        world.peer(job).send("pmi", 1, 1, 0, b"cmd=abort exitcode=1")
        peers[dying].disconnect()
        world.advance(2)
        assert (peers[2].ending.rank, peers[2].ending.kind) == (dying, kind)


def test_a_stranger_to_the_job_or_generation_is_refused(world, workers):
    for peer, generation, rank in ((world.peer("other"), 1, 0), (world.peer(), 2, 0), (world.peer(), 1, 4)):
        assert isinstance(peer.send("pmi", generation, rank, 0, INIT).error, rdzv.InvalidRequest)


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(1, 3)), min_size=1))
def test_the_process_mapping_puts_each_rank_on_its_host(members):
    hosts = [host for host, slots in members for _ in range(slots)]
    blocks = ast.literal_eval(process_mapping(members).replace("(vector,", "(").replace("))", "),)"))
    nodes = [node for first, count, ranks in blocks for node in range(first, first + count) for _ in range(ranks)]
    assert nodes == [list(dict.fromkeys(hosts)).index(host) for host in hosts]


def test_the_process_mapping_of_alike_hosts_is_one_block():
    assert process_mapping((f"node{index}", 8) for index in range(4000)) == "(vector,(0,4000,8))"
