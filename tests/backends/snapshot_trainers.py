"""Hugging Face's Trainer or Lightning's with its callback: dropout, shuffled epochs, and accumulated gradients."""

import hashlib
import os
import sys
import time
from pathlib import Path

import torch

import rdzv

framework, pause, extras = sys.argv[1], float(sys.argv[2]), sys.argv[3:]
rank, size, generation = (os.environ[name] for name in ("RANK", "WORLD_SIZE", "RDZV_GENERATION"))
folder = Path(f"out-{os.environ['RDZV_JOB']}")


def say(text):
    os.write(1, f"generation {generation}: rank {rank} of {size} (pid {os.getpid()}) {text}\n".encode())


def did(step):
    time.sleep(pause)
    say(f"did step {step}")
    if Path(f"fail-{generation}-{step}").exists():
        raise ValueError("as asked")


def with_transformers(group):
    import transformers

    from rdzv.handoff.transformers import KeepSnapshots

    class Telling(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            say(f"restored {state.global_step or None}")

        def on_optimizer_step(self, args, state, control, **_):
            did(state.global_step + 1)

    transformers.set_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    data = [{"input_ids": each, "labels": each} for each in torch.randint(64, (44, 8))]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "learning_rate": 0.01}
    options |= {"save_steps": 8} if "checkpoints" in extras else {"save_strategy": "no"}
    options |= {"eval_strategy": "steps", "eval_steps": 5, "use_cpu": True, "disable_tqdm": True}
    arguments = transformers.TrainingArguments(folder, num_train_epochs=8, **options)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, eval_dataset=data[:4])
    trainer.add_callback(KeepSnapshots(group, trainer, every=100 if "seldom" in extras else 1))
    trainer.add_callback(Telling())
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    return model


def with_lightning(group):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from rdzv.handoff.lightning import KeepSnapshots, StopWhenAsked

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 1))
            self.batches = 0

        def training_step(self, batch):
            self.batches += 1
            return torch.nn.functional.mse_loss(self.network(batch), batch.mean(1, keepdim=True) + self.batches / 100)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.01)
            optimizer.register_step_post_hook(lambda *_: did(self.global_step + 1))
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8)]

        def on_train_start(self):
            say(f"restored {self.global_step or None}")

        def on_train_batch_end(self, *_):
            self.batches += 2

        def on_train_epoch_end(self):
            self.batches += 5

        def validation_step(self, batch):
            self.log("loss", self.network(batch).sum())

        def on_save_checkpoint(self, checkpoint):
            checkpoint["batches"] = self.batches

        def on_load_checkpoint(self, checkpoint):
            self.batches = checkpoint["batches"]

    lightning.seed_everything(0)
    model, loader = Model(), torch.utils.data.DataLoader(torch.randn(44, 8), 2, shuffle=True)
    callbacks = [KeepSnapshots(group, every=100 if "seldom" in extras else 1)]
    if "checkpoints" in extras:
        callbacks += (
            ModelCheckpoint(folder, "last", enable_version_counter=False),
            StopWhenAsked(group, folder / "last.ckpt"),
        )
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    place = {"devices": int(os.environ["LOCAL_WORLD_SIZE"]), "num_nodes": int(os.environ["GROUP_WORLD_SIZE"])}
    options = {"max_epochs": 8, "accumulate_grad_batches": 2, "enable_checkpointing": "checkpoints" in extras}
    options |= {"val_check_interval": 4}
    trainer = lightning.Trainer(accelerator="cpu", strategy="ddp", callbacks=callbacks, **place, **options, **quiet)
    trainer.fit(
        model, loader, torch.utils.data.DataLoader(torch.ones(4, 8)), ckpt_path=next(folder.glob("last.ckpt"), None)
    )
    return model


with rdzv.join() as group:
    trained = {"Trainer": with_transformers, "Lightning": with_lightning}[framework](group)
    weights = b"".join(each.detach().numpy().tobytes() for each in trained.parameters())
    say(f"ended with {hashlib.sha256(weights).hexdigest()[:16]}")
torch.distributed.destroy_process_group()
