"""XGBoost on a Dask cluster, as a gang that runs again if a worker is lost: `python examples/dask_xgboost.py`."""

from collections.abc import Iterable
from typing import Any

import dask.array as da
import xgboost
from distributed import Client

import rdzv
from rdzv.dask import local_partitions, run_gang
from rdzv.handoff.xgboost import Batches, communicator


def train(group: rdzv.Group, partitions: Iterable[Any]) -> xgboost.Booster:
    with communicator(group):
        rows = xgboost.QuantileDMatrix(Batches(group, partitions))
        return xgboost.train({"objective": "binary:logistic"}, rows, num_boost_round=20)


if __name__ == "__main__":
    features = da.random.default_rng(0).normal(size=(20_000, 4), chunks=(2_000, 4))
    labels = features[:, 0] + features[:, 1] > 0
    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
        model, *_ = run_gang(client, train, local_partitions(features, labels))
        predictions = features.map_blocks(model.inplace_predict, drop_axis=1, dtype=float) > 0.5
        print(f"accuracy {(predictions == labels).mean().compute():.3f}")
