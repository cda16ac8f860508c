"""Agents form their generation again on a server that has lost its state."""

import pytest

import rdzv
from rendezvous.core.jobs.reclaims import RETURN_SECONDS
from rendezvous.core.membership.membership import CLAIMS_DUE_AT
from tests.support.world import World


def second_generation(count, size=None, **options):
    """The members of a job that has spent one restart, on a server that is then lost."""
    world = World()
    peers = world.group(count, size, **options)
    peers[0].abort()
    for peer in peers:
        peer.rejoin()
    world.advance(1)
    assert {(peer.seat.generation, peer.seat.restarts) for peer in peers} == {(2, 1)}
    return peers


def claim(world, olds, **options):
    peers = [world.peer() for _ in olds]
    return peers, [peer.reclaim(old, **options) for peer, old in zip(peers, olds, strict=True)]


def test_when_all_return_the_generation_goes_on_under_its_number():
    world, olds = World(), second_generation(3)
    peers, claims = claim(world, olds[:0:-1])
    world.advance(RETURN_SECONDS - 1)
    assert not any(each.done for each in claims)
    assert "2 of 3 are back" in str(claims[0].cancel().error)
    claims[0].retry()
    peers += claim(world, olds[:1])[0]
    assert [each.result for each in claims] == [None, None]
    world.restart()
    assert [row[1] for row in peers[0].on_group("members").result] == ["m0", "m1", "m2"]
    assert [each.result for each in [peer.close() for peer in peers]] == [None] * 3


def test_an_absent_member_is_the_cause_and_its_successor_fills_the_hole():
    world, olds = World(), second_generation(3)
    (a, c), _ = claim(world, olds[::2])
    world.advance(RETURN_SECONDS + 1)
    assert (a.ending.rank, a.ending.kind, a.ending.generation) == (1, "died", 2)
    assert a.ending.reason == "it did not return after the server lost its state"
    successor = world.applicant("a-new-one", 3)
    a.rejoin(), c.rejoin()
    seats = [(peer.seat.generation, peer.seat.rank, peer.seat.restarts) for peer in (a, successor, c)]
    assert seats == [(3, 0, 2), (3, 1, 2), (3, 2, 2)]


def test_newcomers_cannot_seal_while_claims_wait_and_become_spares():
    world, olds = World(), second_generation(2, (1, 2), last_call=0.5)
    claim(world, olds[:1])
    spares = [world.applicant(f"s{index}", (1, 2), last_call=0.5) for index in range(2)]
    world.advance(5)
    [last], [claimed] = claim(world, olds[1:])
    world.advance(5)
    assert (claimed.result, last.ending) == (None, None)
    assert [(spare.seat, spare.told("spare")) for spare in spares] == [(None, [True])] * 2


@pytest.mark.parametrize("rank", [0, None])
def test_a_member_that_is_late_is_not_replaced_by_a_newcomer(rank):
    world, olds = World(), second_generation(2)
    newcomer = world.applicant("new", 2, rank=rank)
    _, [early] = claim(world, olds[1:])
    world.advance(RETURN_SECONDS - 1)
    [late], _ = claim(world, olds[:1])
    assert (early.result, late.ending, newcomer.seat) == (None, None, None)


def test_nobody_waits_for_the_agent_that_ran_the_server():
    world, olds = World(), second_generation(2)
    successor = world.applicant("again", 2)
    [survivor], _ = claim(world, olds[1:], server_seat=0)
    assert (survivor.ending.rank, survivor.ending.reason) == (0, "its agent, which ran the job's server, was lost")
    survivor.rejoin()
    assert (successor.seat.generation, successor.seat.rank, survivor.seat.rank) == (3, 0, 1)


def test_hosts_that_waited_through_the_outage_do_not_begin_before_the_members_can_return():
    world, olds = World(), second_generation(1)
    newcomer = world.applicant("new", 1, launch=("agent", None, "sum", False, 60, False))
    world.advance(CLAIMS_DUE_AT - 0.1)
    _, [claimed] = claim(world, olds)
    world.advance(1)
    assert (claimed.result, newcomer.seat) == (None, None)


def test_a_generation_that_was_cut_off_does_not_come_back_in_place_of_a_later_one():
    world, olds = World(), second_generation(1)
    _, [stale] = claim(world, olds, generation=1, doubts=(False, True))
    world.advance(RETURN_SECONDS - 1)
    _, [latest] = claim(world, olds)
    assert (type(stale.error), latest.result) == (rdzv.GroupFailed, None)


@pytest.mark.parametrize("doubts", [(True, False), (False, True)], ids=["finished", "cut off"])
def test_a_job_that_may_have_ended_is_not_run_again(doubts):
    world = World()
    _, [claimed] = claim(world, second_generation(2, (1, 2))[1:], doubts=doubts)
    world.advance(RETURN_SECONDS)
    assert (type(claimed.error), "may have ended" in str(claimed.error)) == (rdzv.StateLost, True)


