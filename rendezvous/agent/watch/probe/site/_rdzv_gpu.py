"""The part of the probe that tells, with no call to CUDA, what a worker does with its GPU.

A collective on a GPU returns at once, and the wait comes at some later line. So it looks at which function a thread
stands in. It also follows graphs: nothing may be asked of CUDA during a capture, and no recorder sees a replay.
"""

import _thread
import dis
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import CodeType, FrameType
    from typing import Any

NO, MAYBE, SURELY = range(3)

_GPU_CALLS = ("wait", "run_backward", "replay", "bool", "float", "int", "format", "empty_cache")
_SYSTEM_CALLS = (
    *("sleep", "open", "read", "pread", "write", "flush", "fsync", "stat", "listdir", "scandir", "input", "print"),
    *("acquire", "select", "poll", "recv", "accept", "connect", "waitpid", "system", "pause", "sigwait"),
)
_GPU_FOLDERS = ("/torch/", "/torchinductor", "/triton/")
_FILE_READERS = ("/torch/serialization.py", "/torch/utils/data/")
_CODES_MAX = 2000
_GRAPH_CLASSES = {"cuda": "CUDAGraph", "xpu": "XPUGraph", "accelerator": "Graph"}

_callees: "dict[CodeType, dict[int, str]]" = {}


def waits_for_gpu(frame: "FrameType") -> int:
    """How likely that is, for a thread that stays in this innermost frame."""
    file, callee = frame.f_code.co_filename, callee_of(frame)
    if not callee or "is_completed" in frame.f_code.co_names:  # An operator may read a tensor, and a loop may poll.
        return SURELY
    if callee.startswith(_SYSTEM_CALLS) or file.endswith(("/threading.py", "/queue.py")):
        return NO
    is_of_gpu = callee in _GPU_CALLS or "ynchronize" in callee or hasattr(sys.modules["torch"].Tensor, callee)
    is_in_torch = any(each in file for each in _GPU_FOLDERS) and not any(each in file for each in _FILE_READERS)
    return SURELY if is_of_gpu or is_in_torch else MAYBE


def callee_of(frame: "FrameType") -> str:
    """The name of the function that the frame is calling, or empty if it is calling none."""
    if frame.f_code not in _callees:
        if len(_callees) == _CODES_MAX:
            _callees.clear()
        _callees[frame.f_code] = _callees_in(frame.f_code)
    return _callees[frame.f_code].get(frame.f_lasti, "")


def _callees_in(code: "CodeType") -> "dict[int, str]":
    """A call starts where its function's name does. Before Python 3.11 only the line is known, with the arguments."""
    found, names, line = {}, {}, None
    for each in dis.get_instructions(code):
        place = getattr(each, "positions", None)
        line = each.starts_line or line
        start = (place.lineno, place.col_offset) if place else line
        if each.opname.startswith("LOAD_") and "CONST" not in each.opname and isinstance(each.argval, str):
            if place or each.opname == "LOAD_METHOD" or start not in names:
                names[start] = each.argval
        elif "CALL" in each.opname:
            found[each.offset] = names.get(start, "?")
    return found


class Graphs:
    """`read_counts` gives the number of collectives that each group has been given, captured ones included."""

    def __init__(self, read_counts: "Callable[[], dict[str, int]]") -> None:
        self._read_counts = read_counts
        self._unwrapped = dict(_GRAPH_CLASSES)
        self._counted: set[type] = set()
        self.no_capture_begins = _thread.RLock()
        self.open_captures: dict[int, dict[str, int]] = {}  # by the graph's id, the counts at its start
        self.corrections: dict[str, int] = {}  # by group: collectives that were replayed, less those only captured

    def follow(self) -> None:
        """Call it regularly. It finds the classes once the program has imported them."""
        for device, name in list(self._unwrapped.items()):
            graph_class = getattr(sys.modules.get(f"torch.{device}.graphs"), name, None)
            if graph_class is not None:
                del self._unwrapped[device]
                _wrap(graph_class, "capture_begin", self._begin)
                _wrap(graph_class, "capture_end", lambda *call, of=graph_class: self._end(of, *call))

    def _begin(self, begin: "Callable[[], Any]", graph: "Any") -> "Any":
        with self.no_capture_begins:
            self.open_captures[id(graph)] = self._read_counts()
        try:
            return begin()
        except BaseException:
            self.open_captures.pop(id(graph), None)
            raise

    def _end(self, graph_class: type, end: "Callable[[], Any]", graph: "Any") -> "Any":
        try:
            return end()
        finally:
            now = self._read_counts()
            before = self.open_captures.pop(id(graph), now)
            captured = {group: now[group] - count for group, count in before.items() if now.get(group, 0) > count}
            graph._rdzv_collectives = captured
            self._correct(captured, -1)
            if captured and graph_class not in self._counted:  # Other programs' replays are left alone.
                self._counted.add(graph_class)
                _wrap(graph_class, "replay", self._replay)

    def _replay(self, replay: "Callable[[], Any]", graph: "Any") -> "Any":
        self._correct(getattr(graph, "_rdzv_collectives", {}), 1)
        return replay()

    def _correct(self, collectives: "dict[str, int]", sign: int) -> None:
        for group, count in collectives.items():
            self.corrections[group] = self.corrections.get(group, 0) + sign * count


def _wrap(owner: type, name: str, around: "Callable[..., Any]") -> None:
    method = getattr(owner, name)

    def wrapper(graph: "Any", *arguments: "Any", **options: "Any") -> "Any":
        return around(lambda: method(graph, *arguments, **options), graph)

    setattr(owner, name, sys.modules["functools"].update_wrapper(wrapper, method))
