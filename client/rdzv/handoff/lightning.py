"""Planned stops and snapshots for Lightning's Trainer.

Lightning resumes an epoch at the right batch number, but with the loader's first batch. So the callbacks keep the
random states from which the epoch's order was drawn, draw that order again, and skip the batches that were trained
on. Lightning has no hook at the place where an epoch's iterator is made, so they wrap a method of its loop.
"""

from __future__ import annotations

import os
import random
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy
import torch
from lightning.pytorch import Callback
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy

import rdzv
from rdzv.handoff.torch.snapshots.snapshots import FrameworkSnapshots

_RandomStates = list[Any]  # of plain values, so that a checkpoint still loads with `weights_only`
_PLAIN_LOADS = DDPStrategy.load_model_state_dict, SingleDeviceStrategy.load_model_state_dict


class _EpochStart:
    """Takes the place of the loop's method. A trainer has one, whichever callbacks it has."""

    def __init__(self, loop: Any, rank: int) -> None:
        self._loop, self._rank = loop, rank
        self.states: list[_RandomStates] = []  # by rank after a stop, and else this rank's alone
        self.before_first: Callable[[list[Any]], object] = lambda loaders: None
        self._is_first = True

    def __call__(self, fetcher: Any) -> None:
        loaders, done = fetcher.combined_loader.flattened, self._loop.batch_progress.current.ready
        if self._is_first:
            self.before_first(loaders)
        if not any(hasattr(each, "load_state_dict") for each in loaders):  # Lightning resumes those itself.
            own = states = _random_states(loaders)
            if done and self.states:
                states = self.states[self._rank % len(self.states)]
                _set_random_states(loaders, states)
            self.states = [states]
            if self._is_first:  # Lightning has made this iterator before it told the samplers the epoch.
                iter(fetcher)
            if done:
                _skip(fetcher, done)
                _set_random_states([], own)
        self._is_first = False
        type(self._loop).on_run_start(self._loop, fetcher)


