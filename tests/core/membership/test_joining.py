"""The first generation."""

import pytest

from rdzv import Conflict, InvalidRequest
from tests.support.world import World


def test_a_fixed_size_seals_with_the_last_arrival(world):
    early = [world.applicant(name, 3) for name in "cb"]
    world.advance(1000)
    assert [peer.seat for peer in early] == [None, None]
    assert [peer.seat.rank for peer in [*early, world.applicant("a", 3)]] == [2, 1, 0]


def test_only_connected_members_are_sealed(world):
    a = world.applicant("a", 2)
    a.disconnect()
    b = world.applicant("b", 2)
    assert b.seat is None
    a.connect()
    assert (a.seat.rank, b.seat.rank) == (0, 1)


def test_members_that_disagree_on_size_are_told_both_values(world):
    first = world.applicant("a", 4)
    error = world.applicant("b", (2, 3)).joining.error
    told = "'b' on host joined job 'job' with size=(2, 3), but 'a' on host joined it with size=4"
    assert (type(error), str(error)) == (Conflict, told)
    assert told in str(first.joining.cancel().error)


def test_a_join_that_times_out_says_who_came_and_gives_up_its_seat(world):
    a, b = world.applicant("a", 3, host="h1"), world.applicant("b", 3, host="h2")
    assert (
        str(a.joining.cancel().error)
        == "timed out waiting to join job 'job': 2 of 3 members came: 'a' on h1, 'b' on h2"
    )
    c = world.applicant("c", 3)
    assert (b.seat, c.seat) == (None, None)
    assert "2 of 3 members are here" in str(b.joining.cancel().error)
    assert "'a' on h1 (gave up waiting)" in str(b.joining.error)


def test_the_last_to_time_out_hears_of_those_before(world):
    applicants = [world.applicant(name, 4) for name in "abc"]
    errors = [peer.joining.cancel().error for peer in applicants]
    assert all("3 of 4 members came" in str(error) for error in errors)
    assert "1 of 2 members came" in str(world.applicant("d", 2).joining.cancel().error)


def test_with_requested_ranks_a_timeout_names_the_missing_ones(world):
    applicants = [world.applicant(f"m{rank}", 6, rank=rank) for rank in (4, 0, 1)]
    assert [peer.joining.cancel().error.missing for peer in applicants] == [[2, 3, 5]] * 3


def test_a_join_timeout_does_not_grow_with_the_group():
    def size_of_timeout(size):
        world = World(keep_rows=False)
        applicants = [world.applicant(f"m{index}", size) for index in range(size - 1)]
        assert f"and {size - 33} more" in str(applicants[0].joining.cancel().error)
        return applicants[0].received[-1]

    assert size_of_timeout(4000) <= size_of_timeout(100) + 8


@pytest.mark.parametrize(
    ("name", "rank", "told"), [("a", None, "name 'a'"), ("b", 1, "'b' on host asked for rank 1, held by 'a'")]
)
def test_a_name_or_rank_is_refused_when_its_holder_answers(world, name, rank, told):
    holder = world.applicant("a", 2, rank=1)
    error = world.applicant(name, 2, rank=rank).joining.error
    assert (type(error), told in str(error)) == (Conflict, True)
    assert (world.applicant("z", 2).seat.rank, holder.seat.rank) == (0, 1)


@pytest.mark.parametrize("options", [{"size": (3, 2)}, {"size": 2, "rank": 2}, {"size": (1, 2), "rank": 0}])
def test_the_server_checks_what_the_client_should_have(world, options):
    assert isinstance(world.applicant("a", **options).joining.error, InvalidRequest)


def test_a_new_join_under_a_closed_name_starts_afresh_with_a_higher_generation(world):
    for generation, size, pause in [(1, 2, 0), (2, 3, 700), (3, 1, 0)]:
        members = world.group(size)
        assert members[0].seat.generation == generation
        assert members[0].on_job("add", "runs", 1).result == 1
        for pending in [member.close() for member in members]:
            pending.peer.bye()
        world.advance(pause)
    assert world.group(1, job="other")[0].seat.generation == 1


def test_generation_numbers_stay_unique_when_names_are_forgotten(world, monkeypatch):
    monkeypatch.setattr("rendezvous.core.jobs.registry._RETIRED_NAMES_MAX", 1)
    for job in ("a", "b"):
        (member,) = world.group(1, job=job)
        member.close()
        member.bye()
        world.advance(601)
    assert list(world.core.jobs.retired) == ["b"]
    world.restart()
    assert world.group(1, job="a")[0].seat.generation == 2
