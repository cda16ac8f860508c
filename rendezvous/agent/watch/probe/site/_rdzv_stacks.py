"""The part of the probe that reads other threads' stacks.

It works on copies. A real frame that is held keeps its function's variables alive after that has returned, and their
finalizers would then run late, and on the probe's thread.
"""

import _thread
import gc
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Callable, TypeVar  # noqa: UP035

    T = TypeVar("T")
    Stack = list[tuple[str, int, str]]  # The innermost frame comes first.

_WITH_ARGUMENTS = ("send", "recv", "isend", "irecv", "_create_c10d_store")  # of PyTorch's functions


class Frame:
    """In place of a real one. Unless `detailed`, only the innermost has its line, and none has variables."""

    __slots__ = ("f_back", "f_code", "f_lasti", "f_lineno", "f_locals")
    f_back: "Frame | None"

    def __init__(self, real: "FrameType", detailed: bool) -> None:
        self.f_back, self.f_code, self.f_lasti = None, real.f_code, real.f_lasti
        if detailed:
            self.f_lineno = real.f_lineno
            is_wanted = self.f_code.co_name in _WITH_ARGUMENTS and "/torch/" in self.f_code.co_filename
            self.f_locals = dict(real.f_locals) if is_wanted else {}


def other_threads(detailed: bool = False) -> "dict[int, Frame]":
    """The innermost frame of each."""
    frames = without_collections(sys._current_frames)
    del frames[_thread.get_ident()]
    return {thread: _copy(frames.pop(thread), detailed) for thread in list(frames)}


def _copy(innermost: "FrameType", detailed: bool) -> Frame:
    first = last = Frame(innermost, detailed)
    first.f_lineno = innermost.f_lineno
    real = innermost.f_back
    while real is not None:
        last.f_back = last = Frame(real, detailed)
        real = real.f_back
    return first


def without_collections(look_at_threads: "Callable[[], T]") -> "T":
    """Before 3.11.9, a collection inside such a call can deadlock."""
    if not ((3, 11) <= sys.version_info < (3, 11, 9) and gc.isenabled()):
        return look_at_threads()
    gc.disable()
    try:
        return look_at_threads()
    finally:
        gc.enable()


def is_at_prompt(frame: "Frame | None") -> bool:
    """Of pdb and its kin, or of debugpy and PyCharm."""
    while frame is not None:
        name, file = frame.f_code.co_name, frame.f_code.co_filename
        if (name == "interaction" and "pdb" in file) or (name == "do_wait_suspend" and "pydevd" in file):
            return True
        frame = frame.f_back
    return False


def stack_of(frame: "Frame | None") -> "Stack":
    stack = []
    while frame is not None:
        stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return stack


def shortened(stack: "Stack", frames_max: int) -> "Stack":
    """A frame with no file stands for that many in the middle."""
    outer, cut = frames_max // 4, len(stack) - frames_max
    return [*stack[: frames_max - outer], ("", cut, ""), *stack[-outer:]] if cut > 0 else stack
