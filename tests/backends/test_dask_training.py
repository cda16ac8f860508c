"""Real training on real clusters."""

import math
import re
import sys

import dask.array as da
import numpy as np
import pytest
import xgboost

from rdzv.dask import local_partitions, read_ahead, run_gang
from rdzv.handoff.xgboost import Batches, communicator
from tests.backends.dask_cluster import die, first_time, freeze, listeners, local_cluster, thawed_afterwards
from tests.backends.isolation import loopback_only  # noqa: F401
from tests.support.processes import ROOT

pytestmark = pytest.mark.usefixtures("loopback_only")

ROUNDS = 10
FEATURES = np.random.default_rng(0).integers(0, 10, size=(1200, 3)).astype(float)
LABELS = FEATURES[:, 0] * FEATURES[:, 1]


class DieHalfway(xgboost.callback.TrainingCallback):
    def __init__(self, marker):
        self.marker = marker

    def after_iteration(self, model, epoch, evals_log):
        if epoch == ROUNDS // 2 and first_time(self.marker):
            die()


def train(group, partitions, folder=None):
    """With a `folder`, rank 0 is killed once, with the tracker, and then the last rank is."""
    victim = folder and {"attempt1": 0, "attempt2": group.size - 1}.get(group.job.rpartition(".")[2])
    callbacks = [DieHalfway(folder / group.job)] if group.rank == victim else []
    with communicator(group):
        rows = xgboost.QuantileDMatrix(Batches(group, partitions))
        return xgboost.train({"nthread": 1}, rows, ROUNDS, callbacks=callbacks), rows.num_row()


def dask_arrays(rows):
    return da.from_array(FEATURES, chunks=(rows, 3)) + 0, da.from_array(LABELS, chunks=rows) + 0


def check_models(results):
    alone = xgboost.train({"nthread": 1}, xgboost.QuantileDMatrix(FEATURES, LABELS), ROUNDS)
    assert sum(rows for _, rows in results) == len(FEATURES)
    for model, _ in results:
        np.testing.assert_allclose(model.inplace_predict(FEATURES), alone.inplace_predict(FEATURES), atol=1e-3)


def test_xgboost_finishes_after_workers_are_killed_in_the_middle(tmp_path, caplog):
    with local_cluster(n_workers=3) as client:
        results = run_gang(client, train, local_partitions(*dask_arrays(100)), tmp_path, size=(2, 3), max_restarts=2)
    assert len(list(tmp_path.glob("gang-*"))) == 2
    assert not re.search("does not stop|held up a gang", caplog.text)  # no survivor was stuck
    check_models(results)


class FreezeHalfway(xgboost.callback.TrainingCallback):
    def __init__(self, folder):
        self.folder = folder

    def after_iteration(self, model, epoch, evals_log):
        if epoch == ROUNDS // 2 and first_time(self.folder / "froze"):
            freeze(self.folder)


@pytest.mark.parametrize("source", [local_partitions, read_ahead])
@pytest.mark.cases(quick=1, long=0)
def test_xgboost_finishes_on_a_full_gang_after_a_worker_freezes(tmp_path, caplog, source):
    def member(group, partitions):
        callbacks = [FreezeHalfway(tmp_path)] if group.rank == 1 else []
        with communicator(group, timeout=math.inf):  # so only the failure of the group can free the survivors
            rows = xgboost.QuantileDMatrix(Batches(group, partitions))
            return xgboost.train({"nthread": 1}, rows, ROUNDS, callbacks=callbacks), rows.num_row()

    with local_cluster(n_workers=3) as client, thawed_afterwards(tmp_path):
        results = run_gang(client, member, source(*dask_arrays(100)), size=3, ttl=3, stop_grace=0, max_restarts=1)
    assert re.search(r"attempt 1 of 2 .* rank 1 .* died: nothing heard", caplog.text)
    assert len(results) == 3
    assert set(re.findall(r"was (\w+) and held up a gang", caplog.text)) <= {"frozen"}  # no survivor was stuck
    check_models(results)


@pytest.mark.filterwarnings("ignore:.*Empty dataset")
@pytest.mark.parametrize("source", [local_partitions, read_ahead])
def test_xgboost_trains_with_an_empty_member_on_workers_that_share_a_process(source):
    with local_cluster(n_workers=3, processes=False, protocol="tcp") as client:
        results = run_gang(client, train, source(*dask_arrays(600)), max_restarts=0)
    assert sorted(rows for _, rows in results) == [0, 600, 600]
    check_models(results)


@pytest.mark.parametrize("name", ["dask_xgboost.py", "dask_partial_fit.py"])
def test_examples(processes, name):
    output = processes.start(sys.executable, ROOT / "examples" / name).succeeds(150)
    assert float(re.search(r"accuracy (\S+)", output)[1]) > 0.97


@pytest.mark.parametrize(("host", "bound"), [("127.0.0.2", "127.0.0.2"), (None, "127.0.0.1")], ids=["tcp", "inproc"])
def test_the_server_and_the_members_use_the_clusters_interface(host, bound, monkeypatch):
    monkeypatch.setattr("distributed.comm.inproc.global_manager._ip", "127.0.0.1")  # or Dask looks for a route out
    with local_cluster(processes=False, host=host, protocol="tcp" if host else "inproc") as client:
        before = listeners()
        results = run_gang(client, lambda group: (group.master_addr, listeners()), max_restarts=0)
    address, during = results[0]
    assert address == bound
    assert [listener.ip for listener in during - before] == [bound]