class _ResumesInEpoch(Callback):  # type: ignore[misc]
    def __init__(self, group: rdzv.Group) -> None:
        self._group = group
        self._epoch_start = _EpochStart(None, group.rank)
        self._step_before = 0

    def state_dict(self) -> dict[str, Any]:
        return {"epoch_states": self._epoch_start.states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._epoch_start.states = state_dict["epoch_states"]

    def on_train_start(self, trainer: Any, _: Any) -> None:
        loop, loaded = trainer.fit_loop.epoch_loop, self._epoch_start.states
        self._epoch_start = vars(loop).setdefault("on_run_start", _EpochStart(loop, self._group.rank))
        self._epoch_start.states = loaded or self._epoch_start.states

    def on_train_end(self, trainer: Any, _: Any) -> None:
        vars(trainer.fit_loop.epoch_loop).pop("on_run_start", None)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._step_before = trainer.global_step

    def _can_resume_here(self, trainer: Any) -> bool:
        """A checkpoint has no accumulated gradients, and from an epoch's last batch Lightning miscounts the epochs."""
        return trainer.global_step != self._step_before and not trainer.is_last_batch


class StopWhenAsked(_ResumesInEpoch):
    """Saves to `path` at the agreed step, and exits with 0. A run that resumes from there goes on with the next batch.

    `trainer.should_stop` would end the epoch, and a checkpoint that is written then skips the rest of it.
    """

    def __init__(self, group: rdzv.Group, path: str | os.PathLike[str]) -> None:
        super().__init__(group)
        self._path = path

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        if self._can_resume_here(trainer) and self._group.should_stop(trainer.global_step):
            with suppress(rdzv.LimitError):  # Past several thousand ranks, rank 0's stand for all.
                gathered = self._group.gather(self._epoch_start.states)
                self._epoch_start.states = [states for each in gathered for states in each] if gathered else []
            trainer.save_checkpoint(self._path)
            raise SystemExit(0)


class KeepSnapshots(_ResumesInEpoch):
    """Resumes from the latest snapshot, unless the checkpoint that `fit` was given is newer.

    A snapshot holds all that a checkpoint would, and takes the place of the one that Lightning is loading.
    """

    def __init__(self, group: rdzv.Group, *, every: int | None = None) -> None:
        super().__init__(group)
        self._every = every
        self._snapshots: FrameworkSnapshots | None = None
        self._generator_states: list[torch.Tensor] = []

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        if type(trainer.strategy).load_model_state_dict not in _PLAIN_LOADS:
            text = f"rdzv keeps no snapshots, since {type(trainer.strategy).__name__} gathers its state from all ranks"
            warnings.warn(text, RuntimeWarning, stacklevel=2)
            return
        named = {"model": module} | {f"optimizer {index}": each for index, each in enumerate(trainer.optimizers)}
        rest = partial(self._get_rest, trainer), partial(self._set_rest, trainer)
        self._snapshots = FrameworkSnapshots(self._group, self._every, named, *rest)
        self._snapshots.restore(checkpoint_step=trainer._checkpoint_connector._loaded_checkpoint.get("global_step", 0))

    def on_train_start(self, trainer: Any, module: Any) -> None:
        super().on_train_start(trainer, module)
        self._epoch_start.before_first = self._restore_random_states
        # Each hook of a callback comes before the module's own, which may still change the state.
        for loop in (trainer.fit_loop, trainer.fit_loop.epoch_loop):
            loop.on_advance_end = partial(self._after_advance, trainer, loop)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        super().on_train_end(trainer, module)
        del trainer.fit_loop.on_advance_end, trainer.fit_loop.epoch_loop.on_advance_end
        if self._snapshots is not None:
            self._snapshots.close()

    def _after_advance(self, trainer: Any, loop: Any, *arguments: Any) -> None:
        """Of a batch, or of an epoch."""
        type(loop).on_advance_end(loop, *arguments)
        can_resume = trainer.is_last_batch if loop is trainer.fit_loop else self._can_resume_here(trainer)
        if self._snapshots is not None and can_resume:
            self._snapshots.save(trainer.global_step)

    def _get_rest(self, trainer: Any) -> dict[str, Any]:
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        del checkpoint["optimizer_states"]
        checkpoint.pop("hyper_parameters", None)
        generators = _generators(trainer.fit_loop._combined_loader.flattened)[1:]
        return {"checkpoint": checkpoint, "generators": [each.get_state() for each in generators]}

    def _set_rest(self, trainer: Any, rest: dict[str, Any], states: dict[str, Any]) -> None:
        """Lightning goes on to load the loops, the optimizers and the schedules."""
        optimizers = [states[f"optimizer {index}"] for index in range(len(trainer.optimizers))]
        connector, self._generator_states = trainer._checkpoint_connector, rest["generators"]
        connector._loaded_checkpoint, connector._ckpt_path = rest["checkpoint"] | {"optimizer_states": optimizers}, None
        connector.restore_model()
        connector.restore_datamodule()
        connector.restore_callbacks()

    def _restore_random_states(self, loaders: list[Any]) -> None:
        if self._snapshots is not None:
            self._snapshots.restore_random_states()
        for generator, state in zip(_generators(loaders)[1:], self._generator_states, strict=False):
            generator.set_state(state)
        self._generator_states = []


def _skip(fetcher: Any, count: int) -> None:
    """Past the fetcher's own count, which Lightning sets. Of a loader with no length, it holds one batch ahead."""
    for _, batch in zip(range(count), iter(partial(next, fetcher.iterator), None), strict=False):
        if getattr(fetcher, "batches", None):
            fetcher.batches[0] = batch


def _generators(loaders: list[Any]) -> list[torch.Generator]:
    samplers = [getattr(each, "sampler", None) for each in loaders]
    samplers += [getattr(getattr(each, "batch_sampler", None), "sampler", None) for each in loaders]
    found = (getattr(each, "generator", None) for each in (*loaders, *samplers))
    return [torch.default_generator, *(each for each in found if isinstance(each, torch.Generator))]


def _random_states(loaders: list[Any]) -> _RandomStates:
    kind, key, *rest = numpy.random.get_state()
    of_torch = [each.get_state().tolist() for each in _generators(loaders)]
    return [random.getstate(), [kind, numpy.asarray(key).tolist(), *rest], of_torch]


def _set_random_states(loaders: list[Any], states: _RandomStates) -> None:
    (version, key, spare), of_numpy, of_torch = states
    random.setstate((version, tuple(key), spare))
    numpy.random.set_state(tuple(of_numpy))
    for generator, state in zip(_generators(loaders), of_torch, strict=False):
        generator.set_state(torch.tensor(state, dtype=torch.uint8))
