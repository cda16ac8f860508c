"""Launches do not mix: an agent gets a job's outcome only if it belongs to the launch that did the work."""

import pytest

from rdzv.protocol.errors import Conflict, JobClosed, OtherLaunch
from rdzv.protocol.messages import RESTARTS_WITHOUT_LIMIT, Policy


def agent(world, host, size=(1, 3), launch_id=None, command="sum", spare=False, age=0, given=False, **options):
    launch = host, launch_id, command, spare, age, given
    return world.applicant(f"{host}-{len(world.peers)}", size, host=host, launch=launch, **options)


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


def is_refused(peer):
    return type(peer.joining.error) is OtherLaunch


def test_an_agent_that_was_trying_to_join_before_the_end_does_not_run_the_job_again(world):
    finish(world)
    late = agent(world, "a", age=4)
    world.advance(15)
    assert is_refused(late)


def test_a_spare_that_comes_after_the_end_gets_the_outcome(world):
    finish(world)
    assert outcome(agent(world, "b", spare=True, command="another")) == "finished"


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
def test_a_new_host_that_stays_alone_is_refused_and_may_then_start_afresh(world, restarts):
    finish(world)
    if restarts:
        world.restart()
    late = agent(world, "b")
    world.advance(14)
    assert not late.joining.done
    world.advance(1)
    assert is_refused(late)
    again = agent(world, "b")
    world.advance(5)
    assert again.seat.generation == 2


def test_hosts_that_come_after_an_abort_learn_of_it(world):
    for host in "ab":
        agent(world, host, size=4, launch_id="7")
    world.peer().send("abort_job", "wrong data")
    late = [agent(world, host, size=4, launch_id="7") for host in "cd"]
    for each in late:
        assert (outcome(each), each.joining.error.reason) == ("failed", "an operator aborted it: wrong data")


@pytest.mark.parametrize(("host", "launch_id"), [("b", None), ("a", "slurm-7.0")], ids=["no id", "the same host"])
def test_another_command_starts_afresh(world, host, launch_id):
    finish(world, launch_id=launch_id)
    other = agent(world, host, launch_id=launch_id, command="another")
    world.advance(5)
    assert other.seat.generation == 2


@pytest.mark.parametrize("launch_id", [None, "slurm-7.0"])
@pytest.mark.parametrize("hosts", ["a", "ab", "ba"])
def test_the_same_command_on_a_host_that_had_its_part_starts_afresh(world, hosts, launch_id):
    finish(world, "ab", launch_id=launch_id)
    agents = [agent(world, host, launch_id=launch_id) for host in hosts]
    world.advance(5)
    assert [(each.seat.generation, each.seat.size) for each in agents] == [(2, len(hosts))] * len(hosts)


@pytest.mark.parametrize("hosts", ["xa", "xyz"])
def test_a_new_host_joins_when_an_old_one_or_enough_new_ones_come(world, hosts):
    finish(world, "abc")
    agents = []
    for host in hosts:
        world.advance(10)
        agents.append(agent(world, host))
    world.advance(5)
    assert [each.seat.size for each in agents] == [len(hosts)] * len(hosts)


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


def test_late_hosts_that_could_form_the_job_but_not_fill_it_do_not_run_it_again(world):
    finish(world)
    late = [agent(world, host) for host in "bc"]
    world.advance(15)
    assert all(map(is_refused, late))


# While the job runs


@pytest.mark.parametrize("restarts", [False, True])
def test_hosts_that_form_the_job_may_differ_and_a_later_one_needs_a_tie_to_them(world, restarts):
    members = [agent(world, host, size=2, launch_id="7", command=host) for host in "ab"]
    assert ["run 2 different commands" in each.seat.warning for each in members] == [True, True]
    if restarts:
        world.restart()
        for each in members:
            each.connect()
    assert is_refused(agent(world, "c", size=2, command="c"))
    ties = [{"command": "b"}, {"command": "c", "spare": True}, {"command": "c", "launch_id": "7"}]
    spares = [agent(world, f"d{index}", size=2, **tie) for index, tie in enumerate(ties)]
    assert not any(each.joining.done for each in spares)
    for each in members:
        each.close()
    assert [(type(each.joining.error), each.joining.error.failed) for each in spares] == [(JobClosed, False)] * 3


def test_an_edited_command_takes_the_place_of_a_launch_that_was_killed(world):
    agent(world, "a", size=1).disconnect()
    edited = agent(world, "a", size=1, command="edited")
    world.advance(2)
    assert edited.seat.generation == 2


@pytest.mark.parametrize("size", [1, 2])
def test_the_same_launch_made_twice_does_not_take_the_firsts_success(world, size):
    first, second = ([agent(world, f"{word}{index}", size=size) for index in range(size)] for word in "ab")
    for each in first:
        each.close()
    assert all(map(is_refused, second))


