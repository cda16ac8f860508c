"""The part of the probe that counts a worker's steps.

The step is the one that the program gives to rdzv, or else its optimizer's own count, or else the number of optimizer
steps since the start. A program may have several optimizers. Of those with a count, the one that steps most often
stands for them.
"""

import sys
from _weakref import ref
from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable  # noqa: UP035

    Reading = tuple[str, int, int, float, float]  # the first fields of `Steps` in rdzv/protocol/messages.py

_SLOW_SECONDS = 0.1
_NESTED_FRAMES_MAX = 12
_WARM_UP_STEPS = 100  # A state that is loaded this early is where the training begins.
_IDLE_STEPS = 100  # An optimizer that has let another take this many has been set aside.
_REREAD_STEPS = 1000  # A fused optimizer does not count the steps that a gradient scaler skips.
_PARAMETERS_READ = 64  # Each has a count, and one that is seldom used has a lower.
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
        self.may_nest = not type(optimizer).__module__.startswith("torch.optim.")
        self.pinned: Any = None
        self.offset: int | None = None  # from `count` to the optimizer's own count, if it has one
        self.copy: tuple[Any, int, float] | None = None  # of its own count, with `count` and the time then

    @property
    def standing(self) -> "tuple[bool, int]":
        return self.offset is not None or self.copy is not None, self.count

    def ask(self, optimizer: "Any") -> None:
        """On the program's thread. Counts that are on a GPU are copied behind the work that is queued there."""
        torch, states = sys.modules["torch"], list(optimizer.state.values())
        self.state_id, self.read_at = id(optimizer.state), self.count
        found = (each.get("step") for each in states[:: len(states) // _PARAMETERS_READ + 1])
        counts = [each.to_local() if hasattr(each, "to_local") else each for each in found if each is not None]
        on_gpu = [each for each in counts if getattr(each, "is_cuda", False)]
        if not on_gpu:
            counts = [int(each) for each in counts if getattr(each, "is_cpu", True)]
        elif torch.cuda.is_current_stream_capturing():
            self.state_id, counts = 0, []
        else:
            counts = self._copied(torch, on_gpu)
        if len(counts):
            self.copy = counts, self.count, self.last_at

    def _copied(self, torch: "Any", counts: "list[Any]") -> "Any":
        if self.pinned is None or self.copy is not None:
            if len(_pinned) == _PINNED_MAX:
                return []
            self.pinned = torch.empty(_PARAMETERS_READ, dtype=counts[0].dtype, device="cpu", pin_memory=True)
            _pinned.append(self.pinned)
        copies = self.pinned[: len(counts)].fill_(_UNCOPIED)
        for copy, count in zip(copies, counts):  # noqa: B905
            copy.copy_(count.reshape(()), non_blocking=True)
        return copies

    def settle(self) -> None:
        """On the probe's thread, with no call to CUDA."""
        copy = self.copy
        counts = [_UNCOPIED] if copy is None else copy[0] if isinstance(copy[0], list) else copy[0].tolist()
        if copy is not None and _UNCOPIED not in counts:
            own, count, at = int(max(counts)), copy[1], copy[2]
            if count <= _WARM_UP_STEPS and own - count != self.offset:
                self.first, self.first_at = own, at
            self.offset, self.copy = own - count, None if self.copy is copy else self.copy


class Steps:
    """`tell` is called after a slow step, so that a worker which is killed has left its last."""

    def __init__(self, tell: "Callable[[], None]") -> None:
        global current
        current = self
        self._tell = tell
        self._tallies: dict[int, _Tally] = {}
        self._leader: _Tally | None = None
        self._given: Reading | None = None
        self._is_hooked = self._is_hidden = False
        self._note = self._note_step
        self._own: Reading | None = None  # the last from an optimizer's own count
        self._replayed, self._replayed_at = 0, 0.0

    def give(self, step: int) -> None:
        given, now = self._given, monotonic()
        if given is None:
            self._given = "given", step, step, now, now
        elif step != given[2]:
            self._given = "cyclic" if step < given[2] else given[0], given[1], step, given[3], now
        if given is None or (now - given[4] >= _SLOW_SECONDS and step != given[2]):
            self._tell()

    def follow(self) -> None:
        """Call it regularly. It adds the hook once the program has imported PyTorch."""
        torch, module = sys.modules.get("torch"), sys.modules.get("torch.optim.optimizer")
        if not self._is_hooked and module and hasattr(torch, "optim") and hasattr(torch, "compiler"):
            self._is_hooked = True
            module.register_optimizer_step_post_hook(self._make_hook(torch))
        disable = getattr(sys.modules.get("torch._dynamo"), "disable", None)
        if disable is not None and not self._is_hidden:  # `torch.compile` would compile again for each count.
            self._note, self._is_hidden = disable(self._note_step), True

    def _make_hook(self, torch: "Any") -> "Callable[..., None]":
        """A hidden call breaks a compiled graph, so there it is made only after a step that has done so itself."""
        is_traced = torch.compiler.is_dynamo_compiling
        breaking = tuple(each for each in list(vars(torch.optim).values()) if _breaks_graphs(each))

        def after_step(optimizer: "Any", arguments: object, options: object) -> None:
            if not is_traced() or type(optimizer) in breaking:
                self._note(optimizer)

        return after_step

    def count(self) -> int:
        return max((each.count for each in list(self._tallies.values())), default=0)

    def read(self, replayed: int) -> "Reading | None":
        """`replayed` is the number of steps that graphs have replayed, less those that were only captured."""
        if replayed != self._replayed:
            self._replayed, self._replayed_at = replayed, monotonic()
        leader, tally = self._leader, self._choose_leader()
        if self._given is not None or tally is None:
            return self._given
        tally.settle()
        last, last_at = tally.count + replayed, max(tally.last_at, self._replayed_at)
        if tally.offset is not None:
            own = self._own
            setback = 0 if own is None else own[2] - last - tally.offset
            if own is not None and (own[0] == "cyclic" or setback > (_WARM_UP_STEPS if tally is leader else 0)):
                self._own = "cyclic", own[1], last + tally.offset, own[3], last_at
            else:
                self._own = "optimizer", tally.first, last + tally.offset, tally.first_at, last_at
            return self._own
        return None if tally.copy is not None or last < 1 else ("counted", 1, last, tally.first_at, last_at)

    def _choose_leader(self) -> "_Tally | None":
        leader, tallies = self._leader, list(self._tallies.values())
        for each in tallies:
            lead = each.count - each.count_at_leaders_step
            if leader is None or (
                lead and (each.standing > leader.standing or lead > _IDLE_STEPS or not leader.optimizer())
            ):
                leader = each
        if leader is not None and leader.count != leader.count_at_leaders_step:
            for each in tallies:
                each.count_at_leaders_step = each.count
        for key, each in list(self._tallies.items()):
            if each.optimizer() is None and self._tallies.get(key) is each:
                del self._tallies[key]
        self._leader = leader
        return leader

    def _note_step(self, optimizer: "Any") -> None:
        try:
            tally = self._tallies.get(id(optimizer))
            if tally is None or tally.optimizer() is not optimizer:
                if _is_only_making_state():
                    return
                tally = self._tallies[id(optimizer)] = _Tally(optimizer)
            if tally.may_nest and _is_inside_own_step(optimizer):
                return
            tally.count += 1
            before, tally.last_at = tally.last_at, monotonic()
            if id(optimizer.state) != tally.state_id or (
                tally.count - tally.read_at >= _REREAD_STEPS and not tally.copy
            ):
                tally.ask(optimizer)
            if tally.last_at - before >= _SLOW_SECONDS and tally is self._leader and self._given is None:
                self._tell()
        except Exception:  # Any class may be an optimizer, and its step must not fail for the probe's sake.
            pass


def _is_only_making_state() -> bool:
    """PyTorch's distributed checkpoints take an empty step before they load."""
    frame: Any = sys._getframe()
    while frame is not None and frame.f_code.co_name != "_init_optim_state":
        frame = frame.f_back
    return frame is not None


def _is_inside_own_step(optimizer: object) -> bool:
    """PyTorch calls the hooks after `super().step()` too."""
    frame: Any = sys._getframe()
    wrappers = []
    for _ in range(_NESTED_FRAMES_MAX):
        if frame.f_code.co_name == "wrapper" and frame.f_code.co_filename.endswith("/optim/optimizer.py"):
            wrappers.append(frame)
        frame = frame.f_back
        if frame is None:
            break
    return any(each.f_locals.get("self") is optimizer for each in wrappers[1:])


def _breaks_graphs(optimizer_class: object) -> bool:
    step = getattr(optimizer_class, "step", None) if isinstance(optimizer_class, type) else None
    while hasattr(step, "__wrapped__"):
        if step.__code__.co_name == "_use_grad":  # type: ignore[union-attr]
            return True
        step = step.__wrapped__  # type: ignore[union-attr]
    return False
