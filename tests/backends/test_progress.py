"""Causes and stalls under the real Hydra, Lightning and Trainer."""

import re
import textwrap

import pytest

from loadtest.hangs import stalls
from tests.support import hangs

pytestmark = pytest.mark.timeout(600)

PATIENCE = 400


def cause_of(processes, source, *options):
    (script := processes.folder / "train.py").write_text(textwrap.dedent(source))
    shared = "--job=job", "--nnodes=2", "--max-restarts=0", "--stop-timeout=1", *options
    agents = [processes.agent(*shared, f"--host=node{n}", worker=[script], env={"HF_HUB_OFFLINE": 1}) for n in range(2)]
    assert [agent.wait(PATIENCE) for agent in agents] == [1, 1]
    cause = hangs.status()["generations"][0]["cause"]
    return cause["host"], cause["reason"].replace(f"{processes.folder}/", "")


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("time.sleep(600)", r"rank 1 on node1 is at train.py:8 in main, .* timed out waiting for others"),
        ("config.rate", r"rank 1 \(pid \d+\) exited with code 1 after catching .*ConfigAttributeError: Key 'rate'"),
    ],
    ids=["a rank is stuck", "a rank raises"],
)
def test_under_hydra(server, processes, fault, told):
    source = f"""\
        import datetime, time, hydra, torch, torch.distributed as dist
        @hydra.main(version_base=None)
        def main(config):
            dist.init_process_group("gloo")
            dist.barrier()
            group = dist.new_group(timeout=datetime.timedelta(seconds=5))
            if dist.get_rank():
                {fault}
            dist.all_reduce(torch.ones(8), group=group)
        main()
    """
    host, reason = cause_of(processes, source)
    assert (host, bool(re.match(told, reason))) == ("node1", True), reason


def test_under_lightning_a_hook_that_blocks_after_an_exception_does_not_hide_it(server, processes):
    source = """\
        import lightning, torch
        class Module(lightning.LightningModule):
            def training_step(self, batch, index):
                assert (self.global_rank, index) != (1, 3), "bad batch"
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())
        class SaveOnError(lightning.Callback):
            def on_exception(self, trainer, *_):
                trainer.strategy.barrier()
        (module := Module()).layer = torch.nn.Linear(2, 1)
        options = {"devices": 1, "num_nodes": 2, "callbacks": [SaveOnError()], "logger": False}
        batches = torch.utils.data.DataLoader(torch.ones(20, 2))
        lightning.Trainer(accelerator="cpu", strategy="ddp", **options).fit(module, batches)
    """
    host, reason = cause_of(processes, source, "--hang-timeout=20")
    assert (host, hangs.status()["step"]) == ("node1", 3)
    assert "is cleaning up after AssertionError: bad batch at train.py:4 in training_step" in reason


@pytest.mark.parametrize("kind", ["trainer", pytest.param("lightning", marks=pytest.mark.wide)])
def test_slow_work_is_no_stall_and_a_dead_disk_is_one(server, kind):
    soak = stalls.soak(server.endpoint, kind, 7, "eager")
    assert (soak.alarms, soak.step, soak.where.rpartition(":")[0][-12:]) == (0, 4, "quiet_job.py")
