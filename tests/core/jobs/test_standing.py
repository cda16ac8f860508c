"""Benched and cordoned hosts, and those whose check fails."""

import pytest

import rdzv
from rdzv.protocol.messages import Policy
from tests.support.fleet import BENCHING, Fleet
from tests.support.watched import look
from tests.support.world import World


def last_words(agent):
    return agent.told("holdup")[-1][1]


@pytest.mark.parametrize("kind", ["raised", "died", "hung", "aborted"])
def test_the_first_cause_twice_in_a_row_goes_behind_the_spares(world, kind):
    fleet = Fleet(world, "abcs", 3)
    assert [fleet.fail("b", kind), fleet.fail("b", kind, "ECC error")] == ["abc", "asc"]
    assert last_words(fleet.agents["b"]).endswith(
        "a spare for now, beside the 3 of generation 3; b is benched, and gets a seat only as a last resort, since it "
        "was the first cause twice in a row: ECC error"
    )
    assert [each["state"] for each in look(world, "members")["items"]] == ["running"] * 3 + ["benched"]
    for host in "asc":
        fleet.agents[host].close()
    assert not fleet.agents["b"].joining.error.failed
    assert fleet.standing == {}


def test_only_failures_count_and_only_those_that_are_the_hosts_own(world):
    fleet = Fleet(world, "abs", 2)
    assert [fleet.fail(host) for host in "abab"] == ["ab"] * 4
    assert [fleet.fail("a", "resize") for _ in range(2)] == ["ab"] * 2
    assert [fleet.fail("a", symptom=each) for each in ("lost_peer", "timed_out")] == ["ab"] * 2
    assert fleet.fail("b") == "as"


@pytest.mark.parametrize("reason", ["Lock wait timeout after 50 s", "SFTPError: Connection closed by peer"])
def test_the_words_of_a_reason_excuse_no_host(world, reason):
    fleet = Fleet(world, "abs", 2)
    assert [fleet.fail("a", reason=reason) for _ in range(2)] == ["ab", "sb"]


def test_members_that_have_not_asked_for_it_keep_their_seats(world):
    fleet = Fleet(world, "abs", 2, policy=None)
    assert [fleet.fail("b") for _ in range(3)] == ["ab"] * 3


def test_it_is_left_out_where_the_size_allows_and_is_no_reason_to_grow(world):
    fleet = Fleet(world, "abc", (2, 4))
    assert [fleet.fail("a"), fleet.fail("a")] == ["abc", "bc"]
    world.advance(60)
    assert fleet.agents["b"].told("waiting") == []
    fleet.add("d")
    world.advance(1)
    assert fleet.agents["b"].told("waiting") == [[3, 1]]
    assert fleet.fail("b", "resize") == "bcd"


def test_it_is_the_last_resort_and_nobody_waits(world):
    fleet = Fleet(world, "abs", 2)
    assert [fleet.fail("b"), fleet.fail("b")] == ["ab", "as"]
    fleet.agents.pop("a").bye()
    assert fleet.rejoin() == "bs"
    assert [(each["state"], each["has_seat"]) for each in look(world)["standing"]] == [("benched", True)]


def test_a_fault_that_follows_the_rank_clears_the_host_which_then_goes_behind_untried_spares(world):
    fleet = Fleet(world, "abst", 2)
    assert [fleet.fail("b"), fleet.fail("b"), fleet.fail("s")] == ["ab", "as", "as"]
    assert fleet.standing == {"b": "cleared"}
    assert [fleet.fail("s", "died"), fleet.fail("s", "died")] == ["as", "at"]


def test_another_fault_at_that_rank_clears_nobody(world):
    fleet = Fleet(world, "abs", 2)
    assert [fleet.fail("b"), fleet.fail("b"), fleet.fail("s", "died")] == ["ab", "as", "as"]
    assert fleet.standing == {"b": "benched"}


@pytest.mark.parametrize("rank", [0, 3, -1])
def test_a_bug_at_one_rank_never_costs_more_than_one_host(world, rank):
    fleet = Fleet(world, "abcdefgh", (1, 8), last_call=0.5)
    sizes = {len(fleet.fail(fleet.seated[rank])) for _ in range(30)}
    assert sizes == {7, 8}


def test_a_bug_on_every_rank_never_benches_more_than_half(world):
    fleet = Fleet(world, "abcdef", (1, 6))
    benched = []
    for turn in range(20):
        host = fleet.seated[1 + turn % 2]
        assert all([fleet.fail(host), fleet.fail(host)])
        benched.append(list(fleet.standing.values()).count("benched"))
    assert max(benched) == 3


def test_the_only_host_is_never_benched(world):
    fleet = Fleet(world, "a", 1)
    assert ([fleet.fail("a") for _ in range(3)], fleet.standing) == (["a"] * 3, {})


