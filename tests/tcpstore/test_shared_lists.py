"""A group's ranks share one list of keys, one wait and one reply. None of them may be able to tell."""

import random

import pytest

from rdzv.protocol.tcpstore import Command, Fetched, as_relayed, decode_blobs
from tests.support.world import World

KEYS = [b"group/%d" % number for number in range(6)]


def fetch(world, keys=KEYS):
    peer = world.peer()
    return peer, peer.on_job("tcpstore", *as_relayed(Command("fetch", keys, [])))


@pytest.mark.parametrize("seed", range(20))
def test_each_wait_ends_once_it_has_seen_every_key_and_brings_the_values_of_that_moment(seed):
    chance, world = random.Random(seed), World(keep_rows=False)
    writer, values, unseen = world.peer(), {}, {}
    for step in range(150):
        key, action = chance.choice(KEYS), chance.choice(["set"] * 5 + ["append", "delete", "leave"] + ["fetch"] * 4)
        if action == "fetch":
            unseen[fetch(world)] = set(KEYS) - values.keys()
        elif action == "leave" and unseen:
            del unseen[leaving := chance.choice(list(unseen))]
            leaving[0].bye()
        elif action == "delete":
            writer.on_job("delete", key.decode())
            values.pop(key, None)
        elif action != "leave":
            writer.on_job(action, key.decode(), b"%d" % step)
            values[key] = values.get(key, b"") * (action == "append") + b"%d" % step
            unseen = {waiter: keys - {key} for waiter, keys in unseen.items()}
        for (peer, call), keys in list(unseen.items()):
            assert call.done == (not keys)
            if call.done:
                del unseen[peer, call]
                expected = [values[each] for each in KEYS] if len(values) == len(KEYS) else []
                assert list(decode_blobs(Fetched.decode(call.result).values)) == expected
    for peer, _ in unseen:
        peer.bye()
    assert [job.kv.waits_account.used for job in world.core.jobs.by_name.values()] == [0]


def test_a_job_does_not_get_the_values_that_another_has_under_the_same_keys():
    for value in (b"first", b"second"):
        world = World(keep_rows=False)
        world.peer().on_job("multi_set", [each.decode() for each in KEYS], [value] * len(KEYS))
        assert list(decode_blobs(Fetched.decode(fetch(world)[1].result).values)) == [value] * len(KEYS)
