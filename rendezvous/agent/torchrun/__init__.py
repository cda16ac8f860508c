"""`torchrun --rdzv-backend=rdzv`.

PyTorch loads this entry point in the middle of its own import, whichever backend is in use. So it imports nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed.elastic.rendezvous.api import RendezvousHandler, RendezvousParameters


def entry_point() -> Callable[[RendezvousParameters], RendezvousHandler]:
    return create_handler


def create_handler(parameters: RendezvousParameters) -> RendezvousHandler:
    from rendezvous.agent.torchrun.handler import Handler

    return Handler(parameters)
