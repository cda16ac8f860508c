import asyncio
import gc
import weakref

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import get_worker, secede, wait
from hypothesis import given
from hypothesis import strategies as st

import rdzv
from rdzv.dask import local_partitions, read_ahead, run_gang
from rdzv.dask.partitions import assign_partitions
from tests.backends.dask_cluster import cluster, dask_client, die, first_time, kill_worker  # noqa: F401
from tests.support.waiting import PATIENCE, in_background, wait_until

# ruff: noqa: F811 (the fixtures are imported)

ROWS = list(range(14))
COLUMNS = np.column_stack([ROWS] * 4)
COLLECTIONS = {
    "array": lambda client: da.from_array(COLUMNS, chunks=(2, 3)),
    "persisted-array": lambda client: client.persist(da.from_array(COLUMNS, chunks=(2, 4)) + 0),
    "dataframe": lambda client: frame(),
    "persisted-dataframe": lambda client: client.persist(frame() + 0),
    "from-persisted": lambda client: client.persist(frame() + 1) - 1,
    "delayed": lambda client: [dask.delayed(np.array)(rows) for rows in np.split(COLUMNS, 7)],
}


def frame():
    return dd.from_pandas(pd.DataFrame(COLUMNS, columns=list("abcd")), npartitions=7)


def rows_of(partitions):
    arrays = [np.asarray(partition) for partition in partitions]
    assert all(array.shape[1] == 4 for array in arrays)
    return [int(row) for array in arrays for row in array[:, 0]]


def two_passes(group, partitions):
    first = rows_of(partitions)
    assert rows_of(partitions) == first
    assert 2 * len(partitions) == len(first)
    return first


def held_keys(client):
    return {key for keys in client.has_what().values() for key in keys}


@pytest.mark.parametrize("source", [local_partitions, read_ahead])
@pytest.mark.parametrize("kind", COLLECTIONS)
def test_every_partition_is_seen_once_a_pass(dask_client, source, kind):
    shares = run_gang(dask_client, two_passes, source(COLLECTIONS[kind](dask_client)), max_restarts=0)
    assert sorted(shares[0] + shares[1]) == ROWS
    assert sorted(map(len, shares)) == [6, 8]


@pytest.mark.parametrize("source", [local_partitions, read_ahead])
def test_every_partition_is_seen_once_after_a_worker_is_lost(dask_client, tmp_path, source):
    def member(group, partitions):
        next(iter(partitions))
        if group.rank == 1 and first_time(tmp_path / "died"):
            die()
        return two_passes(group, partitions)

    data = da.from_array(COLUMNS, chunks=(2, 4)) + 0
    shares = run_gang(dask_client, member, source(data), size=2, max_restarts=1)
    assert (tmp_path / "died").exists()
    assert sorted(shares[0] + shares[1]) == ROWS


@pytest.mark.parametrize("source", [local_partitions, read_ahead])
def test_collections_are_read_together_and_released(dask_client, source):
    before = held_keys(dask_client)
    table, array = frame(), da.from_array(COLUMNS, chunks=(2, 4))
    data = source(table[["a", "b"]], -table["c"], array[:, 0] * 10)
    shares = run_gang(dask_client, lambda _, parts: [(x.a.iloc[0], y.iloc[0], z[0]) for x, y, z in parts], data)
    assert sorted(shares[0] + shares[1]) == [(row, -row, 10 * row) for row in ROWS[::2]]
    wait_until(lambda: held_keys(dask_client) <= before)


@pytest.mark.parametrize("source", [local_partitions, read_ahead])
def test_an_error_in_the_data_is_raised(dask_client, source):
    with pytest.raises(ZeroDivisionError):
        run_gang(dask_client, lambda _, parts: list(parts), source([dask.delayed(divmod)(1, 0)]), max_restarts=0)


@pytest.mark.parametrize("source", [local_partitions, read_ahead])
def test_a_member_that_only_reads_stops_with_its_attempt(dask_client, source):
    def member(group, partitions):
        while group.rank == 0:
            list(partitions)
        raise ValueError("bad batch")

    with pytest.raises(ValueError, match="bad batch"):  # the fixture sees to it that the reader has stopped
        run_gang(dask_client, member, source(frame()), max_restarts=0, stop_grace=10 * PATIENCE)


