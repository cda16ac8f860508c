"""asyncio members that share out work through a queue. Start `rdzv-server`, then run this once."""

import asyncio

import rdzv.aio

MEMBERS = 3
STOP = b""


async def member() -> None:
    async with rdzv.aio.join("work-queue", size=MEMBERS) as group:
        if group.rank == 0:
            for number in range(1, 11):
                await group.store.queue_push("numbers", str(number))
            for _ in range(group.size):
                await group.store.queue_push("numbers", STOP)
        while (item := await group.store.queue_pop("numbers")) != STOP:
            await group.store.add("sum-of-squares", int(item) ** 2)
        await group.barrier()
        if group.rank == 0:
            print("sum of squares:", int(await group.store.get("sum-of-squares")))


async def main() -> None:
    await asyncio.gather(*(member() for _ in range(MEMBERS)))


asyncio.run(main())
