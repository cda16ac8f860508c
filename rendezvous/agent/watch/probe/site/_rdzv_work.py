"""The part of the probe that tells whether a Python is working, when it neither steps nor waits for others.

It works if it, or a process that it has started, computes or moves data. It also works if one of the program's threads
keeps waking for more than to sleep again, as in a slow download. The kernel's counters that this needs are Linux's.
"""

import dis
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType

    Use = dict[str, tuple[float, int]]  # by pid: CPU time, with that of the children that have ended, and bytes

_is_own = __import__("_rdzv_imports").is_own

_WINDOW_SECONDS = 1.0
_CPU_SHARE, _BYTES_A_SECOND = 0.05, 8192  # An idle process with PyTorch's threads, or a logger's, uses less.
_HISTORY, _AWAKE_MIN = 0xFFFF, 4  # Of 16 samples. One alone may have caught a sleep loop at its test.
_WAITING_FILES = ("/threading.py", "/selectors.py", "/subprocess.py", "/popen_fork.py")
_CODES_MAX = 1000
_TICKS_A_SECOND = os.sysconf("SC_CLK_TCK")


class Work:
    def __init__(self) -> None:
        self.worked_at = time.monotonic()
        self._threads: dict[int, tuple[float, int]] = {}  # by id: CPU time, and a bit for each sample that was awake
        self._loops: dict[CodeType, list[tuple[int, int, bool]]] = {}
        self._is_related: dict[str, bool] = {}  # by pid
        self._use: Use = {}
        self._use_read_at: float | None = None

    def sample(self, main: "FrameType | None", others: "dict[int, FrameType]") -> None:
        """`others` are by the kernel's id of the thread."""
        now, frames = time.monotonic(), others if main is None else {os.getpid(): main, **others}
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
        try:
            seconds = time.clock_gettime(~thread << 3 | 6)  # as `pthread_getcpuclockid`, which crashes if it has ended
        except OSError:
            return True
        before, history = self._threads.get(thread, (0, _HISTORY))
        is_awake = not self._is_in_sleep_loop(frame)
        history = (history << 1 | is_awake) & _HISTORY
        self._threads[thread] = seconds, history
        return seconds != before and is_awake and bin(history).count("1") >= _AWAKE_MIN

    def _is_in_sleep_loop(self, innermost: "FrameType") -> bool:
        """A `for` gets somewhere with each turn, and an event loop's tasks cannot be seen."""
        if not ("sleep" in innermost.f_code.co_names or innermost.f_code.co_filename.endswith(_WAITING_FILES)):
            return False
        frame: FrameType | None = innermost
        while frame is not None:
            if frame.f_code.co_filename.endswith("/asyncio/base_events.py"):
                return False
            around = [each for each in self._loops_in(frame.f_code) if each[0] <= frame.f_lasti <= each[1]]
            if around:
                return not min(around, key=lambda each: each[1] - each[0])[2]
            frame = frame.f_back
        return True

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
