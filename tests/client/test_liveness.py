"""When heartbeats go out."""

import math
import random
import time

import pytest

import rdzv
import rdzv.aio
from rdzv.session.liveness import Liveness


def idle_since(wall_time, uptime):
    """On a host whose monotonic clock says `uptime` at that time."""
    liveness = Liveness(ttl=15, server_timeout=60, wall_clock_lead=wall_time - uptime)
    liveness.welcomed, liveness.sent_at, liveness.heard_at = True, uptime, uptime
    return liveness


def test_the_heartbeats_of_many_hosts_share_a_few_moments_and_are_never_late():
    chance, moments = random.Random(0), set()
    for _ in range(4000):
        wall_time, uptime = 1.8e9 + chance.uniform(0, 5), chance.uniform(0, 1e6)
        delay = idle_since(wall_time, uptime).heartbeat_at - uptime
        assert 4.749 < delay <= 5
        moments.add(round(wall_time + delay, 3))
    assert len(moments) == 20


def test_heartbeats_are_no_more_frequent_for_that():
    liveness = idle_since(1.8e9 + 0.1, 77.7)
    first = liveness.heartbeat_at
    for _ in range(100):
        liveness.pinged(liveness.heartbeat_at + 0.001)
        liveness.heard_at = liveness.sent_at + 0.001
        liveness.answered()
    assert liveness.heartbeat_at - first == pytest.approx(500)


@pytest.mark.parametrize("store", [rdzv.Store, rdzv.aio.Store])
def test_each_front_end_tells_its_session_of_the_wall_clock(store, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1000.0)
    monkeypatch.setattr(time, "monotonic", lambda: 30.0)
    assert store("job")._link.session._liveness._wall_clock_lead == 970


def test_a_silent_connection_is_not_pinged_again_an_instant_before_it_is_dropped():
    liveness = idle_since(1.8e9 + 0.1, 77.7)
    liveness.pinged(liveness.heartbeat_at + 0.004)
    assert liveness.reconnect_at <= liveness.heartbeat_at


def test_the_server_timeout_counts_from_when_the_server_last_heard():
    liveness = Liveness(ttl=15, server_timeout=14, wall_clock_lead=0)
    liveness.welcomed = True
    liveness.pinged(liveness.heartbeat_at)
    assert liveness.give_up_at == 14


def test_only_an_answer_to_a_request_on_this_connection_renews_an_agents_lease():
    liveness = Liveness(ttl=15, server_timeout=math.inf, wall_clock_lead=0, keeps_lease=True)
    liveness.connected_at, liveness.welcomed = 0, True
    liveness.pinged(5)
    liveness.ponged(is_seat_known=True)
    liveness.connection_ended(7)
    liveness.connected_at, liveness.welcomed = 8, True
    liveness.confirmed(6)
    assert (liveness.lease[:2], liveness.heartbeat_at) == ((5, 7), 8)
    liveness.pinged(8)
    liveness.ponged(is_seat_known=True)
    assert liveness.lease[:2] == (8, math.inf)
