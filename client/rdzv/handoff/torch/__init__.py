"""PyTorch's process groups over a group's store. Importing this also enables `init_method="rdzv://..."`."""

from rdzv.handoff.checks import needs

with needs("PyTorch", "torch"):
    from torch.distributed.rendezvous import register_rendezvous_handler

from rdzv.handoff.torch.init_method import rendezvous_handler
from rdzv.handoff.torch.process_group import init_process_group
from rdzv.handoff.torch.snapshots import Snapshots
from rdzv.handoff.torch.store import TorchStore

__all__ = ["Snapshots", "TorchStore", "init_process_group"]

register_rendezvous_handler("rdzv", rendezvous_handler)  # type: ignore[no-untyped-call]
