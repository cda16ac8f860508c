import argparse
import asyncio
import dataclasses
import inspect
import socket

import pytest

import rdzv
import rdzv.aio
from tests.support.waiting import join_all_aio, parked, peek, until


@dataclasses.dataclass
class Config:
    rate: float


def each(groups, call):
    return asyncio.gather(*map(call, groups), return_exceptions=True)


async def test_a_group_knows_its_place(client):
    shapes = [("a", "h10", 4, "trainer"), ("b", "h9", 1, "reader"), ("c", "h9", 2, "trainer")]
    a, b, c = await asyncio.gather(
        *(client.join(size=3, name=name, host=host, slots=slots, role=role) for name, host, slots, role in shapes)
    )
    assert [(g.rank, g.local_rank, g.local_size, g.node_rank) for g in (b, c, a)] == [
        (0, 0, 2, 0),
        (1, 1, 2, 0),
        (2, 0, 1, 1),
    ]
    assert (a.size, a.generation, a.waiting, a.master_addr) == (3, 1, 0, "127.0.0.1")
    assert (a.worker_ranks, a.world_size, a.role_worker_ranks, a.role_world_size) == (range(3, 7), 7, range(2, 6), 6)
    assert c.env(1) == {
        "RANK": "2",
        "WORLD_SIZE": "7",
        "LOCAL_RANK": "2",
        "LOCAL_WORLD_SIZE": "3",
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "2",
        "ROLE_NAME": "trainer",
        "ROLE_RANK": "1",
        "ROLE_WORLD_SIZE": "6",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(b.master_port),
        "TORCHELASTIC_RUN_ID": "job",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }
    assert (await c.members())[2] == rdzv.Member(2, "a", "h10", "127.0.0.1", False, 4, "trainer")
    with socket.create_server((a.master_addr, a.master_port)) as listener:
        assert listener.getsockname()[1] == a.master_port


async def test_collectives(client):
    groups = await client.group(3)
    value = {1: (2, 3), (4, (5,)): b"x", "none": None}
    assert (
        await each(groups, lambda g: g.broadcast(value if g.rank == 1 else object(), src=1))
        == [{1: [2, 3], (4, (5,)): b"x", "none": None}] * 3
    )
    assert await each(groups, lambda g: g.all_gather(g.rank * 2)) == [[0, 2, 4]] * 3
    assert await each(groups, lambda g: g.gather(None, dst=2)) == [None, None, [None] * 3]
    assert await each(groups, lambda g: g.scatter(["x", "y", "z"] if g.rank == 0 else None)) == ["x", "y", "z"]
    assert await each(groups, lambda g: g.all_gather({g.rank}, pickle=True)) == [[{0}, {1}, {2}]] * 3


async def test_broadcast_object_list_fills_each_list_in_place_whatever_it_held(client):
    groups = await client.group(3)
    source = Config(0.1)
    lists = [[], [source, (1,)], [None] * 5]
    assert await each(groups, lambda g: g.broadcast_object_list(lists[g.rank], src=1, pickle=True)) == [None] * 3
    assert lists == [[Config(0.1), (1,)]] * 3
    assert lists[1][0] is source


async def test_broadcast_object_list_leaves_all_ranks_with_equal_values(client):
    groups, plain = await client.group(2), {"lr": 0.1}
    lists = [[(1, 2), {"shape": (3,)}, plain], []]
    await each(groups, lambda g: g.broadcast_object_list(lists[g.rank]))
    assert lists == [[[1, 2], {"shape": [3]}, plain]] * 2
    assert lists[0][2] is plain
    for objects in ([argparse.Namespace(lr=0.1)], argparse.Namespace(lr=0.1)):
        with pytest.raises(TypeError, match="pickle=True"):
            await groups[0].broadcast_object_list(objects)


@pytest.mark.parametrize(("mebibytes", "limit"), [(16, None), (17, "--max-value-bytes"), (65, "--max-frame-bytes")])
async def test_all_ranks_get_the_largest_broadcast_or_the_refusal_of_a_larger_one(client, mebibytes, limit):
    groups, value = await client.group(2), bytes(mebibytes * 2**20)
    for result in await each(groups, lambda g: g.broadcast(value if g.rank == 0 else None)):
        assert result == value if limit is None else (type(result), limit in str(result)) == (rdzv.LimitError, True)
    assert await each(groups, lambda g: g.broadcast("smaller")) == ["smaller"] * 2


