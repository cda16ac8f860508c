"""The agent's memory: its limits, its copies, and who may reach it."""

import asyncio
import os
from contextlib import AsyncExitStack

import pytest

from rdzv.protocol.messages import Peer, Peers
from rdzv.protocol.snapshots import Held, Holder, Mark
from rendezvous.agent.peers.connection import PIECE_BYTES, Keys
from rendezvous.agent.peers.link import PeerLink
from rendezvous.agent.peers.snapshots.memory import NoRoom, Snapshot, SnapshotMemory
from rendezvous.agent.peers.snapshots.transfer import Transfers
from rendezvous.agent.watch.memory import Room, rooms
from tests.support.waiting import until

MIB, KEYS = 2**20, Keys("job", "token")


class Host:
    def __init__(self, name):
        self.memory, self.peers = SnapshotMemory(), Peers(1, b"secret", None, Peer(0, "", "", 0), ())
        self.transfers = Transfers(self.memory, KEYS, lambda: self.peers)
        self.link = PeerLink(KEYS, name, 1, dict, lambda: self.link.follow(self.peers, None, []))
        self.link.serve_snapshots = self.transfers.serve

    async def save(self, call, size=3 * PIECE_BYTES + 5, rank=0):
        slot = await self.memory.take(rank, size, Mark(1, call - 1), [rank])
        os.pwrite(slot.file.fileno(), os.urandom(size), 0)
        slot.snapshot = Snapshot(Held(rank, Mark(1, call), call, 2, b""), size, size)
        return slot

    @property
    def calls(self):
        return sorted(each.held.mark.call for each in self.memory)


@pytest.fixture
async def hosts():
    async with AsyncExitStack() as stack:
        made = Host("a"), Host("b")
        for name, each in zip("ab", made, strict=True):
            each.holder = Holder(name, name, "127.0.0.1", await each.link.listen("127.0.0.1", 0))
            stack.callback(each.memory.close)
            stack.push_async_callback(each.link.close)
            stack.callback(each.transfers.hang_up)
        yield made


def content(slot):
    return os.pread(slot.file.fileno(), slot.snapshot.size, 0)


async def test_a_partner_keeps_the_safe_copy_and_the_newest_and_gives_them_back(hosts):
    a, b = hosts
    for call in (1, 2, 3):
        await a.transfers.put(b.holder, slot := await a.save(call), Mark(1, call - 1), range(1))
    assert a.calls == b.calls == [2, 3]
    expected = content(slot)
    a.memory.keep_only(None)
    assert content(await a.transfers.get(b.holder, 0, Mark(1, 3))) == expected
    with pytest.raises(OSError, match="it no longer has that snapshot"):
        await a.transfers.get(b.holder, 0, Mark(1, 1))


async def test_a_copy_that_is_cut_short_is_no_snapshot_and_spares_the_safe_one(hosts):
    a, b = hosts
    for call in (1, 2):
        await a.transfers.put(b.holder, await a.save(call, 32 * MIB), Mark(1, call - 1), range(1))
    copying = asyncio.create_task(a.transfers.put(b.holder, await a.save(3, 32 * MIB), Mark(1, 2), range(1)))
    moved_at = b.memory.moved_at
    while b.memory.moved_at == moved_at:
        await asyncio.sleep(0)
    copying.cancel()
    await until(lambda: not b.link._tasks)
    assert b.calls == [2]


async def test_a_late_copy_of_an_earlier_generation_overwrites_nothing(hosts):
    a, b = hosts
    await a.transfers.put(b.holder, await a.save(1), None, range(1))
    b.peers = b.peers._replace(generation=2)
    with pytest.raises(OSError, match="is not in this generation"):
        await a.transfers.put(b.holder, await a.save(2), None, range(1))
    assert b.calls == [1]


async def test_room_for_both_slots_of_all_ranks_is_checked_before_any_is_taken(hosts, monkeypatch):
    a, b = hosts
    slot, free = await a.save(1, 10 * MIB), 130 * MIB
    monkeypatch.setattr("rendezvous.agent.peers.snapshots.memory.rooms", lambda: [Room(free, 1000 * MIB, "the cgroup")])
    refusal = r"they need 40\.2 MiB more memory, and the cgroup can spare 30\.0 MiB of its 1000\.0 MiB"
    with pytest.raises(OSError, match=refusal):
        await a.transfers.put(b.holder, slot, None, range(2))
    assert not any(b.memory._slots.values())
    await a.transfers.put(b.holder, slot, None, range(1))
    b.memory.check_room()
    free = 49 * MIB
    with pytest.raises(NoRoom, match=r"the cgroup has only 49\.0 MiB of its 1000\.0 MiB of memory left"):
        b.memory.check_room()


@pytest.mark.parametrize(
    ("own", "folder", "limit", "usage", "prefix"),
    [
        ("0::/pod/agent", "", "memory.max", "memory.current", ""),
        ("4:memory:/pod/agent", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
    ids=["v2", "v1"],
)
def test_the_limit_of_each_cgroup_around_the_agent_counts_and_cached_files_do_not(
    tmp_path, own, folder, limit, usage, prefix
):
    (tmp_path / "own").write_text(f"{own}\n")
    (agent := tmp_path / folder / "pod/agent").mkdir(parents=True)
    for name in ("memory.events", "memory.oom_control"):
        (agent / name).write_text("oom_kill 0\n")
    (agent / limit).write_text("max\n" if limit == "memory.max" else "9223372036854771712\n")
    (agent.parent / limit).write_text("1000\n")
    (agent.parent / usage).write_text("900\n")
    (agent.parent / "memory.stat").write_text(f"{prefix}shmem 300\n{prefix}inactive_file 50\n{prefix}active_file 20\n")
    host, *cgroups = rooms(tmp_path / "own", tmp_path)
    assert (0 < host.free < host.limit, cgroups) == (True, [Room(170, 1000, "this agent's cgroup")])
