"""A worker's relay uses a generation's store from a session that is no member."""

import rdzv
from rdzv.protocol.tcpstore import READY


def command(relay, generation, name, *values):
    return relay.send("tcpstore", generation, name, [b"k"], list(values), 0)


def test_it_shares_the_members_store_through_a_restart(world):
    (member,), relay = world.group(1), world.peer()
    assert command(relay, 1, "set", b"v").result == b""
    world.restart()
    assert member.on_group("get", "k").result == b"v"
    assert command(relay, 1, "check").result == READY


def test_it_gets_the_cause_and_changes_nothing_once_the_generation_fails(world):
    (survivor, lost), relay = world.group(2, size=(1, 2)), world.peer()
    waiting = command(relay, 1, "wait")
    lost.disconnect()
    survivor.on_group("abort", ["raised", "peer closed", "", None, ""], False)
    while_failing = command(relay, 1, "set", b"v")
    assert not waiting.done
    assert not while_failing.done
    world.advance(2)
    survivor.rejoin()
    world.advance(1)
    for request in (waiting, while_failing, command(relay, 1, "set", b"v")):
        assert (type(request.error), request.error.kind) == (rdzv.GroupFailed, "died")
    assert survivor.on_group("keys", "").result == []


def test_a_generation_that_never_was_is_refused(world):
    world.group(1)
    for relay, generation in ((world.peer(), 2), (world.peer("other"), 1)):
        assert f"has no generation {generation}" in str(command(relay, generation, "get").error)
