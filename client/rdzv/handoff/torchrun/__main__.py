"""`python -m rdzv.handoff.torchrun`: torchrun with the backend, for PyTorch 2.4 and 2.5, which read no entry point."""

from rdzv.handoff.checks import needs
from rdzv.handoff.torchrun import register

with needs("PyTorch", "torch"):
    from torch.distributed.run import main

if __name__ == "__main__":
    register()
    main()
