"""`should_stop` on members that have no agent."""

import asyncio
import random
import time
from itertools import count

import pytest

import rdzv
from rdzv.aio.link import Link
from rdzv.session.options import session_options
from rendezvous.operations import restart_job
from tests.support.waiting import in_background, join_all, peek, until


async def restart(job="job"):
    link = Link(session_options(job, None, None, None, 60))
    await link.call(restart_job(""), None)
    await link.close()


async def test_it_sends_nothing_until_a_stop_is_asked_for_and_then_the_job_goes_on(client):
    a, b = groups = await client.group(2, ttl=600)
    before = a.traffic
    assert [await a.should_stop(step) for step in (10, 20, 30)] + [await b.should_stop(10)] == [False] * 4
    assert a.traffic == before
    with pytest.raises(TypeError, match="integer"):
        await a.should_stop(1.5)

    await restart()
    await until(lambda: all(group.traffic.messages_received == before.messages_received + 2 for group in groups))
    assert [await b.should_stop(step) for step in (20, 30, 40, 40)] == [False, False, True, True]
    assert await a.should_stop(40)
    for ending in await asyncio.gather(a.close(), b.close(), return_exceptions=True):
        assert (ending.kind, ending.reason) == (
            "resize",
            "an operator asked for a restart; the workers stopped at step 40",
        )
    a, b = await asyncio.gather(a.rejoin(), b.rejoin())
    assert (await a.should_stop(50), a.restarts) == (False, 0)


@pytest.mark.cases(quick=1)
async def test_a_failure_before_the_step_is_agreed_is_raised(client, proxy):
    a, _ = await asyncio.gather(
        client.join(size=2, name="a"), client.join(size=2, name="b", endpoint=proxy.endpoint, ttl=1)
    )
    await a.should_stop(1)
    proxy.mute()
    await restart()
    await until(lambda: a._state.stop.is_asked)
    with pytest.raises(rdzv.GroupFailed, match=r"'b'.* died"):
        await a.should_stop(2)


@pytest.mark.parametrize("seed", range(20))
async def test_threads_that_race_with_the_notice_stop_at_one_step(server, seed):
    """They are not tied to each other, their steps have gaps, and they start again at each epoch."""

    def train(group):
        chance = random.Random(seed + group.rank)
        positions = ((epoch, step) for epoch in count() for step in range(0, 50, 7))
        while not group.should_stop((position := next(positions))[1]):
            if chance.random() < 0.1:
                time.sleep(0)
        return position

    groups = await asyncio.to_thread(join_all, 3)
    trainings = [asyncio.wrap_future(in_background(train, group)) for group in groups]
    await until(lambda: groups[0]._state.stop._position[0] > 0)
    await restart()
    assert len(set(await asyncio.gather(*trainings))) == 1
    for group in groups:
        await asyncio.to_thread(group.leave)


async def test_the_exit_barrier_waits_for_a_save_that_was_asked_for(server, client):
    quick, saving = await client.group(2, exit_timeout=0.01)
    for group in (quick, saving):
        await group.should_stop(0)
    await restart()
    await until(lambda: peek(server, lambda core: core.jobs.by_name["job"].planned_stop.last_position))
    assert [await group.should_stop(1) for group in (quick, saving)] == [True, True]
    waiting = asyncio.ensure_future(quick.close())
    with pytest.raises(rdzv.Timeout):
        await saving.store.get("fifty exit timeouts pass", timeout=0.5)
    assert not waiting.done()
    for ending in await asyncio.gather(waiting, saving.close(), return_exceptions=True):
        assert "the workers stopped at step 1" in ending.reason
