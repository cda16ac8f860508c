"""The client as coroutines: `group = await rdzv.aio.join(...)`, or `async with rdzv.aio.join(...) as group`."""

from rdzv.aio.group import Group, join
from rdzv.aio.store import Store

__all__ = ["Group", "Store", "join"]
