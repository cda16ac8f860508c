"""Changes of membership. Each test names the report that it comes from."""

import asyncio
import signal

import pytest

import rdzv
import rdzv.aio
from tests.support.waiting import join_all_aio, parked, until

LONG = 600  # past the test's own timeout: whatever waits for this never ends


def rejoin_all(groups):
    return asyncio.gather(*(group.rejoin() for group in groups))


def close_all(groups):
    return asyncio.gather(*(group.close() for group in groups))


async def test_survivors_of_rank_0s_node_form_the_next_generation(server, processes):
    """dlrover#450"""
    head = processes.python("import rdzv; rdzv.join('job', size=(2, 3), name='a', last_call=600); input()")
    survivors = await join_all_aio(2, size=(2, 3), last_call=LONG)
    head.signal(signal.SIGKILL)
    with pytest.raises(rdzv.GroupFailed, match=r"rank 0 .* died"):
        await survivors[0].barrier()
    following = await rejoin_all(survivors)
    assert [(group.rank, group.size) for group in following] == [(0, 2), (1, 2)]
    assert following[0].master_port == following[1].master_port != survivors[0].master_port
    await close_all(following)


async def test_requested_ranks_are_honoured_a_duplicate_is_refused_and_a_newcomer_fills_the_hole(server):
    """pytorch#150660"""

    def join(name, rank):
        return asyncio.ensure_future(rdzv.aio.join("job", size=4, name=name, rank=rank))

    joining = [join("a", 2), join("b", 0), join("c", 3)]
    await until(lambda: parked(server) == 3)
    with pytest.raises(rdzv.Conflict, match=r"'twice' on .* asked for rank 0, held by 'b'"):
        await join("twice", 0)
    a, b, c, d = await asyncio.gather(*joining, join("d", 1))
    assert [group.rank for group in (a, b, c, d)] == [2, 0, 3, 1]
    with pytest.raises(rdzv.Conflict, match="held by 'c'"):
        await join("twice", 3)
    await a.leave()
    following = await asyncio.gather(join("newcomer", None), b.rejoin(), c.rejoin(), d.rejoin())
    assert [group.rank for group in following] == [2, 0, 3, 1]
    await close_all(following)


@pytest.mark.long
def test_four_agents_stay_active_and_one_parked_for_100_generations(server, processes):
    """nvidia-resiliency-ext#348"""
    worker = """
        echo $RANK/$WORLD_SIZE
        [ $RDZV_GENERATION = 100 ] && exit 0
        [ $RANK = $((RDZV_GENERATION % 4)) ] && exit 1
        exec sleep 600
    """
    options = ("--job", "job", "--nnodes", 4, "--max-restarts", 99, "--join-timeout", 30)
    gate = "while [ ! -e go ]; do sleep 0.01; done;"
    active = [processes.agent(*options, "--host", f"h{rank}", worker=gate + worker) for rank in range(4)]
    active[0].expect("generation 1 ", "stderr")
    spare = processes.agent(*options, "--spare", "--host", "a-spare-that-sorts-first", worker=worker)
    spare.expect("a spare for now", "stderr")
    (processes.folder / "go").touch()
    for rank, agent in enumerate(active):
        assert set(agent.succeeds(150).splitlines()) == {f"[{rank}] {rank}/4"}
        assert agent.stderr.count(f"(node rank {rank} of 4)") == 100
    assert spare.succeeds() == ""


@pytest.mark.long
def test_two_newcomers_make_one_generation_and_a_shrink_has_no_last_call(server, processes):
    """dlrover#1534"""

    def start(host, last_call=LONG):
        options = ("--job", "job", "--nnodes", "3:6", "--max-restarts", 0, "--last-call", last_call, "--host", host)
        return processes.agent(*options, worker="echo $RDZV_GENERATION:$WORLD_SIZE; exec sleep 600")

    agents = [start(f"h{index}") for index in range(6)]
    agents[0].expect("1:6")
    for leaver in (agents.pop(), agents.pop()):
        leaver.signal(signal.SIGTERM)
        leaver.wait()
    generation = int(agents[0].expect(r"(\d+):4$")[1])

    first = start("h6")
    first.expect("a spare for now", "stderr")
    agents += [first, start("h7")]
    for agent in agents:
        agent.expect(f"] {generation + 1}:6$")
    agents.pop(1).signal(signal.SIGTERM)
    for agent in agents:
        agent.expect(f"] {generation + 2}:5$")


