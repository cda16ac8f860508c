"""The callbacks of docs/recovery.md, added to the examples' trainers."""

import re
import textwrap
from collections import defaultdict
from contextlib import suppress

import pytest
import torch
from torch.utils.data import DataLoader

import rdzv
from tests.backends.test_frameworks import PATIENCE, no_hub_and_no_saved_settings, results  # noqa: F401
from tests.support.manual import shown
from tests.support.processes import BIN, ROOT

pytestmark = pytest.mark.timeout(600)

# The first generation waits in its 13th step, between two checkpoints, until the stop is agreed.
PAUSE = """
import itertools, os, time, rdzv
from torch.optim.optimizer import register_optimizer_step_post_hook
def pause(*_, steps=itertools.count(1)):
    if (step := next(steps), os.environ["RDZV_GENERATION"]) == (13, "1"):
        print("paused")
        while not os.path.exists("go"):
            time.sleep(0.01)
register_optimizer_step_post_hook(pause)
"""


def trainer_with_the_documented_callback(source):
    call = "trainer.train(resume_from_checkpoint=checkpoint)\n"
    assert call in source
    source = source.replace(call, shown("recovery.md", "StopWhenAsked").text)
    return f"def publish(_): print('published')\n{source}print('has stopped:', stop.has_stopped)\n"


def lightning_with_the_callback(source):
    place = "callbacks=[ModelCheckpoint(latest.parent, latest.stem, enable_version_counter=False)"
    assert place in source
    source = source.replace(place, f"{place}, stop := StopWhenAsked(group, latest)")
    body = textwrap.indent(f"{source}print('has stopped:', getattr(stop, 'has_stopped', False))\n", "    ")
    return f"from rdzv.handoff.lightning import StopWhenAsked\nwith rdzv.join() as group:\n{body}"


@pytest.mark.parametrize(
    ("example", "module", "with_callback"),
    [
        ("hf_trainer.py", "transformers", trainer_with_the_documented_callback),
        ("lightning_trainer.py", "lightning", lightning_with_the_callback),
    ],
    ids=["Trainer", "Lightning"],
)
def test_a_restart_saves_at_the_agreed_step_and_resumes_there(
    server, processes, tmp_path, example, module, with_callback
):
    (tmp_path / "train.py").write_text(PAUSE + with_callback((ROOT / "examples" / example).read_text()))
    flags = "--job", "job", "--nproc-per-node", 2, "--max-restarts", 0, "--stop-timeout", 300
    agent = processes.start(BIN / "rdzv", "run", *flags, "train.py", "out")
    agent.expect(r"paused(.|\n)*paused", patience=PATIENCE)
    processes.start(BIN / "rdzv", "restart", "job").succeeds()
    agent.expect("to stop after step 12", "stderr")
    (tmp_path / "go").touch()
    text = agent.succeeds(PATIENCE)
    returns = 2 * (module == "transformers")  # Lightning's callback exits.
    assert re.findall(r"has stopped: (\w+)", text) == ["True"] * returns + ["False"] * 2
    assert text.count("published") == returns
    assert "the workers stopped at step 13" in agent.stderr
    assert [each.partition(":")[0] for each in results(text)] == ["step 13"] * returns + ["step 40"] * 2
    undisturbed = processes.start(BIN / "rdzv", "run", "--nproc-per-node", 2, ROOT / "examples" / example, "other")
    assert results(text)[returns:] == results(undisturbed.succeeds(PATIENCE))


class Unsized(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(torch.randperm(6).float()[:, None])


ROWS = torch.arange(6.0)[:, None]
LOADERS = {
    "in order": lambda: DataLoader(ROWS),
    "shuffled": lambda: DataLoader(ROWS, shuffle=True),
    "its own generator": lambda: DataLoader(ROWS, shuffle=True, generator=torch.Generator().manual_seed(1)),
    "by epoch": lambda: DataLoader(ROWS, sampler=torch.utils.data.DistributedSampler(ROWS, 1, 0)),
    "with a worker": lambda: DataLoader(ROWS, shuffle=True, num_workers=1, persistent_workers=True),
    "with no length": lambda: DataLoader(Unsized()),
}


@pytest.mark.parametrize("accumulated", [1, 2])
@pytest.mark.parametrize("loader", LOADERS)
def test_lightning_trains_on_each_batch_once_an_epoch_wherever_it_stops(server, tmp_path, loader, accumulated):
    import lightning

    from rdzv.handoff.lightning import StopWhenAsked

    seen, path = defaultdict(list), tmp_path / "latest.ckpt"

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(1, 1))

        def training_step(self, batch):
            seen[self.current_epoch].append(int(batch))
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    with rdzv.join("job", size=1) as group:
        for run, last_batch in enumerate((2, 4, 6, 10, 14, 99)):
            lightning.seed_everything(run)
            group.should_stop = lambda step, last_batch=last_batch: step * accumulated >= last_batch
            callbacks = [StopWhenAsked(group, path)]
            trainer = lightning.Trainer(max_epochs=3, accumulate_grad_batches=accumulated, callbacks=callbacks, **quiet)
            with suppress(SystemExit):
                trainer.fit(Model(), LOADERS[loader](), ckpt_path=path if run else None)
    assert {epoch: sorted(batches) for epoch, batches in seen.items()} == {epoch: list(range(6)) for epoch in range(3)}
