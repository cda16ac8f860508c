"""The objects that a program names: their states, the process's random states, and a hash of what must not change."""

from __future__ import annotations

import hashlib
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any, cast

import torch
from torch.nn.modules.batchnorm import _NormBase

from rdzv.handoff.torch.snapshots.packing import Meshes, is_sharded, local_part


class NamedObjects:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        for name, each in objects.items():
            if not (isinstance(each, torch.Generator) or all(hasattr(each, f"{x}state_dict") for x in ("", "load_"))):
                raise TypeError(f"{name} must have state_dict and load_state_dict, and a {type(each).__name__} has not")
        self._objects = dict(objects)
        self._modules = [each for each in objects.values() if isinstance(each, torch.nn.Module)]
        self.optimizers = [_innermost(each) for each in objects.values() if isinstance(each, torch.optim.Optimizer)]
        self.meshes = Meshes()

    def get(self) -> dict[str, Any]:
        """It must not talk to other ranks, since they may be skipping this step."""
        fsdp = sys.modules.get("torch.distributed.fsdp")
        if fsdp and any(isinstance(each, fsdp.FullyShardedDataParallel) for each in self._submodules()):
            raise TypeError("the state_dict of FullyShardedDataParallel is a collective: use fully_shard")
        return {
            name: each.get_state() if isinstance(each, torch.Generator) else each.state_dict()
            for name, each in self._objects.items()
        }

    def load(self, states: Mapping[str, Any]) -> None:
        for name, each in self._objects.items():
            if isinstance(each, torch.Generator):
                each.set_state(states[name])
            else:
                each.load_state_dict(states[name])

    def layout(self, states: Mapping[str, Any], salt: object) -> bytes:
        """It also learns the meshes. An optimizer's own state is left out, since that is made at its first step."""
        parts: list[object] = [salt]
        for name, each in sorted(self._objects.items()):
            parts += name, type(each).__name__
            if isinstance(each, torch.nn.Module):
                parts += [(key, self._describe(value)) for key, value in states[name].items()]
            elif isinstance(each, torch.optim.Optimizer):
                parts.append(type(_innermost(each)).__name__)
                parts += [list(map(self._describe, group["params"])) for group in each.param_groups]
        return hashlib.sha256(repr(parts).encode()).digest()

    def statistics(self) -> set[int]:
        """The addresses of what differs between ranks even if the model is replicated."""
        norms = (each for each in self._submodules() if isinstance(each, _NormBase))
        return {local_part(buffer).data_ptr() for each in norms for buffer in each.buffers(recurse=False)}

    def _submodules(self) -> Iterator[torch.nn.Module]:
        return (each for module in self._modules for each in module.modules())

    def _describe(self, value: Any) -> object:
        if not isinstance(value, torch.Tensor) or torch.nn.parameter.is_lazy(value):
            return None
        placing = (self.meshes.key_of(value), cast(Any, value).placements) if is_sharded(value) else ()
        return value.dtype, tuple(value.shape), *placing


def _innermost(optimizer: Any) -> torch.optim.Optimizer:
    """Accelerate's wrapper is an optimizer with no hooks."""
    inner = vars(optimizer).get("optimizer")
    return _innermost(inner) if isinstance(inner, torch.optim.Optimizer) else optimizer


def random_states() -> dict[str, Any]:
    states = {"seed": torch.initial_seed(), "python": random.getstate(), "torch": torch.get_rng_state()}
    if (numpy := sys.modules.get("numpy")) is not None:
        states["numpy"] = numpy.random.get_state(legacy=False)
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        states["cuda"] = torch.cuda.get_rng_state()
    return states


def set_random_states(states: Mapping[str, Any]) -> None:
    random.setstate(states["python"])
    torch.set_rng_state(states["torch"])
    if "numpy" in states:
        import numpy

        numpy.random.set_state(states["numpy"])
    if "cuda" in states and torch.cuda.is_available():
        torch.cuda.set_rng_state(states["cuda"])
