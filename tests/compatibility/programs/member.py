"""One of three members, on either front end. It uses only what the first release has.

Rank 2 waits for a line on stdin before the barrier `step`, so that the test can act while the others wait there.
"""

import asyncio
import inspect
import sys
from contextlib import suppress

import rdzv
import rdzv.aio

front_end, rank = {"blocking": rdzv, "aio": rdzv.aio}[sys.argv[1]], int(sys.argv[2])


async def result(value):
    return await value if inspect.isawaitable(value) else value


async def use_store(store):
    key = f"key{rank}"
    await result(store.set(key, "a"))
    await result(store.append(key, "b"))
    assert await result(store.compare_set(key, "ab", str(rank))) == (True, b"%d" % rank)
    await result(store.wait(["key0", "key1", "key2"]))
    await result(store.queue_push(f"queue{rank}", "item"))
    await result(store.add("members"))
    with suppress(rdzv.Timeout):
        await result(store.get("absent", timeout=0.05))
        raise AssertionError("an absent key was found")


async def use_collectives(group):
    assert await result(group.broadcast({"from": rank}, src=1)) == {"from": 1}
    assert await result(group.all_gather({rank}, pickle=True)) == [{0}, {1}, {2}]
    assert await result(group.gather(rank, dst=1)) == ([0, 1, 2] if rank == 1 else None)
    assert await result(group.scatter([10, 11, 12])) == 10 + rank


async def run_generation(group):
    assert (group.rank, group.size, group.env()["RANK"]) == (rank, 3, str(rank))
    assert [member.name for member in await result(group.members())] == ["m0", "m1", "m2"]
    await use_store(group.store)
    await use_collectives(group)
    print(f"generation {group.generation}: at the barrier")
    if rank == 2 and await asyncio.to_thread(input) == "abort":
        await result(group.abort("bad batch", detail="the details"))
    await result(group.barrier("step"))
    assert await result(group.store.multi_get(["key0", "key1", "key2", "members"])) == [b"0", b"1", b"2", b"3"]
    assert await result(group.store.queue_pop(f"queue{rank}")) == b"item"
    await use_collectives(group)
    print("history:", [(failure.rank, failure.kind) for failure in await result(group.history())])
    await result(group.close())


async def main():
    group = await result(front_end.join("job", size=3, name=f"m{rank}", timeout=60))
    while True:
        try:
            return await run_generation(group)
        except rdzv.GroupFailed as failure:
            print(f"generation {failure.generation}: rank {failure.rank} {failure.kind} [{failure.detail}]")
            group = await result(group.rejoin())


asyncio.run(main())
