"""`Snapshots`, as a program uses it."""

from __future__ import annotations

import mmap
import os
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from typing import Any, NamedTuple

import torch

import rdzv
from rdzv.handoff.checks import check_group
from rdzv.handoff.torch.snapshots.channel import Channel
from rdzv.handoff.torch.snapshots.checkpoints import CheckpointWatch
from rdzv.handoff.torch.snapshots.copying import Copier
from rdzv.handoff.torch.snapshots.packing import Packed, unpack
from rdzv.handoff.torch.snapshots.schedule import Off, Schedule
from rdzv.handoff.torch.snapshots.sigterm import wait_for_sigterm
from rdzv.handoff.torch.snapshots.state import NamedObjects, random_states, set_random_states
from rdzv.process_hooks import tell_probe
from rdzv.protocol.messages import STEP_MAX, VERSION
from rdzv.protocol.snapshots import Saved
from rdzv.session.arguments import integer
from rdzv.session.calls import Operation, nothing

_latest: dict[int, Snapshots] = {}  # by pid, the last on which `restore` was called


class _Found(NamedTuple):
    step: int
    shared: Any
    own: Any
    is_own: bool  # whether this very rank has taken it


class Snapshots:
    """Keeps the states of `objects`, and the random states, in the memory of this worker's agent and of another's.

    Every rank calls `restore` once, and then `save` after each step. A snapshot is taken at each `every`th call. By
    default it is taken as often as costs under 2% of the time.
    """

    def __init__(self, group: rdzv.Group, /, *, every: int | None = None, **objects: Any) -> None:
        check_group(group)
        if every is not None and integer("every", every) < 1:
            raise ValueError(f"every must be at least 1, not {every}")
        if not objects:
            raise TypeError("name what to keep, as in Snapshots(group, model=model, optimizer=optimizer)")
        self._group, self._every, self._objects = group, every, NamedObjects(objects)
        self._copier = Copier(self._objects.optimizers)
        self._schedule: Schedule | None = None
        self._watch: CheckpointWatch | None = None
        self._ordinal = 0  # among this process's, since two trainings may have the same model
        self._has_restored = self._is_closed = self._has_stopped = False

    def restore(self, *, checkpoint_step: int | None = None) -> int | None:
        """Loads the latest snapshot that all ranks have, and returns its step. Or changes nothing, and returns None.

        A snapshot from before `checkpoint_step` is not restored.
        """
        checkpoint_step = None if checkpoint_step is None else _step("checkpoint_step", checkpoint_step)
        if self._has_restored:
            raise RuntimeError("restore() has been called already: for another training, make a new Snapshots")
        self._has_restored = True
        earlier, _latest[os.getpid()] = _latest.get(os.getpid()), self
        if earlier is not None:
            earlier.close()
            self._schedule, self._ordinal, step = earlier._schedule, earlier._ordinal + 1, None
        else:
            step = self._restore(checkpoint_step)
        if self._schedule is not None:
            self._watch = CheckpointWatch(self._objects.optimizers) if checkpoint_step is None else None
            self._schedule.begin_pace()
        return step

    def save(self, step: int) -> None:
        """Call it on every rank once that step is complete, with no gradients left to apply.

        At the step that a planned stop has agreed on, it always takes a snapshot, and waits until that is safe.
        """
        step, schedule = _step("step", step), self._schedule
        if not self._has_restored or self._is_closed:
            raise RuntimeError("this Snapshots is closed" if self._is_closed else "call restore() before save()")
        if schedule is None or self._has_stopped:
            return tell_probe(step)
        with suppress(rdzv.Error):  # The training hears of that in its own way.
            self._has_stopped = self._group._is_stop_step(step)
        try:
            if schedule.is_on:
                self._save(schedule, step)
        except rdzv.Error:  # Another thread has raised it here, to end a wait.
            raise
        except Exception as error:  # Snapshots must never be why a job fails.
            schedule.turn_off(error)
        if self._has_stopped and not self._group._state.stop.is_programs:
            with suppress(rdzv.Error):
                wait_for_sigterm(self._ask_for_signal)
        return None

    def close(self) -> None:
        """Ends this training. No snapshot of it is restored from now on."""
        if not self._is_closed and self._schedule is not None and not self._has_stopped:
            self._schedule.channel.send("outdated", self._schedule.call + 1)
            if not self._group._state.stop.is_programs:
                self._group._state.stop.withdraw()
        self._is_closed = True
        self._copier.close()
        if self._watch is not None:
            self._watch.close()

    def _own_state(self) -> dict[str, Any]:
        return {"random": random_states()}

    def _load(self, shared: dict[str, Any], own: dict[str, Any]) -> None:
        self._objects.load(shared)
        if "random" in own:
            set_random_states(own["random"])

    # The restore

    def _restore(self, checkpoint_step: int | None) -> int | None:
        """No rank changes anything until all have their snapshots in hand."""
        channel, problem = self._connect()
        if self._group._config.options.workers_of:
            problem = self._first_problem("connected", problem)
        if channel is None or problem:
            warnings.warn(f"rdzv keeps no snapshots, since {problem}", RuntimeWarning, stacklevel=3)
            return None
        schedule = self._schedule = Schedule(channel, self._group.timeout)
        found, refusal = self._fetch(schedule, checkpoint_step)
        if (refusal := self._first_problem("fetched", refusal)) or found is None:
            channel.send("resumed", None, refusal)
            return None
        channel.send("resumed", found.step, "")
        if not found.is_own and found.own["random"]["seed"] != torch.initial_seed():
            del found.own["random"]  # A new rank with a seed of its own must not draw another's numbers.
        self._load(found.shared, found.own)
        return found.step

    def _connect(self) -> tuple[Channel | None, str]:
        if not (self._group._config.options.workers_of and (name := os.environ.get("RDZV_SNAPSHOTS"))):
            return None, "this is no worker of `rdzv run` or of the sidecar, on Linux"
        try:
            return Channel(name), ""
        except OSError as error:
            advice = "a container needs its agent's network namespace"
            return None, f"rank {self._group.rank} cannot reach its agent ({error.strerror}): {advice}"

    def _first_problem(self, stage: str, own: str) -> str:
        """Of any rank, once all have got this far."""
        store, name = self._group.store, f"Snapshots.restore: {stage}"
        if own:
            store.compare_set(name, None, own.encode(errors="replace"))
        self._group.barrier(name)
        return store.get(name).decode() if own or store.check([name]) else ""

    def _fetch(self, schedule: Schedule, checkpoint_step: int | None) -> tuple[_Found | None, str]:
        group = self._group
        try:
            layout = self._objects.layout(self._objects.get(), self._ordinal)
        except Exception:  # The first `save` meets it again, and says so.
            layout = b""
        generation = group._config.options.workers_of
        schedule.channel.send("restore", VERSION, generation, group.rank, layout, checkpoint_step)
        try:
            kind, *rest = schedule.expect()
        except Off as off:
            schedule.turn_off(off)
            return None, str(off) or f"the agent of rank {group.rank} keeps none"
        if kind == "none":
            return None, rest[0]
        try:
            return self._read(*rest), ""
        except Exception as error:
            return None, f"rank {group.rank} cannot read that of step {rest[0]}: {type(error).__name__}: {error}"[:1000]

    def _read(self, step: int, size: int, is_own: bool, file: FileIO) -> _Found:
        with file:
            content = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY)
        return _Found(step, *unpack(content, self._objects.meshes), is_own)

    # Saving

    def _save(self, schedule: Schedule, step: int) -> None:
        watch = self._watch
        if watch is not None and watch.has_written and (call := schedule.call + watch.is_of_new_step):
            schedule.channel.send("outdated", call)
        schedule.note_call(step)
        if self._has_stopped:  # A round may be open already, for which other ranks have used an earlier call.
            while schedule.wait_for_verdict() and schedule.safe_call != schedule.call:
                self._take(schedule, step)
        elif schedule.is_due(self._every):
            self._take(schedule, step)
        if watch is not None:
            watch.reset()

    def _ask_for_signal(self) -> None:
        with suppress(rdzv.GroupFailed):  # The generation's end is the answer.
            self._group._link.call(Operation("await_signal", (self._group.generation,), nothing, quiet=True), None)

    def _take(self, schedule: Schedule, step: int) -> None:
        objects, pace, began_at = self._objects, schedule.pace(), time.monotonic()
        shared = objects.get()
        layout = objects.layout(shared, self._ordinal)
        packed = Packed(shared, self._own_state(), objects.statistics(), objects.meshes)
        saved, asked_at = (
            Saved(schedule.call, step, layout, packed.shared_bytes, self._has_stopped, pace),
            time.monotonic(),
        )
        slot, is_new = schedule.take_slot(packed.size)
        began_at += (time.monotonic() - asked_at) * is_new  # That is paid only once.
        queued_at: list[float] = []

        def on_copied(ordered_seconds: float, overlapped_seconds: float, is_whole: bool) -> None:
            seconds = min([*queued_at, time.monotonic()]) - began_at + ordered_seconds
            seconds += max(overlapped_seconds - pace / 2, 0)  # The optimizer's step has waited for the rest.
            schedule.tell_saved(saved._replace(seconds=seconds, is_whole=is_whole))

        self._copier.copy(slot, packed.copies(slot.bytes), on_copied)
        queued_at.append(time.monotonic())
        schedule.begin_pace()


class FrameworkSnapshots(Snapshots):
    """For a trainer's callback. The rest of its state may differ by rank. `set_rest` also gets the objects' states."""

    def __init__(
        self,
        group: rdzv.Group,
        every: int | None,
        objects: dict[str, Any],
        get_rest: Callable[[], Any],
        set_rest: Callable[[Any, dict[str, Any]], object],
    ) -> None:
        super().__init__(group, every=every, **objects)
        self._get_rest, self._set_rest = get_rest, set_rest
        self._random_states: dict[str, Any] | None = None

    def restore_random_states(self) -> None:
        """Once more, since a trainer draws numbers on its way to the first step."""
        if self._random_states is not None:
            set_random_states(self._random_states)
            self._random_states = None

    def _own_state(self) -> dict[str, Any]:
        return super()._own_state() | {"rest": self._get_rest()}

    def _load(self, shared: dict[str, Any], own: dict[str, Any]) -> None:
        super()._load(shared, own)
        self._set_rest(own["rest"], shared)
        self._random_states = own.get("random")


def _step(name: str, value: int) -> int:
    if abs(step := integer(name, value)) > STEP_MAX:
        raise ValueError(f"{name} must be between -2**62 and 2**62, not {step}")
    return step
