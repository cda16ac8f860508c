"""Which snapshot a generation restores, and the rounds that make one safe."""

import pytest

from rdzv.protocol.errors import GroupFailed, InvalidRequest
from rdzv.protocol.messages import Steps
from rdzv.protocol.snapshots import Choice, Held, Holder, Mark, Offer, Report, Verdict
from tests.support.fleet import Fleet
from tests.support.watched import look
from tests.support.world import World


def fleet_of(world, hosts, size, **options):
    world.advance(100)
    return Fleet(world, hosts, size, is_agent=True, slots=1, **options)


def held(ranks, call, generation=1, size=2, digest=b"", layout=b"model"):
    return [Held(rank, Mark(generation, call), 10 * call, size, layout, digest) for rank in ranks]


def offer(fleet, host, snapshots=(), **fields):
    run = fleet.world.core.jobs.records.by_name["job"].run.started_at
    content = Offer(run, Mark(), snapshots, [], [b"model"])._replace(**fields)
    return fleet.agents[host].send("offer", look(fleet.world)["generation"], *content)


def choose(fleet, **by_host):
    """Each host's snapshots, or its offer's fields."""
    offers = [
        offer(fleet, host, **its) if isinstance(its, dict) else offer(fleet, host, its) for host, its in by_host.items()
    ]
    choices = [Choice(*each.result) for each in offers]
    assert len({(each.refusal, *each.mark) for each in choices}) == 1
    return choices


def report(fleet, host, call, previous=0, **fields):
    content = Report(Verdict(previous), call, call, 10 * call, is_copied=True)._replace(**fields)
    return fleet.agents[host].on_group("snapshot", *content)


def verdict(pending):
    return Verdict(*pending.result[0])


def safe_steps(world):
    view = look(world)["snapshots"]
    return view["safe_from_lost_process"], view["safe_from_lost_host"]


@pytest.fixture
def pair(world):
    """In its second generation."""
    (fleet := fleet_of(world, "ab", 2)).fail("a")
    return fleet


def test_all_get_the_newest_that_all_ranks_have_and_learn_who_has_it(pair, world):
    first, second = choose(
        pair, a=held([0], 3) + held([0], 4) + held([1], 4) + held([0], 5), b=held([0], 3) + held([1], 3)
    )
    assert (first.refusal, first.mark) == ("", [1, 4])
    assert [[Holder(*each).host for each in choice.holders[0]] for choice in (first, second)] == [["a"], ["a"]]
    assert look(world)["generations"][0]["resumed"] == {"step": 40, "refusal": ""}
    assert safe_steps(world) == (40, None)
    world.restart()
    assert look(world)["generations"][0]["resumed"] == {"step": 40, "refusal": ""}


BOTH = held([0, 1], 4)


@pytest.mark.parametrize(
    ("a", "b", "refusal"),
    [
        ([], [], "no agent has one from this launch"),
        ({"held": BOTH, "run": 1.0}, [], "no agent has one from this launch"),
        (held([0], 4), held([1], 5), "no agent has that of step 40 for rank 1"),
        (held([0], 4, size=2**31 - 1), [], "for ranks 1-64 and more"),
        (BOTH, {"floor": Mark(1, 5)}, "that of step 40 is out of date"),
        (BOTH, {"checkpoint_step": 41}, "that of step 40 is older than the checkpoint, of step 41"),
        (BOTH, {"layouts": [b"other"]}, "does not fit the model, optimizer or mesh of rank 1"),
        (held([0, 1, 2], 4, size=3), [], "the ranks have gone from 3 to 2, and their state is sharded or differs"),
        (held([0, 1], 4, size=3, digest=b"x"), held([2], 4, size=3, digest=b"y"), "sharded or differs"),
        (held([0, 1], 4, size=3, digest=b"x"), [], "no agent has that of step 40 for rank 2"),
    ],
)
def test_all_get_none_with_the_reason(pair, world, a, b, refusal):
    assert refusal in (given := choose(pair, a=a, b=b)[0].refusal)
    assert look(world)["generations"][0]["resumed"] == {"step": None, "refusal": given}
    pair.fail("a")
    assert "out of date" in choose(pair, a=BOTH, b=[])[0].refusal


@pytest.mark.parametrize("size", [1, 3])
def test_equal_state_survives_a_change_of_size_and_wins_over_a_checkpoint_of_its_step(pair, size):
    choice, _ = choose(pair, a=held(range(size), 4, size=size, digest=b"x"), b={"checkpoint_step": 40})
    assert (choice.refusal, choice.world_size) == ("", size)


@pytest.mark.parametrize(
    ("kind", "steps", "falls_back"),
    [("raised", (41, 41), True), ("raised", (41, 42), False), ("resize", (41, 41), False)],
)
def test_two_failures_at_one_step_fall_back_to_the_checkpoint(pair, kind, steps, falls_back):
    pair.fail("b", kind)
    refusal = choose(pair, a={"held": BOTH, "reached": [(1, steps[0]), (2, 40)]}, b={"reached": [(2, steps[1])]})[
        0
    ].refusal
    assert refusal == "the job has failed twice after step 41, so the state may be the cause" * falls_back


def test_a_generation_that_trained_without_snapshots_makes_older_ones_out_of_date(pair, world):
    pair.agents["a"].on_group("progress", 60, 60, 1, 0, False, 0, 0, b"", 0, 0, Steps("optimizer", 1, 900, 5, 0))
    pair.fail("a")
    world.restart()
    assert "out of date" in choose(pair, a=BOTH, b=[])[0].refusal


