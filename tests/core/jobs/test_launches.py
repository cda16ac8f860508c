"""An agent that is late for its launch gets the outcome, and a command that is run again starts the job afresh."""

import pytest

from rdzv.protocol.errors import JobClosed


def agent(world, host, size=(1, 3), launch_id=None, command="sum", age=0):
    return world.applicant(f"{host}-{len(world.peers)}", size, launch=(host, launch_id, command, age))


def finish(world, hosts="a", **options):
    agents = [agent(world, host, **options) for host in hosts]
    world.advance(5)
    for each in agents:
        each.close()
    for each in agents:
        each.bye()
    world.advance(3)


def outcome(peer):
    assert type(peer.joining.error) is JobClosed
    assert "came too late" in str(peer.joining.error)
    return "failed" if peer.joining.error.failed else "finished"


def test_an_agent_that_was_trying_to_join_before_the_end_is_late(world):
    finish(world)
    assert outcome(agent(world, "a", age=4)) == "finished"


@pytest.mark.parametrize("restarts", [False, True])
def test_an_agent_with_the_launchs_id_is_late_and_one_with_another_is_not(world, restarts):
    finish(world, launch_id="slurm-7.0")
    if restarts:
        world.restart()
    assert outcome(agent(world, "b", launch_id="slurm-7.0")) == "finished"
    newcomer = agent(world, "c", launch_id="slurm-8.0", age=100)
    world.advance(5)
    assert newcomer.seat.generation == 2


@pytest.mark.parametrize("restarts", [False, True])
def test_a_new_host_that_stays_alone_is_late_and_may_then_start_afresh(world, restarts):
    finish(world)
    if restarts:
        world.restart()
    late = agent(world, "b")
    world.advance(14)
    assert not late.joining.done
    world.advance(1)
    assert outcome(late) == "finished"
    again = agent(world, "b")
    world.advance(5)
    assert again.seat.generation == 2


def test_hosts_that_come_after_an_abort_learn_of_it(world):
    for host in "ab":
        agent(world, host, size=4)
    world.peer().send("abort_job", "wrong data")
    late = [agent(world, host, size=4) for host in "cd"]
    world.advance(15)
    for each in late:
        assert (outcome(each), each.joining.error.reason) == ("failed", "an operator aborted it: wrong data")


def test_another_command_never_gets_the_outcome(world):
    finish(world, launch_id="slurm-7.0")
    other = agent(world, "b", launch_id="slurm-7.0", command="another", age=100)
    world.advance(5)
    assert other.seat.generation == 2


@pytest.mark.parametrize("launch_id", [None, "slurm-7.0"])
@pytest.mark.parametrize("hosts", ["a", "ab", "ba"])
def test_the_same_command_on_a_host_that_had_its_part_starts_afresh(world, hosts, launch_id):
    finish(world, "ab", launch_id=launch_id)
    agents = [agent(world, host, launch_id=launch_id) for host in hosts]
    world.advance(5)
    assert [(each.seat.generation, each.seat.size) for each in agents] == [(2, len(hosts))] * len(hosts)


@pytest.mark.parametrize("hosts", ["xa", "xy"])
def test_a_new_host_joins_when_an_old_one_or_enough_new_ones_come(world, hosts):
    finish(world, "abc")
    agents = []
    for host in hosts:
        world.advance(10)
        agents.append(agent(world, host))
    world.advance(5)
    assert [each.seat.size for each in agents] == [2, 2]


@pytest.mark.parametrize("how", ["another command", "much later", "a plain join", "nobody closed it"])
def test_a_new_host_starts_afresh(world, how):
    if how == "nobody closed it":
        first = agent(world, "a")
        world.advance(5)
        first.bye()
    else:
        finish(world)
    world.peer()  # keeps the job known
    world.advance(600 if how == "much later" else 0)
    if how == "a plain join":
        newcomer = world.applicant("b", (1, 3))
    else:
        newcomer = agent(world, "b", command="another" if how == "another command" else "sum")
    world.advance(5)
    assert newcomer.seat.generation == 2
