"""Notices a checkpoint of a program that does not say its step, so that no older snapshot wins over it.

The sign is that a thread has asked an optimizer for its state, and has then had `torch.save` write a tensor, as
`torch.distributed.checkpoint` does too. The first alone may be a look at the learning rate.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import cache
from weakref import WeakSet

import torch

_PRIORITY = -29400  # before PyTorch's own, and unlike any other

_watches: WeakSet[CheckpointWatch] = WeakSet()


class CheckpointWatch:
    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._weights = [weight for each in optimizers for group in each.param_groups for weight in group["params"][:1]]
        self._hooks = [each.register_state_dict_pre_hook(self._note_reader) for each in optimizers]
        self.reset()
        _watch_torch_save()
        _watches.add(self)

    def reset(self) -> None:
        """At the end of each `save`."""
        self._reader: int | None = None
        self._versions = self._weights_versions()
        self.has_written = False
        self.is_of_new_step = False  # or else of the step that `save` last had

    def close(self) -> None:
        _watches.discard(self)
        for hook in self._hooks:
            hook.remove()

    def note_writer(self) -> None:
        """Another thread's checkpoint may be whole only much later."""
        self.has_written |= self._reader == threading.get_ident()

    def _note_reader(self, optimizer: object) -> None:
        if not self.has_written:
            self._reader, self.is_of_new_step = threading.get_ident(), self._weights_versions() != self._versions

    def _weights_versions(self) -> list[int]:
        return [each._version for each in self._weights]


@cache
def _watch_torch_save() -> None:
    def tag(storage: object) -> None:
        for watch in list(_watches):
            watch.note_writer()

    torch.serialization.register_package(_PRIORITY, tag, lambda storage, location: None)