def test_standing_survives_restarts_of_the_server_and_of_the_agent(world):
    fleet = Fleet(world, "abc", (2, 3))
    fleet.fail("b")
    world.restart()
    assert fleet.fail("b") == "ac"
    fleet.agents["b"].bye()
    world.restart()
    assert "B is benched" in last_words(fleet.add("B"))
    assert fleet.fail("a", "resize") == "ac"
    assert fleet.operator("uncordon", "b") == "b was benched, and may take a seat again"
    world.advance(1)
    assert fleet.agents["a"].told("waiting")[-1] == [4, 1]


def test_a_cordon_replaces_a_host_and_spends_no_restart(world):
    fleet = Fleet(world, "abs", 2, max_restarts=0)
    assert fleet.operator("cordon", "A", "new fans") == "A is cordoned; job 'job' stops now, to go on without it"
    assert fleet.rejoin() == "sb"
    assert str(fleet.agents["b"].ending) == "generation 1 of job 'job' ended: an operator cordoned A: new fans"
    assert last_words(fleet.agents["a"]) == "waiting to join job 'job': a is cordoned: new fans"
    assert fleet.agents["a"].told("spare")[-1] is True


def test_a_cordoned_host_is_no_last_resort_until_it_is_uncordoned(world):
    fleet = Fleet(world, "ab", 2)
    assert fleet.operator("cordon", "b", "").endswith(
        "the job then lacks 1 host, and waits for as long as its --join-timeout"
    )
    assert fleet.rejoin() == ""
    world.restart()
    assert "1 of 2 members came: 'a-0' on a; missing ranks: 1; cordoned: 'b-1' on b" in look(world)["joining"]["text"]
    fleet.operator("uncordon", "b")
    assert fleet.seated == "ab"


def test_the_only_member_can_be_cordoned_and_come_back(world):
    fleet = Fleet(world, "a", 1, policy=Policy(restart_backoff=5))
    fleet.operator("cordon", "a", "")
    assert fleet.rejoin() == ""
    fleet.operator("uncordon", "a")
    assert [fleet.seated, fleet.fail("a"), fleet.fail("a")] == ["a", "a", ""]


def test_a_cordoned_spare_is_no_reason_to_grow(world):
    fleet = Fleet(world, "a", (1, 2))
    fleet.add("b")
    world.advance(1)
    assert fleet.operator("cordon", "b", "") == "b is cordoned"
    world.advance(1)
    assert fleet.agents["a"].told("waiting") == [[1, 1], [1, 0]]


def test_a_name_that_may_be_a_mistake_is_pointed_out(world):
    fleet = Fleet(world, ["node1.cluster", "other"], 2)
    told = "otter is cordoned; job 'job' has no host of that name now (did you mean other?)"
    assert fleet.operator("cordon", "otter", "") == told
    with pytest.raises(rdzv.InvalidRequest, match=r"oter is neither cordoned nor benched .*did you mean otter\?"):
        fleet.operator("uncordon", "oter")


@pytest.mark.parametrize(("typed", "host"), [("node1", "node1.example"), ("Node1.example.", "node1")])
def test_a_cordon_finds_its_host_with_or_without_the_domain(world, typed, host):
    fleet = Fleet(world, [host, "node10.example"], (1, 2))
    assert "to go on without it" in fleet.operator("cordon", typed, "")
    world.advance(1)
    fleet.rejoin()
    assert [agent.joining.done for agent in fleet.agents.values()] == [False, True]
    assert "may take a seat again" in fleet.operator("uncordon", host)


def test_a_cordon_that_fits_several_hosts_is_refused_and_an_address_is_never_shortened(world):
    fleet = Fleet(world, ["node1.east", "node1.west", "10.0.0.1"], 3)
    with pytest.raises(rdzv.InvalidRequest, match=r"node1 could be any of node1\.east, node1\.west"):
        fleet.operator("cordon", "node1", "")
    assert "has no host of that name" in fleet.operator("cordon", "10", "")


def test_a_cordon_outlasts_the_jobs_end_until_the_job_is_dropped(world):
    fleet = Fleet(world, "a", 1)
    fleet.operator("cordon", "b", "")
    fleet.agents["a"].close()
    fleet.agents["a"].bye()
    world.advance(3600)
    assert fleet.standing == {"b": "cordoned"}
    fleet.operator("drop_job", "")
    assert fleet.standing == {}


def test_cordons_count_against_the_jobs_memory():
    fleet = Fleet(World(max_job_bytes=20_000), "a", 1)
    with pytest.raises(rdzv.LimitError, match="--max-job-bytes"):
        [fleet.operator("cordon", f"node{index}", "") for index in range(100)]


