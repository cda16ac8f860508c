"""A job to look at: many hosts in one process, three of which never reach a barrier. It runs until Ctrl-C.

rdzv-server --http-port 29401 &
python examples/stuck_job.py 4000 &
rdzv status bert-7
"""

import asyncio
import math
import sys
from contextlib import suppress

import rdzv.aio
from rendezvous.server.system import raise_descriptor_limit


async def main(size: int) -> None:
    stragglers = [size * percent // 100 for percent in (57, 15, 82)]

    async def join(index: int) -> rdzv.aio.Group:
        name, host = f"agent-{index}", f"node{index}"
        return await rdzv.aio.join("bert-7", size=size, name=name, host=host, slots=8, ttl=600, timeout=math.inf)

    async def train(group: rdzv.aio.Group) -> None:
        for step in range(3):
            if group.rank in stragglers[: step + 1]:
                await asyncio.sleep(1)
            await group.barrier("step")
        if group.rank == stragglers[0]:
            await group.store.get("shard-17")
        elif group.rank not in stragglers:
            await group.barrier("checkpoint")

    groups = await asyncio.gather(*map(join, range(size)))
    await groups[size // 3].abort("CUDA error: uncorrectable ECC error", kind="raised")
    groups = await asyncio.gather(*(group.rejoin() for group in groups))
    await asyncio.gather(*map(train, groups), *map(join, range(size, size + 6)))


if __name__ == "__main__":
    raise_descriptor_limit()
    with suppress(KeyboardInterrupt):
        asyncio.run(main(int(sys.argv[1]) if len(sys.argv) > 1 else 4000))