def test_local_futures_come_first_and_the_rest_are_fetched_and_not_kept(dask_client):
    def member(group, partitions):
        return [(value, f"part-{value}" in get_worker().data) for value in partitions]

    first, second = sorted(dask_client.nthreads())
    homes = [first] * 5 + [second]
    futures = [dask_client.submit(int, n, key=f"part-{n}", workers=[home]) for n, home in enumerate(homes)]
    assert run_gang(dask_client, member, local_partitions(futures)) == [
        [(0, True), (1, True), (2, True)],
        [(5, True), (3, False), (4, False)],
    ]
    assert dask_client.gather(futures) == list(range(6))


def test_a_small_gang_goes_to_the_data_and_a_member_may_have_none(dask_client):
    for worker in dask_client.nthreads():
        data = local_partitions(dask_client.scatter([worker], workers=[worker]))
        assert run_gang(dask_client, lambda group, parts: [group.name, *parts], data, size=1) == [[worker] * 2]
        assert sorted(run_gang(dask_client, lambda _, parts: list(parts), data)) == [[], [worker]]
    assert run_gang(dask_client, lambda _, parts: list(parts), local_partitions([])) == [[], []]


def test_a_persisted_dataframe_is_not_held_twice(dask_client):
    table = dask_client.persist(frame() * 3)
    wait(table)
    before = dask_client.run(lambda dask_worker: set(dask_worker.data))
    during = run_gang(dask_client, lambda *_: set(get_worker().data), local_partitions(table))
    assert set.union(*during) <= set.union(*before.values())


def test_partitions_can_be_spilled_while_they_are_read(dask_client):
    async def spill_all(worker):
        while worker.data.fast:
            worker.data.evict()

    def member(group, partitions):
        worker, in_memory = get_worker(), []
        for partition in partitions:
            in_memory.append(weakref.ref(partition))
            del partition
            asyncio.run_coroutine_threadsafe(spill_all(worker), worker.loop.asyncio_loop).result()
            assert [reference() is None for reference in in_memory] == [True] * len(in_memory)
        return len(in_memory)

    data = local_partitions(dask_client.map(np.ones, range(1000, 1006)))
    assert run_gang(dask_client, member, data, max_restarts=0) == [3, 3]


def test_a_partition_lost_outside_the_gang_is_computed_again(dask_client, tmp_path):
    def member(group, partitions):
        (tmp_path / "started").touch()
        wait_until((tmp_path / "go").exists)
        return list(partitions)

    inside, outside = dask_client.nthreads()
    futures = [
        dask_client.submit(int, n, workers=[home], allow_other_workers=True, pure=False)
        for n, home in enumerate([inside, inside, outside])
    ]
    gang = in_background(run_gang, dask_client, member, local_partitions(futures), size=1, max_restarts=0)
    wait_until((tmp_path / "started").exists)
    (holder,) = dask_client.who_has(futures)[futures[2].key]
    kill_worker(dask_client, holder)
    (tmp_path / "go").touch()
    assert gang.result(PATIENCE) == [[0, 1, 2]]


def test_scattered_data_that_is_lost_is_an_error_and_not_a_shorter_pass(dask_client):
    futures = [dask_client.scatter(worker, workers=[worker]) for worker in dask_client.nthreads()]
    with pytest.raises(rdzv.Error, match="is gone, and Dask cannot compute it again"):
        run_gang(dask_client, lambda group, _: die() if group.rank else group.barrier(), local_partitions(futures))