def test_a_cause_that_names_nobody_stands_too():
    peers, _ = claim(World(), second_generation(2), failure=("resize", -1, "an operator asked for a restart"))
    assert {str(peer.ending) for peer in peers} == {"generation 2 of job 'job' ended: an operator asked for a restart"}


def test_a_cause_that_was_announced_stands_and_a_leave_spends_no_restart():
    world, olds = World(), second_generation(2, (1, 2))
    [survivor], _ = claim(world, olds[1:], failure=("left", 0, "its agent got SIGTERM"))
    world.advance(RETURN_SECONDS + 1)
    assert (survivor.ending.kind, survivor.ending.reason) == ("left", "its agent got SIGTERM")
    survivor.rejoin()
    assert (survivor.seat.generation, survivor.seat.restarts) == (3, 1)


def test_the_loss_does_not_give_spent_restarts_back():
    world, olds = World(), second_generation(2, max_restarts=1)
    [survivor], _ = claim(world, olds[1:])
    world.advance(RETURN_SECONDS + 1)
    assert "no restarts left" in str(survivor.rejoin().error)


def test_a_job_that_has_gone_on_refuses_the_claim_and_skips_its_number():
    world, olds = World(), second_generation(2, (1, 2))
    [other] = world.group(1, (1, 2))
    [late], [claimed] = claim(world, olds[1:])
    assert "gone on without this member" in str(claimed.error)
    late.rejoin(), other.rejoin()
    world.advance(1)
    assert late.seat.generation == other.seat.generation == 3


def test_the_later_generations_claims_count():
    world, olds = World(), second_generation(2)
    _, [stale] = claim(world, olds[:1], generation=1)
    _, claims = claim(world, olds)
    assert isinstance(stale.error, rdzv.GroupFailed)
    assert [each.result for each in claims] == [None, None]


def test_a_session_that_was_forgotten_gets_the_jobs_outcome():
    world = World()
    peers = world.group(2)
    peers[0].close(), peers[1].close()
    _, [claimed] = claim(world, peers[:1])
    assert (type(claimed.error), claimed.error.failed) == (rdzv.JobClosed, False)


def test_when_the_only_claimant_goes_newcomers_may_seal():
    world, olds = World(), second_generation(2, (1, 2))
    [gone], _ = claim(world, olds[:1])
    newcomer = world.applicant("new", (1, 2), last_call=0)
    assert newcomer.seat is None
    gone.disconnect()
    world.advance(0.1)
    assert newcomer.seat.size == 1


@pytest.mark.parametrize("changes", [{"rank": 2}, {"size": 3}, {"size": 1}])
def test_a_seat_that_cannot_have_been_is_refused(changes):
    _, [claimed] = claim(World(), second_generation(2)[:1], **changes)
    assert isinstance(claimed.error, rdzv.InvalidRequest)


def test_one_claim_cannot_make_the_server_build_a_large_generation():
    world = World()
    _, [claimed] = claim(world, second_generation(1, (1, 100_000)), size=100_000)
    world.advance(RETURN_SECONDS + 1)
    assert isinstance(claimed.error, rdzv.StateLost)


def test_the_limit_on_workers_holds_for_claims():
    _, claims = claim(World(max_job_workers=15), second_generation(2, slots=8))
    assert all("--max-job-workers" in str(each.error) for each in claims)


def test_a_spare_waits_for_the_members_and_gets_the_outcome_however_late_it_is():
    world, olds = World(), second_generation(1)
    early = world.peer()
    waiting = early.send("remind", True, None)
    world.advance(RETURN_SECONDS - 1)
    assert not waiting.done
    [member], _ = claim(world, olds)
    assert waiting.result is None
    member.close()
    refusals = early.join("spare", 1).error, world.peer().send("remind", True, None).error
    assert [(type(each), each.failed) for each in refusals] == [(rdzv.JobClosed, False)] * 2


def test_a_spare_goes_on_when_no_member_returns():
    world = World()
    waiting = world.peer().send("remind", True, None)
    world.advance(RETURN_SECONDS)
    assert waiting.result is None


def test_a_late_host_of_a_launch_that_was_formed_again_gets_its_outcome():
    world = World()
    peers, _ = claim(world, second_generation(2), launch=("agent", "id", "sum", False, 0))
    peers[0].close(), peers[1].close()
    assert isinstance(world.applicant("late", 2, launch=("other", "id", "sum", False, 0)).joining.error, rdzv.JobClosed)


def test_a_longer_lease_gives_the_others_longer_to_return():
    world, olds = World(), second_generation(2)
    claimed = world.peer(grace=120).reclaim(olds[0])
    world.advance(119)
    assert not claimed.done
