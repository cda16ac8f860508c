"""One XGBoost model from the rows of two processes. Start `rdzv-server`, and run this twice at once."""

import zlib

import numpy as np
import xgboost

import rdzv
from rdzv.handoff.xgboost import communicator

with rdzv.join("xgboost-training", size=2) as group, communicator(group):
    features = np.random.default_rng(group.rank).normal(size=(1000, 4))
    rows = xgboost.QuantileDMatrix(features, label=features[:, 0] + features[:, 1] > 0)
    model = xgboost.train({"objective": "binary:logistic", "eval_metric": "error"}, rows, num_boost_round=20)
    print(f"rank {group.rank}: model {zlib.crc32(model.save_raw()):08x}", model.eval(rows, "all"))
