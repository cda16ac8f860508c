"""`partial_fit` over data that need not fit in memory: `python examples/dask_partial_fit.py`."""

from collections.abc import Iterable
from typing import Any

import dask.array as da
from distributed import Client
from sklearn.linear_model import SGDClassifier

from rdzv.dask import read_ahead


def fit(partitions: Iterable[Any], epochs: int) -> SGDClassifier:
    model = SGDClassifier(random_state=0)
    for _ in range(epochs):
        for features, labels in partitions:
            model.partial_fit(features, labels, classes=[False, True])
    return model


if __name__ == "__main__":
    features = da.random.default_rng(0).normal(size=(100_000, 4), chunks=(5_000, 4))
    labels = features[:, 0] + features[:, 1] > 0
    with Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0") as client:
        model = client.submit(fit, read_ahead(features, labels, window=3), epochs=2).result()
        print(f"accuracy {model.score(features[:5_000].compute(), labels[:5_000].compute()):.3f}")
