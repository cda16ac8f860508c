"""A training loop on Accelerate, resuming from its last complete checkpoint. It knows nothing of rdzv:

    RDZV_JOB=demo accelerate launch --multi_gpu --num_processes 2 --max_restarts 3 \\
        --rdzv_backend rdzv --rdzv_conf serve=1 examples/hf_accelerate.py FOLDER

--multi_gpu is what makes Accelerate use torchrun, even on CPUs.
"""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 4

folder = Path(sys.argv[1])
latest = folder / "latest"

accelerator = Accelerator(cpu=True)
set_seed(0)
network = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Dropout(0.1), torch.nn.Linear(128, 1))
inputs = torch.randn(160, 64)
loader = DataLoader(TensorDataset(inputs, inputs.mean(1, keepdim=True)), batch_size=8)
model, optimizer, loader = accelerator.prepare(network, torch.optim.Adam(network.parameters()), loader)

done = int(latest.read_text()) if latest.exists() else 0
checkpoint = folder / f"epoch-{done}" if done else None
print(f"rank {accelerator.process_index} starts from {checkpoint}")
if checkpoint:
    accelerator.load_state(checkpoint)

for epoch in range(done + 1, EPOCHS + 1):
    for batch, targets in loader:
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.mse_loss(model(batch), targets))
        optimizer.step()
    # A checkpoint is written in place, by every rank. It counts only once `latest` names it.
    accelerator.save_state(folder / f"epoch-{epoch}")
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        (draft := folder / "latest.new").write_text(str(epoch))
        draft.replace(latest)

print(f"step {EPOCHS * len(loader)}: the weights sum to {sum(each.sum() for each in model.parameters()):.6f}")
accelerator.end_training()
