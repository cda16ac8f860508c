import asyncio
import enum
import math
from datetime import timedelta

import pytest

import rdzv
import rdzv.aio
import rendezvous
from tests.support.waiting import parked, peek, until


async def test_every_operation(client):
    store = client.store()
    await store.set("text", "é")
    await store.multi_set({"a": b"1", "b": bytearray(b"2")})
    await store.multi_set([("c", memoryview(b"3"))])
    await store.multi_set(["d"], ["4"])
    await store.append("a", "0")
    assert await store.get("text") == "é".encode()
    assert await store.multi_get(["a", "b", "c", "d"]) == [b"10", b"2", b"3", b"4"]
    assert (await store.add("a", -3), await store.add("fresh")) == (7, 1)
    assert await store.compare_set("lock", "x", "me") == (False, None)
    assert await store.compare_set("lock", None, "me") == (True, b"me")
    assert await store.compare_set("lock", None, "you") == (False, b"me")
    assert (await store.check("lock"), await store.check(["lock", "nope"])) == (True, False)
    assert (await store.delete("lock"), await store.delete("lock")) == (True, False)
    await store.wait(["a", "b"])
    assert (await store.keys(), await store.keys("f")) == (["a", "b", "c", "d", "fresh", "text"], ["fresh"])
    await store.queue_push("q", "first")
    await store.queue_push("q", "second")
    assert (await store.queue_pop("q"), await store.queue_len("q")) == (b"first", 1)


async def test_a_waiting_call_holds_up_no_other_on_its_connection(client, server):
    store = client.store()
    waiting = asyncio.ensure_future(store.get("late"))
    await until(lambda: parked(server) == 1)
    assert sorted(await asyncio.gather(*(store.add("n") for _ in range(50)))) == list(range(1, 51))
    await store.set("late", "here")
    assert await waiting == b"here"


async def test_a_timeout_is_for_one_call_and_leaves_no_waiter(client, server):
    store = client.store(timeout=math.inf)
    patient = asyncio.ensure_future(store.get("k"))
    with pytest.raises(TimeoutError, match=r"timed out after 0\.05 s waiting for key 'k'") as caught:
        await store.get("k", timeout=timedelta(milliseconds=50))
    assert (type(caught.value), caught.value.missing) == (rdzv.Timeout, [])
    assert parked(server) == 1
    await store.set("k", "v")
    assert await patient == b"v"


async def test_a_timeout_of_zero_tries_once(client):
    store = client.store()
    await store.queue_push("q", "item")
    assert await store.queue_pop("q", timeout=0) == b"item"
    with pytest.raises(rdzv.Timeout, match="an item in queue 'q'"):
        await store.queue_pop("q", timeout=0)


async def test_the_largest_value_passes_and_larger_ones_name_their_limit(client):
    store, largest = client.store(), bytes(range(256)) * 2**16
    await store.set("k", largest)
    with pytest.raises(rdzv.LimitError, match="--max-value-bytes"):
        await store.set("k", largest + b"!")
    with pytest.raises(rdzv.LimitError, match="--max-frame-bytes"):
        await client.store().multi_set(dict.fromkeys("abcd", largest))
    with pytest.raises(rdzv.LimitError, match="--max-key-bytes"):
        await store.get("k" * 8193)
    for count in (131_073, 200_000):
        with pytest.raises(rdzv.LimitError, match=f"is {count}, past .* 131072 .--max-request-keys"):
            await store.multi_set([str(number) for number in range(count)], [b""] * count)
    assert await store.get("k") == largest


async def test_a_closed_store_says_so_and_its_keys_stay(client, server):
    store = client.store()
    await store.set("k", "v")
    waiting = asyncio.ensure_future(store.get("never"))
    await until(lambda: parked(server) == 1)
    await store.close()
    for call in (waiting, store.get("k")):
        with pytest.raises(rdzv.Error, match="closed"):
            await call
    assert await client.store().get("k") == b"v"


async def test_a_token_comes_from_the_argument_or_the_environment(client, monkeypatch):
    with rendezvous.serve(token="s3cret") as guarded:
        with pytest.raises(rdzv.AuthError, match="RDZV_TOKEN"):
            await client.store(endpoint=guarded.endpoint).get("k")
        monkeypatch.setenv("RDZV_TOKEN", "s3cret\r\n")
        assert await client.store(endpoint=guarded.endpoint).add("n") == 1
        with pytest.raises(rdzv.AuthError, match="has another token"):
            await client.store(endpoint=guarded.endpoint, token="other").get("k")


def test_job_and_keys_may_be_spelt_loosely(server, monkeypatch):
    monkeypatch.setenv("RDZV_JOB", " job\n")
    with rdzv.Store() as loose, rdzv.Store("job", endpoint=f" tcp://{server.endpoint}/") as exact:
        loose.set(enum.Enum("Key", {"A": "a"}, type=str).A, "v")
        assert exact.get("a") == b"v"


@pytest.mark.parametrize("front_end", [rdzv, rdzv.aio])
async def test_a_store_that_is_dropped_ends_its_session(server, front_end):
    store = front_end.Store("job")
    if call := store.set("k", "v"):
        await call
    assert peek(server, lambda core: len(core.sessions)) == 1
    del store, call
    await until(lambda: peek(server, lambda core: not core.sessions))
