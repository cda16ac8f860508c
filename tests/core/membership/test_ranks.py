import re

from hypothesis import given
from hypothesis import strategies as st

from rdzv.protocol.messages import MemberSpec
from rendezvous.core.membership.ranks import assign_ranks, loopback_warning, order_members


def profile(name, host="host", address="10.0.0.1", rank=None, slots=1, role="default", topology=()):
    return MemberSpec(name, host, address, 5000, rank, slots, role, topology)


def order(profiles, size=None, last=()):
    last_ranks = {name: rank for rank, name in enumerate(last)}
    return [member.name for member in order_members(profiles, size or len(profiles), last_ranks, len(last))]


IN_ORDER = [
    profile("z", "node99"),
    profile("w2", "node10", topology=["rack2"]),
    profile("w10", "node10", topology=["rack2"]),
    profile("b", "node01", topology=["rack2", "switch1"]),
    profile("y", "node01", topology=["rack2", "switch1"]),
    profile("c", "node1", topology=["rack2", "switch1"]),
    profile("d", "node2", topology=["rack10"]),
    profile("a", "node11", topology=["rack10"]),
]


@given(st.permutations(IN_ORDER))
def test_ranks_follow_topology_host_and_name_with_digits_as_numbers(arrivals):
    assert order(arrivals) == [member.name for member in IN_ORDER]


def natural(text):
    return [int(part) if index % 2 else part for index, part in enumerate(re.split("([0-9]+)", text))], text


texts = st.text("019 -aé", min_size=1, max_size=4) | st.just("9" * 255)


@given(st.lists(st.tuples(texts, texts, st.lists(texts, max_size=2)), min_size=1, unique_by=lambda each: each[0]))
def test_the_quick_sort_keys_give_the_plain_natural_order(places):
    profiles = [profile(name, host, topology=path) for name, host, path in places]
    expected = sorted(profiles, key=lambda p: ([*map(natural, p.topology)], natural(p.host), natural(p.name)))
    assert order(profiles) == [member.name for member in expected]


def test_requested_ranks_come_first_and_the_rest_fill_the_holes_in_order():
    assert order([profile("a", rank=2), profile("d"), profile("c", rank=0), profile("b")]) == ["c", "b", "a", "d"]


def test_at_the_same_size_survivors_keep_their_ranks():
    assert order([profile(name) for name in "azyb"], last="wzxy") == list("azby")


def test_at_another_size_survivors_keep_their_order_and_newcomers_follow():
    assert order([profile(name) for name in "ayz"], last="wzxy") == list("zya")


def test_a_requested_rank_displaces_a_survivor():
    assert order([profile("x"), profile("new", rank=0)], last="xy") == ["new", "x"]


def test_seats_with_unequal_slots_and_roles():
    members = [
        profile("a", "h1", "10.0.0.7", slots=2, role="trainer"),
        profile("b", "h2", slots=1, role="reader"),
        profile("c", "h1", slots=4, role="trainer"),
    ]
    seats = assign_ranks(members, generation=3, restarts=0)
    assert [(s.local_rank, s.local_size, s.node_rank, s.node_count) for s in seats] == [
        (0, 2, 0, 2),
        (0, 1, 1, 2),
        (1, 2, 0, 2),
    ]
    assert [(s.first_worker, s.world_size) for s in seats] == [(0, 7), (2, 7), (3, 7)]
    assert [(s.first_local_worker, s.local_world_size) for s in seats] == [(0, 6), (0, 1), (2, 6)]
    assert [(s.first_role_worker, s.role_world_size) for s in seats] == [(0, 6), (0, 1), (2, 6)]
    assert {(s.generation, s.size, s.master_addr, s.master_port) for s in seats} == {(3, 3, "10.0.0.7", 5000)}


@given(st.lists(st.tuples(st.sampled_from("xyz"), st.integers(1, 4), st.sampled_from("rs")), min_size=1))
def test_each_kind_of_worker_rank_is_given_exactly_once(shapes):
    members = [profile(str(i), host, slots=slots, role=role) for i, (host, slots, role) in enumerate(shapes)]
    taken, totals = {}, {}
    for member, seat in zip(members, assign_ranks(members, 1, 0), strict=True):
        for scope, first, total in [
            ("all", seat.first_worker, seat.world_size),
            (member.host, seat.first_local_worker, seat.local_world_size),
            (member.role, seat.first_role_worker, seat.role_world_size),
        ]:
            taken.setdefault(scope, []).extend(range(first, first + member.slots))
            assert totals.setdefault(scope, total) == total
    assert taken == {scope: list(range(total)) for scope, total in totals.items()}


def test_loopback_is_no_concern_on_one_machine():
    assert loopback_warning([profile("a", "h1", "127.0.0.1"), profile("b", "h2", "::1")]) is None
    assert loopback_warning([profile("a", "h1", "127.0.0.1"), profile("b", "h1", "10.0.0.1")]) is None


def test_members_at_two_addresses_are_not_taken_for_neighbours_in_silence():
    def warning(*addresses):
        return assign_ranks([profile(f"m{i}", "head", address) for i, address in enumerate(addresses)], 1, 0)[0].warning

    assert "the members at 10.0.0.1 and 10.0.0.2 both call their host 'head'" in warning(*["10.0.0.1"] * 2, "10.0.0.2")
    assert warning("10.0.0.1", "10.0.0.1", "127.0.0.1") is None
