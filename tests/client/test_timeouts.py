"""The time limit that the client and the service put around a step."""

import asyncio

import pytest

from rdzv.aio.timeouts import within


@pytest.mark.parametrize("turns", range(4))
async def test_a_cancellation_that_comes_as_the_step_ends_is_not_lost(turns):
    step = asyncio.get_running_loop().create_future()

    async def retry():
        with pytest.raises(ConnectionError):
            await within(60, step)
        await asyncio.Event().wait()

    task = asyncio.create_task(retry())
    await asyncio.sleep(0)
    step.set_exception(ConnectionError())
    for _ in range(turns):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task], timeout=10)
    assert task.cancelled()


async def test_a_step_that_is_late_has_ended_when_the_caller_hears():
    step = asyncio.create_task(asyncio.Event().wait())
    with pytest.raises(TimeoutError):
        await within(0.01, step)
    assert step.cancelled()
