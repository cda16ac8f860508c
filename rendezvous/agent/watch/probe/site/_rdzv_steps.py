"""The part of the probe that counts a worker's steps.

The step is the one that the program gives to rdzv, or else its optimizer's own count, or else the number of optimizer
steps since the start. A program may have several optimizers, and the one that steps most often stands for them.
"""

import sys
from _weakref import ref
from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable  # noqa: UP035

    Reading = tuple[str, int, int, float, float]  # the first fields of `Steps` in rdzv/protocol/messages.py

_TELL_SECONDS = 0.1
_WARM_UP_STEPS = 100  # A state that is loaded this early is where the training begins.
_IDLE_STEPS = 100  # An optimizer that has let another take this many has been set aside.
_REREAD_STEPS = 1000  # A fused optimizer does not count the steps that a gradient scaler skips.
_UNCOPIED, _PINNED_MAX = -1, 256

_pinned: "list[Any]" = []  # Freeing one calls CUDA, which the probe's thread must never do.
current: "Steps | None" = None  # rdzv's client calls its `give`


class _Tally:
    """Of one optimizer. It keeps none of its memory alive."""

    def __init__(self, optimizer: "Any") -> None:
        self.optimizer = ref(optimizer)
        self.count = self.count_at_leaders_step = self.read_at = 0
        self.first_at = self.last_at = monotonic()
        self.state_id = 0  # `load_state_dict` makes a new state.
        self.first = 1
        self.pinned: Any = None
        self.offset: int | None = None  # from `count` to the optimizer's own count, if it has one
        self.copy: tuple[Any, int, float] | None = None  # of its own count, with `count` and the time then

    def ask(self, optimizer: "Any") -> None:
        """On the program's thread. A count that is on a GPU is copied behind the work that is queued there."""
        torch, state = sys.modules["torch"], optimizer.state
        self.state_id, self.read_at = id(state), self.count
        own: Any = next(iter(state.values())).get("step") if state else None
        own = own.to_local() if hasattr(own, "to_local") else own
        if isinstance(own, torch.Tensor) and own.device.type != "cpu":
            if own.device.type != "cuda":
                return
            if torch.cuda.is_current_stream_capturing():
                self.state_id = 0
                return
            if self.pinned is None or self.copy is not None:
                if len(_pinned) == _PINNED_MAX:
                    return
                self.pinned = torch.empty(own.shape, dtype=own.dtype, device="cpu", pin_memory=True)
                _pinned.append(self.pinned)
            own = self.pinned.fill_(_UNCOPIED).copy_(own, non_blocking=True)
        elif own is not None:
            own = int(own)
        if own is not None:
            self.copy = own, self.count, self.last_at

    def settle(self) -> None:
        """On the probe's thread, with no call to CUDA."""
        copy = self.copy
        if copy is not None and int(copy[0]) != _UNCOPIED:
            own, count, at = int(copy[0]), copy[1], copy[2]
            if count <= _WARM_UP_STEPS and own - count != self.offset:
                self.first, self.first_at = own, at
            self.offset, self.copy = own - count, None if self.copy is copy else self.copy


class Steps:
    """`tell` is called after a step, but seldom, so that a worker which is killed has left its last."""

    def __init__(self, tell: "Callable[[], None]") -> None:
        global current
        current = self
        self._tell, self._told_at = tell, 0.0
        self._tallies: dict[int, _Tally] = {}
        self._leader: _Tally | None = None
        self._given: Reading | None = None
        self._hook: Any = None
        self._is_hidden = False
        self._replayed, self._replayed_at = 0, 0.0

    def give(self, step: int) -> None:
        given, now = self._given, monotonic()
        if given is None:
            self._given = "given", step, step, now, now
        elif step != given[2]:
            self._given = "cyclic" if step < given[2] else given[0], given[1], step, given[3], now
        self._tell_if_due(now)

    def follow(self) -> None:
        """Call it regularly. It adds the hook once the program has imported PyTorch."""
        module = sys.modules.get("torch.optim.optimizer")
        if self._hook is None and hasattr(module, "register_optimizer_step_post_hook"):
            self._hook = module.register_optimizer_step_post_hook(self._after_step)  # type: ignore[union-attr]
        disable = getattr(sys.modules.get("torch._dynamo"), "disable", None)
        if self._hook is not None and disable is not None and not self._is_hidden:
            # `torch.compile` would trace the hook, and compile again for each count.
            self._hook.hooks_dict_ref()[self._hook.id] = disable(self._after_step)
            self._is_hidden = True

    def count(self) -> int:
        return max((each.count for each in list(self._tallies.values())), default=0)

    def read(self, replayed: int) -> "Reading | None":
        """`replayed` is the number of steps that graphs have replayed, less those that were only captured."""
        if replayed != self._replayed:
            self._replayed, self._replayed_at = replayed, monotonic()
        tally = self._choose_leader()
        if self._given is not None or tally is None:
            return self._given
        tally.settle()
        last, last_at = tally.count + replayed, max(tally.last_at, self._replayed_at)
        if tally.offset is not None:
            return "optimizer", tally.first, last + tally.offset, tally.first_at, last_at
        return None if tally.copy is not None or last < 1 else ("counted", 1, last, tally.first_at, last_at)

    def _choose_leader(self) -> "_Tally | None":
        leader, tallies = self._leader, list(self._tallies.values())
        for each in tallies:
            lead = each.count - each.count_at_leaders_step
            if leader is None or (lead and (each.count > leader.count or lead > _IDLE_STEPS or not leader.optimizer())):
                leader = each
        if leader is not None and leader.count != leader.count_at_leaders_step:
            for each in tallies:
                each.count_at_leaders_step = each.count
        for key, each in list(self._tallies.items()):
            if each.optimizer() is None and self._tallies.get(key) is each:
                del self._tallies[key]
        self._leader = leader
        return leader

    def _after_step(self, optimizer: "Any", *_: object) -> None:
        try:
            tally = self._tallies.get(id(optimizer))
            if tally is None or tally.optimizer() is not optimizer:
                if _is_only_making_state():
                    return
                tally = self._tallies[id(optimizer)] = _Tally(optimizer)
            tally.count += 1
            now = tally.last_at = monotonic()
            if id(optimizer.state) != tally.state_id or (
                tally.count - tally.read_at >= _REREAD_STEPS and not tally.copy
            ):
                tally.ask(optimizer)
            self._tell_if_due(now)
        except Exception:  # Any class may be an optimizer, and its step must not fail for the probe's sake.
            pass

    def _tell_if_due(self, now: float) -> None:
        if now - self._told_at >= _TELL_SECONDS:
            self._told_at = now
            self._tell()


def _is_only_making_state() -> bool:
    """PyTorch's distributed checkpoints take an empty step before they load."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_init_optim_state":
        frame = frame.f_back
    return frame is not None