async def test_members_that_rejoin_for_the_first_newcomer_still_wait_for_the_second(server):
    """dlrover#1534, with no agent to hold the rejoin back"""
    options = {"size": (3, 6), "last_call": LONG}
    *running, gone, gone_too = await join_all_aio(6, **options)
    await asyncio.gather(gone.leave(), gone_too.leave())
    running = await rejoin_all(running)
    first = asyncio.ensure_future(rdzv.aio.join("job", **options))
    await until(lambda: running[0].waiting == 1)
    rejoining = rejoin_all(running)
    with pytest.raises(rdzv.GroupFailed):
        await running[0].store.get("the generation's end")
    await until(lambda: parked(server) == 5)
    groups = [await rdzv.aio.join("job", **options), await first, *await rejoining]
    assert {(group.generation, group.size) for group in groups} == {(3, 6)}
    await close_all(groups)


async def test_all_see_the_same_record_of_who_stayed_and_who_is_new(server):
    """horovod#3494"""
    a, b, c = await join_all_aio(3, size=(3, 4), last_call=0)
    await b.leave()
    rejoining = rejoin_all([a, c])
    await until(lambda: parked(server) == 2)
    groups = [await rdzv.aio.join("job", size=(3, 4), name="later"), *await rejoining]
    for group in groups:
        assert [(m.name, m.stayed) for m in await group.members()] == [("m0", True), ("later", False), ("m2", True)]
    await close_all(groups)


async def test_the_first_wave_of_rejoiners_cannot_seal_alone(server):
    """torchft#71"""
    groups = await join_all_aio(10, size=(2, 10), last_call=0.5)
    first_wave = rejoin_all(groups[:5])
    with pytest.raises(rdzv.GroupFailed):
        await groups[9].barrier()
    assert not (await asyncio.wait([first_wave], timeout=1))[0]  # twice the last call
    following = [*await rejoin_all(groups[5:]), *await first_wave]
    assert {(group.generation, group.size) for group in following} == {(2, 10)}
    await close_all(following)


def test_sigterm_to_one_agent_lets_two_carry_on_and_a_replacement_join(server, processes):
    """pytorch#67742"""

    def start():
        options = ("--job", "job", "--nnodes", "2:3", "--max-restarts", 0, "--last-call", LONG)
        worker = "echo $RDZV_GENERATION:$WORLD_SIZE; [ $RDZV_GENERATION = 3 ] || exec sleep 600"
        return processes.agent(*options, worker=worker)

    leaver, *others = [start() for _ in range(3)]
    leaver.expect("1:3")
    leaver.signal(signal.SIGTERM)
    assert leaver.wait() == 128 + signal.SIGTERM
    for agent in others:
        agent.expect("2:2")
        assert "left: its agent got SIGTERM" in agent.stderr
    assert all(agent.succeeds().endswith("3:3\n") for agent in [start(), *others])


async def test_a_new_generation_waits_for_its_own_value_of_a_key(server):
    """pytorch#135712"""
    groups = await join_all_aio(2)
    await groups[0].store.set("id", "old")
    writer, reader = await rejoin_all(groups)
    reading = asyncio.ensure_future(reader.store.get("id"))
    await until(lambda: parked(server) == 1)
    with pytest.raises(rdzv.GroupFailed):
        await groups[0].store.set("id", "stale")
    await writer.store.set("id", "new")
    assert await reading == b"new"
    await close_all([writer, reader])