async def test_nothing_is_unpickled_by_a_member_that_did_not_ask(client):
    groups = await client.group(2)
    results = await each(groups, lambda g: g.broadcast(Config(1), pickle=g.rank == 0))
    assert [(type(result), "pickle=True" in str(result)) for result in results] == [(rdzv.Conflict, True)] * 2


async def test_different_sources_are_a_conflict_and_the_group_carries_on(client):
    groups = await client.group(2)
    assert [type(result) for result in await each(groups, lambda g: g.broadcast("v", src=g.rank))] == [
        rdzv.Conflict
    ] * 2
    assert await each(groups, lambda g: g.all_gather(g.rank)) == [[0, 1]] * 2


async def test_a_barrier_or_collective_is_one_request_and_one_reply(client):
    groups = await client.group(3, ttl=600)
    for call in [
        lambda g: g.barrier(),
        lambda g: g.broadcast(bytes(100_000)),
        lambda g: g.broadcast_object_list([1]),
        lambda g: g.all_gather(1),
        lambda g: g.gather(1),
        lambda g: g.scatter([1, 2, 3]),
    ]:
        before = [group.traffic for group in groups]
        await asyncio.gather(*map(call, groups))
        for group, old in zip(groups, before, strict=True):
            assert group.traffic[:2] == (old.messages_sent + 1, old.messages_received + 1)


@pytest.mark.parametrize(
    ("call", "result"),
    [
        (lambda g, **limit: g.barrier("x", **limit), None),
        (lambda g, **limit: g.barrier("x", [1, 0], **limit), None),
        (lambda g, **limit: g.all_gather(g.rank, **limit), [0, 1]),
        (lambda g, **limit: g.close(**limit), None),
    ],
    ids=["barrier", "subset", "collective", "close"],
)
async def test_calling_again_after_a_timeout_resumes_the_same_round(client, call, result):
    a, b = await client.group(2)
    for _ in range(3):
        with pytest.raises(rdzv.Timeout) as caught:
            await call(a, timeout=0.01)
        assert (caught.value.missing, caught.value.absent[0].name) == ([1], "m1")
    assert await call(b) == result
    assert await call(a, timeout=0) == result


async def test_resuming_does_not_count_towards_the_next_round(client):
    a, b = await client.group(2)
    with pytest.raises(rdzv.Timeout):
        await a.barrier(timeout=0)
    await asyncio.gather(a.barrier(), b.barrier())
    with pytest.raises(rdzv.Timeout):
        await b.barrier(timeout=0.05)


async def test_a_resumed_broadcast_gives_its_first_value_to_the_source_too(client):
    a, b = await client.group(2)
    with pytest.raises(rdzv.Timeout):
        await a.broadcast("first", timeout=0)
    assert await asyncio.gather(a.broadcast("second"), b.broadcast()) == ["first", "first"]
    with pytest.raises(rdzv.Timeout):
        await a.broadcast_object_list([1], timeout=0)
    lists = [[2], []]
    await each([a, b], lambda g: g.broadcast_object_list(lists[g.rank]))
    assert lists == [[1], [1]]


async def test_another_collective_after_a_timeout_is_the_next_one(client):
    a, b = await client.group(2)
    with pytest.raises(rdzv.Timeout):
        await a.broadcast("stands", timeout=0)
    assert await b.broadcast() == "stands"
    assert await each([a, b], lambda g: g.all_gather(g.rank)) == [[0, 1]] * 2
    assert await each([a, b], lambda g: g.broadcast("new")) == ["new"] * 2


async def test_a_subset_barrier_waits_for_its_ranks_alone(client):
    a, _, c = await client.group(3)
    assert await asyncio.gather(a.barrier(ranks=[2, 0]), c.barrier(ranks=range(0, 3, 2))) == [None, None]