def test_a_host_that_fails_its_check_gives_up_its_seat_at_once_and_gets_the_outcome(world):
    fleet = Fleet(world, "abs", 2)
    unfit = fleet.agents.pop("b")
    unfit.abort("raised")
    assert fleet.rejoin() == ""
    assert unfit.send("host_check", "b", "no GPU").result is True
    assert (fleet.seated, fleet.standing) == ("as", {"b": "unfit"})
    fleet.agents["a"].abort(final=True)
    world.advance(1)
    assert unfit.send("host_check", "b", None).error.failed
    assert fleet.standing == {}


def test_those_who_wait_for_more_hosts_are_told_of_unfit_ones(world):
    fleet = Fleet(world, "a", 2)
    assert world.peer().send("host_check", "b", "its check exited with code 1\nno GPU").result is False
    assert str(fleet.agents["a"].joining.cancel().error).endswith("; unfit: b (its check exited with code 1)")


def cause_of(fleet):
    return next(each["cause"] for each in look(fleet.world)["generations"] if each["cause"])


def test_the_same_error_from_two_hosts_blames_neither(world):
    fleet = Fleet(world, "abcs", 3)
    for _ in range(3):
        fleet.agents["b"].abort("raised", "EOFError", signature="eof")
        world.advance(0.8)
        assert fleet.fail("c", signature="eof") == "abc"
    cause = cause_of(fleet)
    assert (cause["rank"], cause["host"], cause["kind"], fleet.standing) == (-1, "", "raised", {})
    assert cause["text"].startswith("no host is at fault, as c had the same error; rank 1 ('b-1' on b) failed: EOF")


def test_another_error_on_a_second_host_excuses_nobody(world):
    fleet = Fleet(world, "abs", 2)
    for _ in range(2):
        fleet.agents["b"].abort("raised", signature="disk")
        fleet.fail("a", signature="other")
    assert (cause_of(fleet)["host"], fleet.standing) == ("b", {"b": "benched"})


@pytest.mark.parametrize("signature", ["full", ""])
def test_an_error_that_follows_the_rank_benches_no_further_host(world, signature):
    fleet = Fleet(world, "abst", 2)
    seats = []
    for _ in range(6):
        seats.append(fleet.fail(fleet.seated[0], signature=signature))
        world.restart()
    assert (seats, fleet.standing) == (["ab", *["sb"] * 5], {"a": "cleared"})
    assert [each["cause"]["host"] for each in look(world)["generations"][1:]] == [""] * 4 + ["a"] * 2


@pytest.mark.parametrize("policy", [BENCHING, None])
def test_the_same_error_from_one_host_after_another_blames_none_from_the_second_on(world, policy):
    fleet = Fleet(world, "abcs", 3, policy)
    assert [fleet.fail(host, signature="eof") for host in "abbcc"] == ["abc"] * 5
    assert [each["cause"]["host"] for each in look(world)["generations"][1:]] == [""] * 4 + ["a"]


def test_a_host_that_goes_on_having_that_error_alone_is_benched_after_all(world):
    fleet = Fleet(world, "abs", 2)
    assert [fleet.fail(host, signature="io") for host in "abbb"] == ["ab", "ab", "ab", "as"]
    assert (fleet.fail("a", signature="io"), fleet.standing) == ("as", {"b": "cleared"})


def test_the_same_error_elsewhere_after_much_new_work_is_a_new_fault(world):
    fleet = Fleet(world, "abs", 2, ttl=10_000)
    assert [fleet.fail("a", signature="io") for _ in range(2)] == ["ab", "sb"]
    world.advance(3600)
    fleet.fail("b", signature="io")
    assert (cause_of(fleet)["host"], fleet.standing) == ("b", {"a": "benched"})


def test_a_host_that_is_benched_for_another_error_stays_so(world):
    fleet = Fleet(world, "abcs", 3)
    assert [fleet.fail("a", "died") for _ in range(2)] == ["abc", "sbc"]
    assert [fleet.fail(host, signature="eof") for host in "bc"] == ["sbc"] * 2
    assert (cause_of(fleet)["host"], fleet.standing) == ("", {"a": "benched"})


def test_the_mark_of_a_host_that_has_gone_is_dropped_in_the_end_and_a_cordon_is_not(world):
    fleet = Fleet(world, "abcd", 2)
    fleet.fail("b"), fleet.fail("b")
    fleet.operator("cordon", "z", "")
    world.advance(3 * 3600)
    fleet.agents.pop("b").bye()
    world.advance(3599)
    assert fleet.standing == {"b": "benched", "z": "cordoned"}
    world.advance(3601)
    assert fleet.standing == {"z": "cordoned"}
