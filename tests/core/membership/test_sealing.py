"""Later generations: seats, last calls, spares and names."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rdzv import Conflict, JobClosed
from tests.support.world import World


def places(peers):
    return [peer.seat and (peer.seat.generation, peer.seat.rank) for peer in peers]


def kill(peer):
    peer.disconnect()
    peer.world.advance(1)


def rejoin(peers):
    for peer in peers:
        peer.rejoin()
    peers[0].world.advance(0.11)


def test_the_last_call_runs_from_when_min_is_reached(world):
    a = world.applicant("a", (2, 4))
    world.advance(100)
    b = world.applicant("b", (2, 4))
    world.advance(4)
    c = world.applicant("c", (2, 4))
    world.advance(0.9)
    assert places([a]) == [None]
    world.advance(0.2)
    assert places([a, b, c]) == [(1, 0), (1, 1), (1, 2)]


def test_a_last_call_is_off_when_the_lobby_falls_below_min(world):
    a, b = (world.applicant(name, (2, 4)) for name in "ab")
    world.advance(4)
    b.bye()
    c = world.applicant("c", (2, 4))
    world.advance(4)
    assert places([a]) == [None]
    world.advance(1.1)
    assert places([a, c]) == [(1, 0), (1, 1)]


def test_the_highest_ranks_past_multiple_of_are_spares(world):
    peers = [world.applicant(name, (2, 8), multiple_of=2) for name in "cab"]
    world.advance(5)
    assert places(peers) == [None, (1, 0), (1, 1)]
    assert (peers[0].told("spare"), peers[1].told("waiting")) == ([True], [])
    peers.append(world.applicant("d", (2, 8), multiple_of=2))
    world.advance(0.1)
    assert peers[1].told("waiting") == [[1, 2]]


def test_a_wave_of_newcomers_is_one_message_and_counts_only_those_who_fit(world):
    member, _ = world.group(2, (2, 5))
    newcomers = [world.applicant(f"n{index}", (2, 5)) for index in range(6)]
    world.advance(0.1)
    for newcomer in newcomers[1:]:
        newcomer.bye()
    world.advance(0.1)
    assert member.told("waiting") == [[1, 3], [1, 1]]
    member.close()
    assert member.told("waiting")[-1] == [1, 0]


def test_a_shrink_needs_no_last_call_and_keeps_the_order(world):
    a, b, c = world.group(3, (2, 3), last_call=1000)
    kill(b)
    c.rejoin()
    a.rejoin()
    assert places([a, c]) == [(2, 0), (2, 1)]


def test_a_seat_is_kept_against_a_spare_until_rejoin_timeout(world):
    a, slow = world.group(2)
    spare = world.applicant("spare", 2)
    rejoin([a])
    world.advance(59)
    timeout = world.applicant("curious", 2).joining.cancel().error
    assert (timeout.missing, timeout.absent[0].name, places([spare])) == ([1], "m1", [None])
    world.advance(1)
    assert places([a, spare]) == [(2, 0), (2, 1)]
    assert not slow.rejoin().done
    assert slow.told("spare") == [True]


def test_a_rejoin_that_times_out_gives_up_its_seat(world):
    a, b = world.group(2)
    spare = world.applicant("spare", 2)
    rejoin([a])
    a.joining.cancel()
    b.rejoin()
    assert places([spare, b]) == [(2, 0), (2, 1)]


def test_a_spare_has_a_deadline_again_while_no_generation_is_live(world):
    a, b = world.group(2)
    spare = world.applicant("spare", 2)
    rejoin([a, b])
    assert spare.told("spare") == [True, False, True]


@pytest.mark.parametrize("before_the_death_is_known", [True, False])
def test_a_restarted_process_takes_its_seat_back_ahead_of_a_spare(world, before_the_death_is_known):
    a, b, c = world.group(3)
    spare = world.applicant("a-spare", 3)
    b.disconnect()
    world.advance(0.5 if before_the_death_is_known else 2)
    reborn = world.applicant("m1", 3)
    world.advance(1)
    rejoin([a, c])
    assert places([a, reborn, c, spare]) == [(2, 0), (2, 1), (2, 2), None]
    assert [row[4] for row in a.on_group("members").result] == [True, False, True]


def test_a_claim_on_a_silent_holder_waits_for_its_lease(world):
    frozen, other = world.applicant("a", 2, ttl=15), world.applicant("b", 2)
    frozen.answers_probes = False
    reborn = world.applicant("a", 2)
    assert "silent but not yet known to be gone" in str(world.applicant("a", 2).joining.cancel().error)
    world.advance(15)
    other.rejoin()
    assert places([reborn]) == [(2, 0)]


def test_a_claim_fails_when_the_holder_comes_back(world):
    holder, _ = world.group(2)
    holder.disconnect()
    claim = world.applicant("m0", 2).joining
    assert not claim.done
    holder.connect()
    assert isinstance(claim.error, Conflict)


def test_a_job_whose_members_have_all_gone_starts_afresh_and_keeps_its_store(world):
    members = world.group(2, max_restarts=5)
    members[0].on_job("set", "k", b"kept")
    for member in members:
        member.disconnect()
    again = [world.applicant(f"n{index}", 3) for index in range(3)]
    world.advance(1)
    assert [(peer.seat.generation, peer.seat.size, peer.seat.restarts) for peer in again] == [(2, 3, 0)] * 3
    assert again[0].on_job("get", "k").result == b"kept"


def test_a_spare_that_was_away_when_the_job_closed_still_hears_of_it(world):
    (member,) = world.group(1)
    spare = world.applicant("spare", 1)
    spare.disconnect()
    member.close()
    world.group(1)
    spare.connect()
    assert (type(spare.joining.error), spare.joining.error.failed) == (JobClosed, False)


MOVES = ["arrive", "arrive", "rejoin", "rejoin", "drop", "return", "leave", "give up", "close", "wait", "restart"]


@settings(max_examples=300)
@given(
    st.sampled_from([{"size": 3}, {"size": (2, 4)}, {"size": (1, 5), "multiple_of": 2}]),
    st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 5), st.sampled_from([0, 0.06, 0.6, 6])), max_size=40),
)
def test_under_any_churn_ranks_are_sound_causes_agree_and_the_job_recovers(terms, script):
    world, peers, seats = World(), [], {}

    def ready(peer):
        return peer.connection and peer.joining.done

    for move, index, pause in script:
        peer = peers[index % len(peers)] if peers else None
        if move == "arrive" or peer is None:
            peers.append(world.applicant(f"m{index}", **terms))
        elif move == "rejoin":
            for each in filter(ready, peers[index % 2 :]):
                each.rejoin()
                seats[each, each.seat] = None
        elif move == "drop" and peer.connection:
            peer.disconnect()
        elif move == "return":
            peer.connect()
        elif move == "leave":
            peer.bye()
        elif move == "give up":
            peer.joining.cancel()
        elif move == "close" and peer.seat:
            peer.close()
        elif move == "restart":
            world.restart()
        world.advance(pause)
        seats |= dict.fromkeys((each, each.seat) for each in peers)

    taken = [(seat.generation, seat.rank) for _, seat in seats if seat]
    assert len(taken) == len(set(taken))
    assert all(0 <= seat.rank < seat.size and seat.size % terms.get("multiple_of", 1) == 0 for _, seat in seats if seat)
    endings = {(number, error[1]) for peer in peers for number, error in peer.told("ended")}
    assert len(endings) == len(dict(endings))

    for peer in peers:
        peer.bye()
    world.advance(76)  # One that was away when the server restarted has a fresh lease of 75 s.
    fresh = world.group(2)
    assert [pending.result for pending in [member.close() for member in fresh]] == [None, None]
    for member in fresh:
        member.bye()
    world.advance(1_000_000)
    assert (world.core.used_bytes, world.core.sessions, list(world.rows)) == (0, {}, [("retired", "job")])


def test_kept_seats_are_listed_by_rank_whatever_the_order_of_arrival(world):
    members = [world.applicant(name, 4) for name in "dcba"]
    waiting = members[-1].rejoin()
    world.advance(1)
    assert [absentee.rank for absentee in waiting.cancel().error.absent] == [1, 2, 3]


def test_those_who_wait_out_the_last_call_are_told_so(world):
    first, _ = (world.applicant(name, (2, 8), last_call=30) for name in "ab")
    world.advance(10)
    assert str(first.joining.cancel().error).endswith("; the last call for more ends in 20.0 s")