async def test_leaving_with_passes_the_exit_barrier_and_ends_the_session(client, server):
    async def work(group):
        async with group:
            await group.store.set(f"done/{group.rank}", "")

    early, late = await client.group(2)
    leaving = asyncio.ensure_future(work(early))
    await until(lambda: parked(server) == 1)
    assert not leaving.done()
    await asyncio.gather(leaving, work(late))
    await until(lambda: peek(server, lambda core: not core.sessions))
    assert await early.close() is None
    for call in (early.barrier, early.rejoin, lambda: early.store.get("done/0")):
        with pytest.raises(rdzv.JobClosed, match="has finished"):
            await call()


async def test_an_exception_inside_with_fails_the_group_with_its_text(client):
    a, b = await client.group(2)
    closing = asyncio.ensure_future(a.close())
    with pytest.raises(ValueError, match="bad batch"):
        async with b:
            raise ValueError("bad batch \udc80")
    with pytest.raises(rdzv.GroupFailed) as caught:
        await closing
    failure = caught.value
    assert (failure.rank, failure.member, failure.kind) == (1, "m1", "raised")
    assert failure.reason == r"ValueError: bad batch \udc80"
    assert failure.detail.startswith("Traceback")


async def test_a_join_that_times_out_says_who_came_and_leaves_nothing(client, server):
    first = asyncio.ensure_future(client.join(size=3, name="first", host="h1"))
    await until(lambda: parked(server) == 1)
    with pytest.raises(rdzv.Timeout, match="2 of 3 members came: 'first' on h1, 'hasty' on h2"):
        await client.join(size=3, name="hasty", host="h2", timeout=0.05)
    with pytest.raises(rdzv.Conflict, match=r"size=2, but 'first' on h1 joined it with size=3"):
        await client.join(size=2)
    with pytest.raises(rdzv.Conflict, match="name 'first'"):
        await client.join(size=3, name="first")
    await client.group(2, size=3)
    assert [member.name for member in await (await first).members() if member.name[0] != "m"] == ["first"]


async def test_cancelling_a_barrier_leaves_no_listener_and_it_can_be_resumed(server):
    a, b = await join_all_aio(2)
    waiting = asyncio.ensure_future(a.barrier())
    await until(lambda: parked(server) == 1)
    waiting.cancel()
    await asyncio.wait([waiting])
    resumed = asyncio.ensure_future(a.barrier())  # while the answer to the cancel is still on its way
    await asyncio.gather(b.barrier(), resumed)
    assert await asyncio.gather(a.close(), b.close()) == [None, None]


@pytest.mark.parametrize("turns", range(12))
async def test_a_cancelled_pop_loses_no_item_at_whatever_moment(server, turns):
    async with rdzv.aio.Store("job", timeout=30) as store:
        await store.queue_push("q", "only")
        popping = asyncio.ensure_future(store.queue_pop("q"))
        for _ in range(turns):
            await asyncio.sleep(0)
            peek(server, lambda core: None)
        assert (
            await (store.queue_pop("q") if popping.cancel() and await asyncio.wait([popping]) else popping) == b"only"
        )
        assert await store.queue_len("q") == 0


async def test_a_cancelled_join_gives_up_its_seat(server):
    joining = asyncio.create_task(rdzv.aio.join("job", size=2))
    await until(lambda: parked(server) == 1)
    joining.cancel()
    await until(lambda: peek(server, lambda core: not core.sessions))
    async with rdzv.aio.join("job", size=1) as group:
        assert group.size == 1


def test_both_front_ends_have_the_same_names_and_arguments():
    def shape(function):
        return [(p.name, p.default, p.kind) for p in inspect.signature(function).parameters.values()]

    def surface(cls):
        members = inspect.getmembers(cls)
        return {name: callable(value) and shape(value) for name, value in members if not name.startswith("_")}

    assert surface(rdzv.Group) == surface(rdzv.aio.Group)
    assert surface(rdzv.Store) == surface(rdzv.aio.Store)
    assert shape(rdzv.Store) == shape(rdzv.aio.Store)
    assert shape(rdzv.join) == shape(rdzv.aio.join)
    assert inspect.signature(rdzv.join).parameters["exit_timeout"].default == 300