@pytest.mark.parametrize("answers", [True, False])
def test_a_host_that_has_lost_its_seat_is_waited_for_and_keeps_its_copy_until_there_is_a_newer(world, answers):
    fleet = fleet_of(world, "ab", 1)
    fleet.operator("cordon", "a", "")
    fleet.rejoin()
    world.advance(1)
    assert fleet.seated == "b"
    asked = offer(fleet, "b")
    assert not asked.done
    if not answers:
        world.advance(11)
        assert Choice(*asked.result).refusal == "no agent has one from this launch"
        return
    spare = offer(fleet, "a", held([0], 4, size=1), layouts=[])
    assert (Choice(*asked.result).holders[0][0][1], spare.done) == ("a", False)
    report(fleet, "b", 1)
    assert spare.result[1] == [2, 1]


def test_a_step_is_safe_only_once_every_host_has_it_and_from_a_lost_host_once_all_have_copied(pair, world):
    choose(pair, a=[], b=[])
    first = report(pair, "a", 1, interval=3)
    assert (first.done, safe_steps(world)) == (False, (None, None))
    second = report(pair, "b", 1, interval=5)
    assert verdict(first) == verdict(second) == Verdict(1, [2, 1], 6, 5)
    assert safe_steps(world) == (10, 10)
    report(pair, "a", 6, 1), report(pair, "b", 6, 1, is_copied=False)
    assert safe_steps(world) == (60, None)
    pair.agents["a"].on_group("outdate", 7, "")
    assert safe_steps(world) == (None, None)


def test_ranks_at_different_calls_get_more_time_and_in_the_end_snapshots_turn_off(pair, world):
    report(pair, "a", 1), report(pair, "b", 1)
    report(pair, "a", 2, 1)
    assert verdict(report(pair, "b", 3, 1)) == Verdict(2, None, 5, 2)
    assert safe_steps(world) == (10, 10)
    for number in range(2, 14):
        report(pair, "a", 2, number)
        last = verdict(report(pair, "b", 3, number))
    assert "do not take their snapshots at the same steps" in last.trouble


def test_one_hosts_trouble_turns_them_off_for_all(pair, world):
    asked = offer(pair, "a", BOTH)
    assert verdict(report(pair, "b", 0, trouble="no room")).trouble == "no room"
    assert Choice(*asked.result).refusal == verdict(report(pair, "a", 1)).trouble == "no room"
    assert look(world)["snapshots"]["trouble"] == "no room"


def test_different_steps_at_one_call_are_never_safe(pair):
    report(pair, "a", 1)
    assert "different steps, 10 and 11" in verdict(report(pair, "b", 1, step=11)).trouble


def test_an_answer_that_only_some_have_heard_is_given_to_the_others_after_a_restart(pair, world):
    _, lost = offer(pair, "a", BOTH), offer(pair, "b")
    assert Choice(*lost.retry().result).mark == [1, 4]
    world.restart()
    assert Choice(*lost.retry().result).refusal == "the server was restarted during the restore"
    heard, lost = report(pair, "a", 1), report(pair, "b", 1)
    world.restart()
    lost.retry()
    pair.agents["a"].on_group("snapshot", *Report(heard.result[0], 2, 2, 20))
    assert verdict(lost) == verdict(heard)


def test_waits_end_with_the_generation_and_an_offer_needs_a_layout_for_each_worker(pair):
    assert isinstance(offer(pair, "a", layouts=[b"", b""]).error, InvalidRequest)
    waits = offer(pair, "a"), report(pair, "a", 1)
    pair.fail("b")
    assert all(isinstance(each.error, GroupFailed) for each in waits)


@pytest.mark.parametrize("racks", ["xy", "xxyy", "xyzxyz", "xxyyz", "xxx", "xxxxy"])
def test_each_host_has_one_partner_and_is_one_in_another_rack_where_that_can_be(racks):
    fleet = Fleet(World(), "", len(racks), is_agent=True, slots=1)
    for host, rack in zip("abcdef", racks, strict=False):
        fleet.add(host, topology=[rack])
    rack_of = dict(zip(fleet.agents, racks, strict=True))
    partners = [Holder(*each.partner).host for each in choose(fleet, **dict.fromkeys(fleet.agents, ()))]
    assert sorted(partners) == list(fleet.agents)
    assert all(host != partner for host, partner in zip(fleet.agents, partners, strict=True))
    apart = sum(rack_of[host] != rack_of[partner] for host, partner in zip(fleet.agents, partners, strict=True))
    assert apart == min(len(racks), 2 * (len(racks) - max(map(racks.count, racks))))


def test_a_lone_host_copies_to_its_spare_and_a_stop_waits_for_that(world):
    fleet = fleet_of(world, "a", 1)
    assert choose(fleet, a=[])[0].partner is None
    fleet.add("b")
    first = report(fleet, "a", 1, is_copied=False, is_for_stop=True)
    assert (verdict(first).safe, (partner := Holder(*first.result[1])).host) == (None, "b")
    assert verdict(report(fleet, "a", 1, 1, is_for_stop=True, partner=partner.name)).safe == [1, 1]
    assert safe_steps(world) == (10, 10)
