"""The part of the probe that tells whether a Python is working, when it neither steps nor waits for others.

It works if it, or a process that it has started, computes or moves data. It also works if one of the program's threads
keeps waking for more than to sleep again, as in a slow download. The kernel's counters that this needs are Linux's.
"""

import dis
import os
import sys
import time
from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType

    Use = dict[str, tuple[float, int]]  # by pid: CPU time, with that of the children that have ended, and bytes

_is_own, _callee = __import__("_rdzv_imports").is_own, __import__("_rdzv_gpu").callee_of

_WINDOW_SECONDS = 1.0
_CPU_SHARE, _BYTES_A_SECOND = 0.05, 8192  # An idle process with PyTorch's threads, or a logger's, uses less.
_HISTORY, _AWAKE_MIN = 0xFFFF, 4  # Of 16 samples. One alone may have caught a sleep loop at its test.
_WAITING_FILES = ("/threading.py", "/selectors.py", "/subprocess.py", "/popen_fork.py")
_SLEEPS = ("sleep", "acquire")
_CODES_MAX = 1000
_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")


_AWAKE, _IN_OWN_SLEEP, _IN_LIBRARYS_WAIT = range(3)


class _Thread:
    def __init__(self, native_id: int) -> None:
        self._id = native_id
        self._seconds, self._calls = 0.0, b""
        self._awake, self._in_own_sleep = _HISTORY, 0  # a bit for each sample

    def has_worked(self, state: int) -> bool:
        """A library's loop may end and begin again between samples, which only the thread's reads and writes show."""
        before = self._seconds, self._calls
        try:
            self._seconds = time.clock_gettime(~self._id << 3 | 6)  # `pthread_getcpuclockid` crashes if it has ended.
            if state == _IN_LIBRARYS_WAIT and self._seconds != before[0]:
                with open(f"/proc/self/task/{self._id}/io", "rb", buffering=0) as file:
                    self._calls = file.read()
        except OSError:
            return True
        self._awake = (self._awake << 1 | (state == _AWAKE)) & _HISTORY
        self._in_own_sleep = (self._in_own_sleep << 1 | (state == _IN_OWN_SLEEP)) & _HISTORY
        if state == _AWAKE:
            return self._seconds != before[0] and bin(self._awake).count("1") >= _AWAKE_MIN
        return self._calls != before[1] and not self._in_own_sleep


class Work:
    def __init__(self) -> None:
        self.worked_at = monotonic()
        self._threads: dict[int, _Thread] = {}
        self._loops: dict[CodeType, list[tuple[int, int, bool]]] = {}
        self._is_related: dict[str, bool] = {}  # by pid
        self._use: Use = {}
        self._use_read_at: float | None = None

    def sample(self, main: "FrameType | None", others: "dict[int, FrameType]") -> None:
        """`others` are by the kernel's id of the thread."""
        now, frames = monotonic(), others if main is None else {os.getpid(): main, **others}
        self._threads = {each: state for each, state in self._threads.items() if each in frames}
        programs = (each for each, frame in frames.items() if frame is main or _is_programs(frame))
        if sys.platform != "linux" or any(self._has_worked(each, frames[each]) for each in programs):
            self.worked_at, self._use_read_at = now, None
        elif self._use_read_at is None or now - self._use_read_at >= _WINDOW_SECONDS:
            before, self._use = self._use, self._read_use()
            if self._use_read_at is not None and _have_worked(before, self._use, now - self._use_read_at):
                self.worked_at = now
            self._use_read_at = now

    def _has_worked(self, thread: int, frame: "FrameType") -> bool:
        return self._threads.setdefault(thread, _Thread(thread)).has_worked(self._state_of(frame))

    def _state_of(self, innermost: "FrameType") -> int:
        """A `for` gets somewhere with each turn, and an event loop's tasks cannot be seen."""
        if not (innermost.f_code.co_filename.endswith(_WAITING_FILES) or _callee(innermost) in _SLEEPS):
            return _AWAKE
        frame: FrameType | None = innermost
        while frame is not None:
            file = frame.f_code.co_filename
            around = [each for each in self._loops_in(frame.f_code) if each[0] <= frame.f_lasti <= each[1]]
            if file.endswith("/asyncio/base_events.py") or (around and min(around, key=_length)[2]):
                return _AWAKE
            if around:
                return _IN_OWN_SLEEP if _is_own(file) or file == "<string>" else _IN_LIBRARYS_WAIT
            frame = frame.f_back
        return _IN_OWN_SLEEP

    def _loops_in(self, code: "CodeType") -> "list[tuple[int, int, bool]]":
        """The first and last offset of each, and whether it is a `for`."""
        if code not in self._loops:
            if len(self._loops) == _CODES_MAX:
                self._loops.clear()
            steps = list(dis.get_instructions(code))
            fors = {each.offset for each in steps if each.opname == "FOR_ITER"}
            fors |= {each.offset for each in steps if each.opname == "EXTENDED_ARG" and each.offset + 2 in fors}
            jumps = (each for each in steps if "JUMP" in each.opname and each.argval < each.offset)
            self._loops[code] = [(each.argval, each.offset, each.argval in fors) for each in jumps]
        return self._loops[code]

    def _read_use(self) -> "Use":
        use = {}
        for pid in self._related():
            try:
                use[pid] = sum(map(int, _status(pid)[11:15])) / _TICKS_A_SECOND, _bytes_moved(pid)
            except (OSError, ValueError):
                continue
        return use

    def _related(self) -> "list[str]":
        """This process, its descendants, and the rest of its process group, such as a script's other commands."""
        pids = set(filter(str.isdigit, os.listdir("/proc")))
        known = self._is_related = {pid: verdict for pid, verdict in self._is_related.items() if pid in pids}
        known[str(os.getpid())], group = True, str(os.getpgrp())
        for pid in sorted(pids - known.keys(), key=int):
            try:
                _, parent, its_group = _status(pid)[:3]
                known[pid] = its_group == group or known.get(parent, False)
            except (OSError, ValueError):
                continue
        return [pid for pid, verdict in known.items() if verdict]


def _length(loop: "tuple[int, int, bool]") -> int:
    return loop[1] - loop[0]


def _have_worked(before: "Use", after: "Use", seconds: float) -> bool:
    least = _CPU_SHARE * seconds, _BYTES_A_SECOND * seconds
    return any(after[pid][i] - before[pid][i] > least[i] for pid in before.keys() & after.keys() for i in (0, 1))


def _is_programs(innermost: "FrameType") -> bool:
    """Libraries' own threads wake for their heartbeats. A pool's threads do what the program has given them."""
    frame: FrameType | None = innermost
    while frame is not None:
        file = frame.f_code.co_filename
        if _is_own(file) or file.endswith(("<string>", "/futures/thread.py", "/multiprocessing/pool.py")):
            return True
        frame = frame.f_back
    return False


def _status(pid: str) -> "list[str]":
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        return file.read().rpartition(b")")[2].decode().split()


def _bytes_moved(pid: str) -> int:
    """Reads count only if they reach a disk, since monitors keep reading /proc."""
    try:
        with open(f"/proc/{pid}/io", "rb", buffering=0) as file:
            return sum(
                int(line.split()[1]) for line in file.read().splitlines() if line.startswith((b"wchar", b"read_b"))
            )
    except OSError:
        return 0
