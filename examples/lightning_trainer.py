"""Lightning's Trainer, resuming from its last complete checkpoint. It knows nothing of rdzv:

rdzv run --max-restarts 3 --nproc-per-node 2 examples/lightning_trainer.py FOLDER
"""

import os
import sys
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from torch.utils.data import DataLoader, TensorDataset

latest = Path(sys.argv[1], "latest.ckpt")


class SaveThenRename(TorchCheckpointIO):  # type: ignore[misc]
    """Lightning moves a checkpoint in from TMPDIR. From another file system that is a copy, which a kill cuts short."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: str, storage_options: Any = None) -> None:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        torch.save(checkpoint, draft := f"{path}.new")
        os.replace(draft, path)


class Regression(lightning.LightningModule):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.network = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Tanh(), torch.nn.Linear(128, 1))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.mse_loss(self.network(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


lightning.seed_everything(0)
model, inputs = Regression(), torch.randn(160, 64)
trainer = lightning.Trainer(
    accelerator="cpu",
    strategy="ddp",
    devices=int(os.environ["LOCAL_WORLD_SIZE"]),  # Lightning refuses a size that is not the launcher's.
    num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
    max_epochs=4,
    callbacks=[ModelCheckpoint(latest.parent, latest.stem, enable_version_counter=False)],
    plugins=[SaveThenRename()],
    logger=False,
    enable_progress_bar=False,
    enable_model_summary=False,
)

checkpoint = latest if latest.exists() else None
print(f"rank {trainer.global_rank} starts from {checkpoint}")
trainer.fit(model, DataLoader(TensorDataset(inputs, inputs.mean(1, keepdim=True)), batch_size=8), ckpt_path=checkpoint)
print(f"step {trainer.global_step}: the weights sum to {sum(each.sum() for each in model.parameters()):.6f}")