@given(st.lists(st.sets(st.sampled_from("abcxy"), max_size=3), max_size=20), st.integers(1, 4))
def test_a_deal_is_complete_even_and_local_first(holders, size):
    workers = "abcd"[:size]
    shares = assign_partitions(holders, workers)
    assert sorted(index for share in shares for index in share) == list(range(len(holders)))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1
    for worker, share in zip(workers, shares, strict=True):
        local = [worker in holders[index] for index in share]
        assert local == sorted(local, reverse=True)
        if all(len(each) <= 1 for each in holders):
            assert sum(local) >= min(holders.count({worker}), len(holders) // size)


def recorded_loads(folder, count):
    def load(index):
        (folder / str(index)).touch()
        return index

    return [dask.delayed(load)(index, dask_key_name=f"load-{folder.name}-{index}") for index in range(count)]


def loads_known(client, folder):
    return [key for key in list(client.cluster.scheduler.tasks) if str(key).startswith(f"load-{folder.name}")]


@pytest.mark.parametrize("window", [1, 3])
def test_the_window_slides_and_never_holds_more_than_its_size(dask_client, tmp_path, window):
    scheduler, seen = dask_client.cluster.scheduler, []
    for index in read_ahead(recorded_loads(tmp_path, 8), window=window):
        ahead = set(range(min(index + window, 8)))
        wait_until(lambda: {int(path.name) for path in tmp_path.iterdir()} == ahead)  # noqa: B023
        seen.append(index)
    assert seen == list(range(8))
    wait_until(lambda: not loads_known(dask_client, tmp_path))

    wanted, counts = {}, []
    for key, _, state, *_ in list(scheduler.transition_log):
        if str(key).startswith(f"load-{tmp_path.name}"):
            wanted[key] = state in ("waiting", "queued", "processing", "memory")
            counts.append(sum(wanted.values()))
    assert max(counts) == window


def test_a_slow_load_does_not_hold_up_those_behind_it(dask_client, tmp_path):
    def after_the_third():
        secede()
        return wait_until((tmp_path / "2").exists) and 1

    first, _, third = recorded_loads(tmp_path, 3)
    assert list(read_ahead([first, dask.delayed(after_the_third)(), third], window=2)) == [0, 1, 2]


def test_a_pass_that_is_cut_short_releases_its_window(dask_client, tmp_path):
    for _ in read_ahead(recorded_loads(tmp_path, 8), window=3):
        wait_until(lambda: len(loads_known(dask_client, tmp_path)) == 3)
        break
    wait_until(lambda: not loads_known(dask_client, tmp_path))


def test_a_member_that_ends_releases_a_pass_that_is_still_referred_to(dask_client, tmp_path):
    def member(group, partitions):
        get_worker().unfinished_pass = unfinished = iter(partitions)
        return next(unfinished)

    assert run_gang(dask_client, member, read_ahead(recorded_loads(tmp_path, 8), window=3)) == [0, 1]
    wait_until(lambda: not loads_known(dask_client, tmp_path))


def test_read_ahead_keeps_what_was_persisted_and_says_when_it_was_dropped(dask_client, tmp_path):
    def consume(partitions, go):
        wait_until(go.exists)
        return rows_of(partitions)

    def shifted():
        array = da.from_array(COLUMNS, chunks=(2, 4))
        least = dask_client.persist(array.min())
        wait(least)
        return read_ahead(array - least), least.name

    (tmp_path / "now").touch()
    shares = run_gang(dask_client, two_passes, shifted()[0], max_restarts=0)
    assert sorted(shares[0] + shares[1]) == ROWS
    data, name = shifted()
    gc.collect()
    assert dask_client.submit(consume, data, tmp_path / "now").result(PATIENCE) == ROWS

    consumer = dask_client.submit(consume, data, tmp_path / "dropped")
    del data
    gc.collect()
    wait_until(lambda: (name,) not in dask_client.cluster.scheduler.tasks)
    (tmp_path / "dropped").touch()
    with pytest.raises(rdzv.Error, match=r"no longer holds.*keep the result of read_ahead"):
        consumer.result(PATIENCE)


def test_consumers_in_plain_tasks_do_not_starve_their_loads(dask_client):
    consumers = [
        dask_client.submit(rows_of, read_ahead(frame()), workers=[worker], pure=False)
        for worker in dask_client.nthreads()
    ]
    assert [consumer.result(PATIENCE) for consumer in consumers] == [ROWS, ROWS]


@pytest.mark.parametrize("source", [local_partitions, read_ahead])
@pytest.mark.parametrize(
    ("collections", "error", "message"),
    [
        ([], TypeError, "there is no data"),
        ([COLUMNS], TypeError, "must be a Dask array or dataframe.*not ndarray"),
        ([dask.delayed(1)], TypeError, "or a list of futures or delayed values, not DelayedLeaf"),
        ([[COLUMNS]], TypeError, "holds futures or delayed values, not ndarray"),
        ([da.ones(4).sum()], ValueError, "no rows to divide"),
        ([da.ones(4, chunks=2), da.ones(4, chunks=1)], ValueError, r"equally many partitions.*\[2, 4\]"),
        ([da.ones(4, chunks=2), da.ones(4, chunks=3)], ValueError, "the same chunks of rows"),
    ],
)
def test_bad_data_is_refused(source, collections, error, message):
    with pytest.raises(error, match=message):
        source(*collections)


def test_misuse_is_refused(dask_client):
    with pytest.raises(ValueError, match="at least 1, not 0"):
        read_ahead(frame(), window=0)
    with pytest.raises(TypeError, match="window must be an integer"):
        read_ahead(frame(), window=2.5)
    with pytest.raises(TypeError, match="futures are loading already"):
        read_ahead(dask_client.map(abs, [1]))
    with pytest.raises(TypeError, match="must be an argument of run_gang"):
        list(local_partitions(frame()))
