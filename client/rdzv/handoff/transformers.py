"""Planned stops and snapshots for Hugging Face's Trainer."""

from __future__ import annotations

import os
import warnings
from functools import partial
from typing import Any

from transformers import TrainerCallback

import rdzv
from rdzv.handoff.torch.snapshots.snapshots import FrameworkSnapshots

# These belong to the process or to this run's arguments.
_NOT_RESTORED = {"is_local_process_zero", "is_world_process_zero", "max_steps", "num_train_epochs", "train_batch_size"}
_NOT_RESTORED |= {"eval_steps", "logging_steps", "save_steps"}


class StopWhenAsked(TrainerCallback):  # type: ignore[misc]
    """Saves a checkpoint at the agreed step, and makes `train()` return. `has_stopped` then tells that from the end."""

    def __init__(self, group: rdzv.Group) -> None:
        self._group, self.has_stopped = group, False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step < state.max_steps and self._group.should_stop(state.global_step):
            control.should_save = control.should_training_stop = self.has_stopped = True


class KeepSnapshots(TrainerCallback):  # type: ignore[misc]
    """Resumes `trainer` from the latest snapshot, unless the checkpoint that it has loaded is newer.

    Trainer decides where to begin before it calls any callback, so this wraps its method for an epoch.
    """

    def __init__(self, group: rdzv.Group, trainer: Any, *, every: int | None = None) -> None:
        if not hasattr(trainer, "_run_epoch"):
            raise TypeError("KeepSnapshots(group, trainer) needs a Trainer with a method _run_epoch, as in 5.27")
        self._group, self._trainer, self._every = group, trainer, every
        self._snapshots: FrameworkSnapshots | None = None
        self._is_first_step = True

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        trainer, self._is_first_step = self._trainer, True
        vars(trainer).pop("_run_epoch", None)
        if trainer.is_deepspeed_enabled:
            warnings.warn("rdzv keeps no snapshots, since DeepSpeed hides its state", RuntimeWarning, stacklevel=2)
            return
        named = {"model": trainer.model, "optimizer": trainer.optimizer, "schedule": trainer.lr_scheduler}
        named |= {"scaler": scaler} if (scaler := trainer.accelerator.scaler) is not None else {}
        self._snapshots = FrameworkSnapshots(self._group, self._every, named, self._get_rest, self._set_rest)
        if (step := self._snapshots.restore(checkpoint_step=state.global_step)) is not None:
            trainer._globalstep_last_logged = trainer._initial_global_step = step
            trainer._initial_num_input_tokens_seen = state.num_input_tokens_seen
            trainer._run_epoch = partial(self._run_epoch, step)

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        """By now the last step's evaluation and checkpoint are done, and the next batch has been drawn."""
        if self._snapshots is not None and self._is_first_step:
            self._snapshots.restore_random_states()
        elif self._snapshots is not None:
            self._snapshots.save(state.global_step)
        self._is_first_step = False

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        vars(self._trainer).pop("_run_epoch", None)
        if self._snapshots is not None:
            self._snapshots.close()

    def _run_epoch(self, step: int, **arguments: Any) -> None:
        args = self._trainer.args
        epochs, steps = divmod(step, arguments["num_update_steps_per_epoch"])
        if arguments["epoch"] >= epochs:
            batches = 0 if args.ignore_data_skip else steps * args.gradient_accumulation_steps
            arguments |= {"epochs_trained": epochs, "steps_trained_in_current_epoch": batches}
            # Trainer skips batches only for a checkpoint, and finds no random states in this one.
            type(self._trainer)._run_epoch(self._trainer, **arguments | {"resume_from_checkpoint": os.devnull})

    def _stateful_callbacks(self) -> list[Any]:
        return [each for each in self._trainer.callback_handler.callbacks if callable(getattr(each, "state", None))]

    def _get_rest(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self._trainer.state).items() if name not in _NOT_RESTORED}
        callbacks = {type(each).__name__: each.state().get("attributes", {}) for each in self._stateful_callbacks()}
        return {"state": state, "callbacks": callbacks, "flos": self._trainer.current_flos}

    def _set_rest(self, rest: dict[str, Any], _: object) -> None:
        vars(self._trainer.state).update(rest["state"])
        self._trainer.current_flos = rest["flos"]
        for each in self._stateful_callbacks():
            vars(each).update(rest["callbacks"].get(type(each).__name__, {}))
