"""One worker that takes no step for long stretches: `quiet_job.py KIND URL SECONDS COMPILER`.

It downloads from URL, prepares its data and evaluates for SECONDS each, compiles, and saves to the FIFO `checkpoint`.
"""

from __future__ import annotations

import sys
import time
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

_STEPS, _SLOW_ITEMS = 4, 4


class Sentences(Dataset[dict[str, torch.Tensor]]):
    """The first few are slow to make, as if they were tokenized on demand."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def __len__(self) -> int:
        return 64

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        end, tokens = time.monotonic() + self._seconds / _SLOW_ITEMS * (index < _SLOW_ITEMS), torch.arange(8)
        while time.monotonic() < end:
            tokens = torch.randint(64, (10_000,)).sort().values[::1250]
        return {"input_ids": tokens, "labels": tokens}


def with_trainer(model: Any, seconds: float, compiler: str) -> None:
    options = {"max_steps": _STEPS, "use_cpu": True, "dataloader_num_workers": 1, "save_strategy": "no"}
    arguments = TrainingArguments("out", torch_compile_backend=compiler, disable_tqdm=True, **options)
    trainer = Trainer(model, arguments, train_dataset=Sentences(0), eval_dataset=Sentences(seconds))
    trainer.train()
    trainer.evaluate()


def with_lightning(model: Any, seconds: float, compiler: str) -> None:
    import lightning

    class Module(lightning.LightningModule):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.model = torch.compile(model, backend=compiler)

        def training_step(self, batch: dict[str, torch.Tensor]) -> Any:
            return self.model(**batch).loss

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.AdamW(self.parameters())

    trainer = lightning.Trainer(accelerator="cpu", max_steps=_STEPS, barebones=True)
    trainer.fit(Module(), DataLoader(Sentences(seconds), 8, num_workers=1))


def main(kind: str, url: str, seconds: str, compiler: str) -> None:
    torch.hub.download_url_to_file(url, "weights", progress=False)
    config = GPT2Config(vocab_size=64, n_positions=32, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model = GPT2LMHeadModel(config)
    {"trainer": with_trainer, "lightning": with_lightning}[kind](model, float(seconds), compiler)
    end = time.monotonic() + float(seconds)
    while time.monotonic() < end:
        model.generate(torch.ones(1, 1, dtype=torch.long), max_length=32)
    with open("checkpoint", "wb") as file:
        torch.save([model.state_dict(), torch.zeros(1024 * int(float(seconds)) + 16 * 1024)], file)


if __name__ == "__main__":
    main(*sys.argv[1:])
