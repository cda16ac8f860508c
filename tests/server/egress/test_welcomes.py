"""A joining member's welcome waits a moment for its seat."""

from unittest.mock import patch

import pytest

from rendezvous.server.egress.fan_out import HeldWelcomes
from tests.support.world import World


class WorldWithEgress(World):
    def __init__(self):
        super().__init__()
        self.welcomes = HeldWelcomes()

    def take_batch(self):
        self.welcomes.rearrange(batch := super().take_batch(), self.now)
        return batch

    def advance(self, seconds):
        super().advance(seconds)
        self.settle()  # the driver's tick


@pytest.fixture
def world():
    return WorldWithEgress()


def in_one_batch(world, work):
    with patch.object(world, "settle"):
        result = work()
    world.settle()
    return result


def arrive(world, name, size=2, ttl=15):
    return in_one_batch(world, lambda: world.applicant(name, size, ttl=ttl))


def test_it_comes_with_the_seat_and_only_once(world):
    first = arrive(world, "a")
    world.advance(0.9)
    assert not first.received
    second = arrive(world, "b")
    world.advance(5)
    assert [(len(peer.told("welcome")), peer.seat.rank) for peer in (first, second)] == [(1, 0), (1, 1)]


def test_it_waits_a_second_at_most_for_each(world):
    peers = []
    for name in "abc":
        peers.append(arrive(world, name, size=9))
        world.advance(0.4)
    for welcomed in (1, 2, 3):
        assert [bool(peer.told("welcome")) for peer in peers] == [True] * welcomed + [False] * (3 - welcomed)
        world.advance(0.4)


def test_a_client_that_must_soon_send_heartbeats_gets_it_at_once(world):
    assert arrive(world, "a", ttl=5).told("welcome")


def test_it_goes_before_anything_else_that_the_client_is_told(world):
    peer = arrive(world, "a")
    peer.ping()
    assert [kind for kind, _ in peer.events] == ["welcome", "pong"]


def test_a_second_connection_gets_it_at_once_and_once(world):
    peer = arrive(world, "a")
    peer.disconnect()
    assert in_one_batch(world, peer.connect).told("welcome")
    world.advance(2)
    assert len(peer.told("welcome")) == 1
