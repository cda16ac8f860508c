"""Waits for several keys, against a model that looks at every key after every write."""

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.world import World

keys = st.sampled_from("abcdefg")
steps = st.one_of(
    st.tuples(st.sampled_from(["wait", "multi_get", "tcpstore", "multi_set"]), st.lists(keys, min_size=1, max_size=6)),
    st.tuples(st.sampled_from(["set", "delete", "cancel"]), st.lists(keys, min_size=1, max_size=1)),
)


@settings(max_examples=300)
@given(st.lists(steps, max_size=25))
def test_a_native_wait_needs_its_keys_at_once_and_a_tcpstore_wait_each_at_some_time(script):
    world = World(keep_rows=False)
    peer, present, waiting = world.peer(), set(), {}
    empty = world.core.used_bytes
    for operation, named in script:
        if operation in ("set", "multi_set"):
            peer.on_job("multi_set", named, [key.encode() for key in named])
            present.update(named)
        elif operation == "delete":
            peer.on_job("delete", *named)
            present.discard(*named)
        elif operation == "cancel" and waiting:
            waiting.pop(next(iter(waiting)).cancel())
        elif operation == "tcpstore":
            waiting[peer.on_job("tcpstore", "wait", [key.encode() for key in named], [], 0)] = operation, set(named)
        elif operation != "cancel":
            waiting[peer.on_job(operation, named)] = operation, named
        for pending, (kind, needed) in list(waiting.items()):
            if kind == "tcpstore":
                needed -= present
            assert pending.done == present.issuperset(needed)
            if pending.done:
                assert kind != "multi_get" or pending.result == [key.encode() for key in needed]
                del waiting[pending]
    for pending in waiting:
        pending.cancel()
    for key in present:
        peer.on_job("delete", key)
    assert world.core.used_bytes - world.core.jobs.by_name["job"].session_scope.lanes_account.used == empty
