"""The benchmark of memory on Dask: data four times a worker's limit, with rdzv and the plain way."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Sequence
from statistics import median
from typing import Any

import dask
import numpy as np
from distributed import Client, wait
from sklearn.linear_model import SGDRegressor

import rdzv
from loadtest.dask_meter import Reading, measure
from loadtest.figures import Figures, spread, table
from loadtest.hosts import CheckFailed
from rdzv.dask import local_partitions, read_ahead, run_gang

_MB = 1_000_000
_MEMORY_LIMIT, _PARTITION_BYTES, _COLUMNS = 600 * _MB, 25 * _MB, 100
_PARTITIONS = 4 * _MEMORY_LIMIT // _PARTITION_BYTES
_WINDOW = 3
_SLOWNESS_SECONDS = 0.15  # added to each partial_fit
_PREFIX = "partition-"
_PEAK_RATIO_MAX = 0.33


def benchmark(runs: int) -> Figures:
    windowed, graph = _side_by_side(runs, _fit_with_read_ahead, _fit_as_one_graph)
    local, arguments = _side_by_side(runs, _sum_local_partitions, _sum_arguments)
    rows = [
        _row(f"`partial_fit` with `read_ahead(window={_WINDOW})`", windowed),
        _row("`partial_fit` as one Dask graph", graph),
        _row("A pass over `local_partitions`", local),
        _row("A pass over partitions as arguments", arguments),
    ]
    peak_ratio = median(ours.peak_bytes / plain.peak_bytes for ours, plain in zip(local, arguments, strict=True))
    verdicts = {
        "Read-ahead spills nothing": not any(reading.spilled_bytes for reading in windowed),
        f"Read-ahead holds at most {_WINDOW} partitions": all(0 < each.most_held <= _WINDOW for each in windowed),
        f"Local partitions peak at {peak_ratio:.2f} of the memory of arguments: within {_PEAK_RATIO_MAX}": (
            peak_ratio <= _PEAK_RATIO_MAX
        ),
    }
    return table(("Work", "Most partitions held", "Spilled, MB", "Worker peak, MB", "Seconds"), rows), verdicts


def _side_by_side(runs: int, *ways: Callable[[Client], Any]) -> list[Sequence[Reading]]:
    rounds = [[measure(way, _MEMORY_LIMIT, _PREFIX) for way in ways] for _ in range(runs)]
    for ours, plain in rounds:
        if not np.allclose(ours.result, plain.result):
            raise CheckFailed(f"{ways[0].__name__} and {ways[1].__name__} gave different results")
    return list(zip(*rounds, strict=True))


def _row(title: str, readings: Sequence[Reading]) -> tuple[str, ...]:
    return (
        title,
        str(max(reading.most_held for reading in readings)),
        f"{max(reading.spilled_bytes for reading in readings) / _MB:.0f}",
        f"{max(reading.peak_bytes for reading in readings) / _MB:.0f}",
        spread([reading.seconds for reading in readings]),
    )


def _load(seed: int) -> Any:
    return np.random.default_rng(seed).random((_PARTITION_BYTES // 8 // _COLUMNS, _COLUMNS))


def _partitions() -> list[Any]:
    return [dask.delayed(_load)(seed, dask_key_name=f"{_PREFIX}{seed}") for seed in range(_PARTITIONS)]


def _slow_partial_fit(model: SGDRegressor, partition: Any) -> SGDRegressor:
    time.sleep(_SLOWNESS_SECONDS)
    return model.partial_fit(partition, partition[:, 0] - partition[:, 1])


def _fit(partitions: Iterable[Any]) -> SGDRegressor:
    model = SGDRegressor(random_state=0)
    for partition in partitions:
        _slow_partial_fit(model, partition)
    return model


def _fit_with_read_ahead(client: Client) -> Any:
    return client.submit(_fit, read_ahead(_partitions(), window=_WINDOW)).result().coef_


def _fit_as_one_graph(client: Client) -> Any:
    model = SGDRegressor(random_state=0)
    for partition in _partitions():
        model = dask.delayed(_slow_partial_fit)(model, partition)
    return client.compute(model).result().coef_


def _sum(group: rdzv.Group, partitions: Iterable[Any]) -> float:
    return float(sum(partition.sum() for partition in partitions))


def _persisted(client: Client) -> list[Any]:
    futures: list[Any] = client.compute(_partitions())
    wait(futures)
    return futures


def _sum_local_partitions(client: Client) -> list[float]:
    return run_gang(client, _sum, local_partitions(_persisted(client)), max_restarts=0)


def _sum_arguments(client: Client) -> list[float]:
    return run_gang(client, _sum, _persisted(client), max_restarts=0)
