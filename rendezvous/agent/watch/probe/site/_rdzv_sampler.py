"""The probe's thread. It samples the worker's progress, and gives its stacks when the agent asks.

It speaks through files in the folder that RDZV_PROBE_DIR names, since a sidecar shares nothing else with the worker.
Each holds a Python literal on one line. NAME is new for each process.

    request         from the agent: a number, which rises to ask for a look
    NAME.process    who this is. It is locked while the process lives, and faulthandler appends to it.
    NAME.progress   the latest sample, once the process has had a process group or has waited for others
    NAME.look       the answer to a request: first its number alone, and then with the stacks and the wait
    NAME.thread     this thread's id
    NAME.bell       a FIFO. A write makes the kernel signal this thread, and faulthandler then needs no GIL.

The signal goes to this thread alone, so it interrupts no system call of the program's. The thread imports nothing.
"""

import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`, which is slow.
import _thread
import atexit
import faulthandler
import fcntl
import gc
import os
import sys
from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Callable  # noqa: UP035

_Waits = __import__("_rdzv_waits").Waits
_describe_chain = __import__("_rdzv_probe").describe_chain

_SAMPLE_SECONDS, _HELPER_SECONDS = 0.25, 0.5
_FRAMES_MAX, _THREADS_MAX, _ERROR_LENGTH_MAX = 100, 32, 1000
_F_SETSIG, _F_SETOWN_EX, _F_OWNER_TID = 10, 15, 0
_IS_LINUX = sys.platform == "linux"
_STACKS_SIGNAL = _signal.SIGRTMAX - 3 if _IS_LINUX else None
_OTHER_SIGNALS = {*range(1, 32), *(range(_signal.SIGRTMIN, _signal.NSIG) if _IS_LINUX else ())} - {_STACKS_SIGNAL}
_LAUNCH_VARIABLES = ("RDZV_PROBE_RANK", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_RING_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")

_current: "_Sampler | None" = None


class _Sampler:
    def __init__(self, folder: str, is_helper: bool) -> None:
        self.folder = folder
        self.pid = os.getpid()
        self.waits = None if is_helper else _Waits()
        self._stem = os.path.join(folder, os.urandom(8).hex())
        self._main_thread = _thread.get_ident()
        self._in_torch = _thread.allocate_lock()
        self._has_bell, self._may_park, self._has_parked = _held_lock(), _held_lock(), _held_lock()
        self._samples = self._waiting_samples = 0
        self._is_reporting = False
        self._ending: str | None = None  # once Python is exiting: its uncaught exception, or empty
        self._chain: object = ()
        self._answered = b""
        self.also: Callable[[], None] = lambda: None  # called with each sample, and at the exit

    def start(self) -> None:
        facts = {name: os.environ[name] for name in _LAUNCH_VARIABLES if name in os.environ}
        namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
        descriptor = _create(self._stem + ".new")
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
        os.write(descriptor, _line((self.pid, namespace, monotonic(), facts)))
        os.rename(self._stem + ".new", self._stem + ".process")
        if _STACKS_SIGNAL is not None:
            faulthandler.unregister(_STACKS_SIGNAL)  # A fork has its parent's.
            _signal.signal(_STACKS_SIGNAL, _signal.SIG_IGN)  # Python puts this back as it exits.
            faulthandler.register(_STACKS_SIGNAL, descriptor)
        # The thread inherits the mask. It must not take a signal that the program has blocked to wait for it.
        before = _signal.pthread_sigmask(_signal.SIG_BLOCK, _OTHER_SIGNALS)
        try:
            _thread.start_new_thread(self._run, ())
        finally:
            _signal.pthread_sigmask(_signal.SIG_SETMASK, before)
        self._has_bell.acquire(timeout=1)  # Or a program that takes the GIL for good at once would give no stacks.

    def stop(self) -> None:
        """Python ends a thread that wants the GIL after this. That aborts the process if the thread is inside PyTorch,
        or if libgcc cannot be loaded, as with no descriptor left. So the thread is parked for good.
        """
        self._may_park.release()
        self._has_parked.acquire(timeout=1)
        is_locked = self._in_torch.acquire(timeout=1)
        error = getattr(sys, "last_value", None)
        self._ending = "" if error is None else f"{type(error).__name__}: {error}"[:_ERROR_LENGTH_MAX]
        self._chain = _describe_chain(error)
        # A worker can lose a peer before any sample has seen its process group.
        self._is_reporting |= error is not None and "torch.distributed" in sys.modules
        if is_locked:
            self._write_progress("")
            self._in_torch.release()
        self.also()

    def _run(self) -> None:
        try:
            self._open_bell()
        except OSError:  # All else works without it.
            pass
        self._has_bell.release()
        while True:
            # The pause varies, so that the samples cannot keep time with the program's steps.
            pause = _SAMPLE_SECONDS * (0.5 + os.urandom(1)[0] / 256) if self.waits else _HELPER_SECONDS
            due = monotonic() + pause
            if self._may_park.acquire(timeout=pause):
                self._has_parked.release()
                self._may_park.acquire()
            try:
                with self._in_torch:
                    self._sample(missed=int((monotonic() - due) / _SAMPLE_SECONDS + 0.5))
                self.also()
                self._answer()
            except Exception:  # The program may be changing its groups, or have no descriptor to spare.
                pass

    def _open_bell(self) -> None:
        if _STACKS_SIGNAL is not None:
            thread_id = int(os.path.basename(os.readlink("/proc/thread-self")))
            _write(self._stem + ".thread", thread_id)
            os.mkfifo(self._stem + ".bell")
            os.chmod(self._stem + ".bell", 0o622)
            bell = os.open(self._stem + ".bell", os.O_RDWR)
            owner = b"".join(number.to_bytes(4, sys.byteorder) for number in (_F_OWNER_TID, thread_id))
            fcntl.fcntl(bell, _F_SETOWN_EX, owner)
            fcntl.fcntl(bell, _F_SETSIG, _STACKS_SIGNAL)
            fcntl.fcntl(bell, fcntl.F_SETFL, os.O_ASYNC)

    def _sample(self, missed: int) -> None:
        """Samples are missed while the program holds the GIL. It was not waiting then, even if it is by now."""
        if self.waits is not None and self._ending is None:
            frames = _current_frames()
            del frames[_thread.get_ident()]
            kind, is_sure = self.waits.glance(frames.pop(self._main_thread, None), list(frames.values()))
            self._is_reporting |= bool(kind) or self.waits.has_had_groups
            if self._is_reporting and kind != "init":
                self._samples += 1 + missed
                self._waiting_samples += is_sure and not missed
            self._write_progress(kind)

    def _write_progress(self, kind: str) -> None:
        if self.waits is not None and self._is_reporting:
            counts = self.waits.moves, self._samples, self._waiting_samples
            backends = self.waits.uses_gpu, self.waits.unread
            _write(self._stem + ".progress", (*counts, kind, self._ending, self._chain, *backends))

    def _answer(self) -> None:
        with open(os.path.join(self.folder, "request"), "rb", buffering=0) as file:
            request = file.read()
        if request == self._answered:
            return
        self._answered, number = request, int(request)
        if number:
            _write(self._stem + ".look", (number, None))
            look = self._look()
            _write(self._stem + ".new", (number, look))
            os.rename(self._stem + ".new", self._stem + ".look")

    def _look(self) -> "dict[str, object]":
        frames = _current_frames()
        main = frames.pop(self._main_thread, None)
        del frames[_thread.get_ident()]
        names = {each.ident: each.name for each in list(getattr(sys.modules.get("threading"), "_active", {}).values())}
        others = [(names.get(ident, "unnamed"), _stack(frame)) for ident, frame in list(frames.items())[:_THREADS_MAX]]
        look: dict[str, object] = {"main": _stack(main), "others": others}
        with self._in_torch:
            if self.waits is not None and self._ending is None:
                try:
                    look.update(self.waits.look(main, list(frames.values())))
                except Exception:  # A new PyTorch may have other fields, and the stacks are still of use.
                    look["is_unread"] = True
        return look


def _held_lock() -> "_thread.LockType":
    lock = _thread.allocate_lock()
    lock.acquire()
    return lock


def _current_frames() -> "dict[int, FrameType]":
    """Before 3.11.9, a collection inside this call can deadlock."""
    if not ((3, 11) <= sys.version_info < (3, 11, 9) and gc.isenabled()):
        return sys._current_frames()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        gc.enable()


def _stack(frame: "FrameType | None") -> "list[tuple[str, int, str]]":
    """The innermost frame comes first."""
    stack: list[tuple[str, int, str]] = []
    while frame is not None and len(stack) < _FRAMES_MAX:
        stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return stack


def _line(value: object) -> bytes:
    return ascii(value).encode() + b"\n"


def _create(path: str) -> int:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
    os.fchmod(descriptor, 0o644)  # A sidecar may be another user.
    return descriptor


def _write(path: str, value: object) -> None:
    """It keeps no descriptor, since a program may close them all and then use the number again."""
    descriptor = _create(path)
    try:
        os.write(descriptor, _line(value))
    finally:
        os.close(descriptor)


def _start_in_fork() -> None:
    """Only in multiprocessing's children. Other forks may be about to do what a process with threads cannot."""
    parent, caller = _current, sys._getframe().f_back
    if parent is not None and caller is not None and "multiprocessing" in caller.f_code.co_filename:
        try:  # PyTorch's state is the parent's, and one of its locks may be held for ever.
            _start(parent.folder, is_helper=parent.waits is None or parent.waits.has_used_torch())
        except (OSError, RuntimeError):
            pass


def _stop() -> None:
    if _current is not None and _current.pid == os.getpid():
        try:
            _current.stop()
        except Exception:  # The folder may be gone, or the exception may have no text.
            pass


def _start(folder: str, is_helper: bool) -> _Sampler:
    global _current
    _current = _Sampler(folder, is_helper)
    _current.start()
    return _current


def start(folder: str) -> _Sampler:
    if not any(map(os.environ.get, _RING_SIZE_VARIABLES)):  # Before PyTorch 2.11, the recorders are off without it.
        os.environ[_RING_SIZE_VARIABLES[0]] = "2000"
    sampler = _start(folder, is_helper=False)
    atexit.register(_stop)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_start_in_fork)
    return sampler
