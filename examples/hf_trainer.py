"""Hugging Face's Trainer, resuming from its last complete checkpoint. It knows nothing of rdzv:

rdzv run --max-restarts 3 --nproc-per-node 2 examples/hf_trainer.py FOLDER
"""

import sys
from pathlib import Path
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

folder = Path(sys.argv[1])
latest = folder / "latest"


class MarkComplete(TrainerCallback):  # type: ignore[misc]
    """Trainer writes a checkpoint in place, so after a kill the newest one may be half written."""

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        args.distributed_state.wait_for_everyone()  # Each rank writes a file of its own.
        if state.is_world_process_zero:
            (draft := folder / "latest.new").write_text(f"checkpoint-{state.global_step}")
            draft.replace(latest)


set_seed(0)
config = GPT2Config(vocab_size=64, n_positions=8, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
model = GPT2LMHeadModel(config)
sentences = (torch.randint(64, (512, 1)) + torch.arange(8)) % 64
arguments = TrainingArguments(
    folder,
    max_steps=40,
    learning_rate=0.01,
    save_steps=10,
    save_total_limit=2,  # With 1, the old checkpoint would go before the new one is marked.
    use_cpu=True,
    disable_tqdm=True,
)
data = [{"input_ids": sentence, "labels": sentence} for sentence in sentences]
trainer = Trainer(model, arguments, train_dataset=data, callbacks=[MarkComplete()])

checkpoint = str(folder / latest.read_text()) if latest.exists() else None
print(f"rank {arguments.process_index} starts from {checkpoint}")
trainer.train(resume_from_checkpoint=checkpoint)
print(f"step {trainer.state.global_step}: the weights sum to {sum(each.sum() for each in model.parameters()):.6f}")
trainer.accelerator.end_training()
