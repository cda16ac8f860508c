"""Planned stops for Lightning's Trainer.

Lightning resumes an epoch at the right batch number, but with the loader's first batch. So the callback keeps the
random states from which the epoch's order was drawn, draws that order again, and skips the batches that were trained
on. Lightning has no hook at the place where an epoch's iterator is made, so this wraps a method of its loop.
"""

from __future__ import annotations

import os
import random
from contextlib import suppress
from functools import partial
from typing import Any

import numpy
import torch
from lightning.pytorch import Callback

import rdzv

_RandomStates = list[Any]  # of plain values, so that a checkpoint still loads with `weights_only`


class StopWhenAsked(Callback):  # type: ignore[misc]
    """Saves to `path` at the agreed step, and exits with 0. A run that resumes from there goes on with the next batch.

    `trainer.should_stop` would end the epoch, and a checkpoint that is written then skips the rest of it.
    """

    def __init__(self, group: rdzv.Group, path: str | os.PathLike[str]) -> None:
        self._group, self._path = group, path
        self._epoch_states: list[_RandomStates] = []  # by rank after a stop, and else this rank's alone
        self._is_first_epoch = True
        self._step_before = 0

    def state_dict(self) -> dict[str, Any]:
        return {"epoch_states": self._epoch_states}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._epoch_states = state_dict["epoch_states"]

    def on_train_start(self, trainer: Any, _: Any) -> None:
        loop, self._is_first_epoch = trainer.fit_loop.epoch_loop, True
        loop.on_run_start = partial(self._start_epoch, loop)

    def on_train_end(self, trainer: Any, _: Any) -> None:
        del trainer.fit_loop.epoch_loop.on_run_start

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._step_before = trainer.global_step

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        """A checkpoint has no accumulated gradients, and from an epoch's last batch Lightning miscounts the epochs."""
        can_resume = trainer.global_step != self._step_before and not trainer.is_last_batch
        if can_resume and self._group.should_stop(trainer.global_step):
            with suppress(rdzv.LimitError):  # Past several thousand ranks, rank 0's stand for all.
                gathered = self._group.gather(self._epoch_states)
                self._epoch_states = [states for each in gathered for states in each] if gathered else []
            trainer.save_checkpoint(self._path)
            raise SystemExit(0)

    def _start_epoch(self, loop: Any, fetcher: Any) -> None:
        loaders, done = fetcher.combined_loader.flattened, loop.batch_progress.current.ready
        if not any(hasattr(each, "load_state_dict") for each in loaders):  # Lightning resumes those itself.
            own = states = _random_states(loaders)
            if done and self._epoch_states:
                states = self._epoch_states[self._group.rank % len(self._epoch_states)]
                _set_random_states(loaders, states)
            self._epoch_states = [states]
            if self._is_first_epoch:  # Lightning has made this iterator before it told the samplers the epoch.
                iter(fetcher)
            if done:
                _skip(fetcher, done)
                _set_random_states([], own)
        self._is_first_epoch = False
        type(loop).on_run_start(loop, fetcher)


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
