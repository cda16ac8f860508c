"""Timeouts: pytorch#75213, pytorch#195543 and pytorch#25769."""

import asyncio
import math
import signal
import socket
import struct
import threading
import time
from contextlib import suppress

import pytest

import rdzv
from rdzv.protocol.endpoints import Endpoint
from rdzv.protocol.framing import reply_frame
from rdzv.session.calls import Call
from rdzv.session.options import SessionOptions
from rdzv.session.session import Session
from rdzv.session.store_operations import StoreOperations
from tests.support.waiting import join_all_aio


async def test_every_waiter_of_80_learns_exactly_who_never_came(server):
    absent = [4, 23, 40]
    groups = await asyncio.gather(*(rdzv.aio.join("job", size=80, host=f"node{rank}") for rank in range(80)))
    waiters = [group for group in groups if group.rank not in absent]
    errors = await asyncio.gather(*(group.barrier(timeout=2) for group in waiters), return_exceptions=True)
    for error in errors:
        assert error.missing == absent
        assert [(absentee.rank, absentee.host) for absentee in error.absent] == [(r, f"node{r}") for r in absent]
        assert all(absentee.silent_seconds > 0 for absentee in error.absent)
        assert "on node23), last heard" in str(error)


async def test_a_late_member_is_named_at_one_limit_and_passes_within_another(server):
    hasty, patient, late = await join_all_aio(3)
    reading = asyncio.ensure_future(patient.store.get("k"))
    closing = asyncio.ensure_future(patient.close(timeout=60))
    with pytest.raises(rdzv.Timeout, match="after 1 s waiting in the exit barrier") as caught:
        await hasty.close(timeout=1)
    assert caught.value.missing == [2]
    await late.store.set("k", "kept its own limit")
    assert await reading == b"kept its own limit"
    assert await asyncio.gather(late.close(), closing, hasty.close()) == [None] * 3


@pytest.fixture(params=[("refuses", "refused"), ("resets", "refused"), ("is mute", "silence")], ids=lambda p: p[0])
def bad_port(request):
    manner, outage = request.param

    def reset_each():
        with suppress(OSError):
            while True:
                with listener.accept()[0] as connection:
                    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        if manner != "refuses":
            listener.listen()
        if manner == "resets":
            threading.Thread(target=reset_each, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", outage
        with suppress(OSError):
            listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.cases(quick=3)
async def test_a_call_to_a_bad_port_ends_at_its_deadline_and_says_how(client, bad_port):
    endpoint, outage = bad_port
    began = time.monotonic()
    with pytest.raises(rdzv.Unavailable, match=f"within 1 s: {endpoint}") as caught:
        await client.store(endpoint=endpoint, timeout=math.inf).get("k", timeout=1)
    assert 1 <= time.monotonic() - began < 4  # the exact end is checked below, on a clock that cannot be late
    assert caught.value.outage == outage


@pytest.mark.parametrize(("manner", "ends_at"), [("refuses", 1.0), ("is mute", 1.25)])
def test_a_call_ends_at_its_deadline_or_a_short_slack_after(manner, ends_at):
    session = Session(SessionOptions("job", [Endpoint("host", 1)], None, 600), run_callback=None, wall_clock_lead=0)
    call, now = Call(StoreOperations().get("k"), timeout=1, now=0, wake=lambda: None), 0
    session.submit(call, now)
    if manner == "refuses":
        session.connection_lost(ConnectionRefusedError(), now)
    else:
        session.connection_made("10.0.0.1", now)
    while not call.done:
        session.tick(now := session.wake_at)
    assert (now, type(call.error)) == (ends_at, rdzv.Unavailable)


async def test_a_deadline_holds_against_a_frozen_server_and_the_client_recovers(client, daemon):
    a, b = await client.group(2, endpoint=daemon.endpoint)
    daemon.signal(signal.SIGSTOP)
    for call in (lambda: a.barrier(timeout=0.2), lambda: a.store.set("k", bytes(15_000_000), timeout=0.2)):
        with pytest.raises(rdzv.Unavailable, match="silent"):
            await call()
    daemon.signal(signal.SIGCONT)
    await asyncio.gather(a.barrier(), b.barrier())
    with pytest.raises(rdzv.Timeout):
        await b.barrier(timeout=0.1)
    await client.end()


def test_a_pause_of_the_client_is_not_blamed_on_the_server():
    """As when the GIL is held at the deadline: the answer to the cancel is in the socket, and the timer runs first."""
    session = Session(SessionOptions("job", [Endpoint("host", 1)], None, 600), run_callback=None, wall_clock_lead=0)
    call = Call(StoreOperations().get("k"), timeout=1, now=0, wake=lambda: None)
    session.submit(call, 0)
    session.connection_made("10.0.0.1", 0)
    session.receive(reply_frame(0, "challenge"), 0)
    session.tick(1)
    session.tick(3)
    session.receive(reply_frame(call.id, "error", rdzv.Timeout("timed out").to_wire()), 3)
    assert type(call.error) is rdzv.Timeout