def test_spares_alone_begin_no_job(world):
    spares = [agent(world, host, size=2, spare=True) for host in "ab"]
    world.advance(60)
    assert not any(each.joining.done for each in spares)


def test_a_spare_that_comes_early_waits_out_the_last_call(world):
    spare, first = agent(world, "a", size=2, spare=True), agent(world, "b", size=2)
    world.advance(4)
    second = agent(world, "c", size=2)
    assert (spare.joining.done, first.seat.rank, second.seat.rank) == (False, 0, 1)


def test_a_spare_takes_the_seat_of_a_host_that_never_comes(world):
    first, spare = agent(world, "b", size=2, rank=0), agent(world, "a", size=2, spare=True)
    world.advance(5)
    assert (first.seat.rank, spare.seat.rank) == (0, 1)


@pytest.mark.parametrize(
    ("options", "ours", "theirs"),
    [
        ({"max_restarts": RESTARTS_WITHOUT_LIMIT}, "--max-restarts inf", "--max-restarts 0"),
        ({"max_restarts": 0, "policy": Policy(restart_backoff=30)}, "--restart-backoff 30", "--restart-backoff 0"),
        ({"max_restarts": 0, "policy": Policy(bench_hosts=True)}, "no --no-bench", "--no-bench"),
    ],
)
def test_a_host_with_other_restart_rules_is_refused(world, options, ours, theirs):
    agent(world, "a", size=2, max_restarts=0)
    error = agent(world, "b", size=2, **options).joining.error
    assert type(error) is Conflict
    assert str(error).endswith(f"on a joined it with {theirs}")
    assert f"on b joined job 'job' with {ours}, but" in str(error)


# Hosts that go


def test_a_host_that_leaves_does_not_make_a_job_with_no_restarts_start_over(world):
    stayer, leaver = (agent(world, host, size=2, max_restarts=0) for host in "ab")
    leaver.bye("left")
    world.advance(1)
    agent(world, "b", size=2, max_restarts=0)
    error = stayer.rejoin().error
    assert (type(error), error.failed) == (JobClosed, True)
    assert ("--max-restarts is 0" in str(error), error.reason.startswith("host b")) == (True, True)


@pytest.mark.parametrize(
    ("size", "max_restarts", "hosts"),
    [(2, 1, "ab"), ((1, 2), 0, "ab"), (2, 0, "abc")],
    ids=["restarts", "a range", "a spare"],
)
def test_a_job_that_has_asked_for_it_goes_on_after_a_host_has_left(world, size, max_restarts, hosts):
    stayer, leaver, *_ = [agent(world, host, size=size, max_restarts=max_restarts) for host in hosts]
    leaver.bye("left")
    world.advance(1)
    agent(world, "b", size=size, max_restarts=max_restarts)
    stayer.rejoin()
    assert (stayer.seat.generation, stayer.seat.restarts) == (2, 0)


@pytest.mark.parametrize("how", ["killed", "frozen", "killed while the server is away"])
def test_a_host_whose_workers_have_succeeded_stays_finished(world, how):
    saving, finished = (agent(world, host, size=2) for host in "ab")
    finished.close()
    if how == "killed while the server is away":
        world.restart()
        saving.connect()
    elif how == "killed":
        finished.disconnect()
    for _ in range(400):
        world.advance(5)
        saving.ping()
    assert saving.ending is None
    saving.close()
    assert world.core.jobs.by_name["job"].state == "finished"


@pytest.mark.parametrize(("operation", "is_inherited"), [("quit", False), ("bye", True)])
def test_keys_go_with_the_last_agent_that_quits_and_a_launch_that_inherits_some_is_told(world, operation, is_inherited):
    agents = [agent(world, host, size=2) for host in "ab"]
    agents[0].send("set", 0, "lr", b"0.1")
    agents[0].send("set", 0, "rdzv/imports/default", b"")
    for each in agents:
        each.send("quit", "its agent got SIGINT") if operation == "quit" else each.bye("left")
    again = [agent(world, host, size=2) for host in "xy"]
    assert bool(world.core.jobs.by_name["job"].kv.store.values) == is_inherited
    assert ["has 1 key from before this launch" in (each.seat.warning or "") for each in again] == [is_inherited] * 2


@pytest.mark.parametrize("seconds_later", [0, 10], ids=["while it forms", "while it runs"])
def test_launches_that_the_user_has_told_apart_never_mix_but_a_schedulers_steps_may(world, seconds_later):
    agent(world, "a", launch_id="one", given=True)
    world.advance(seconds_later)
    assert is_refused(agent(world, "b", launch_id="two", given=True))
    others = [
        {"launch_id": "one", "given": True},
        {"launch_id": "two", "given": True, "spare": True},
        {"launch_id": "7.1"},
    ]
    assert [agent(world, "c", **options).joining.error for options in others] == [None] * 3
