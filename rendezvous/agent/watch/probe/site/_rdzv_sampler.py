"""The probe's thread. It samples the worker's progress, and gives its stacks when the agent asks.

It speaks through files in the folder that RDZV_PROBE_DIR names, since a sidecar shares nothing else with the worker.
The first line of each is a Python literal. The rest holds room, since the disk may fill up. NAME is new for each
process.

    request         from the agent: a number, which rises to ask for a look
    NAME.process    who this is. It is locked while the process lives, and faulthandler appends to it.
    NAME.work       when the last sample was taken, and when the process last worked
    NAME.progress   the latest sample, once the process has stepped, had a process group, waited for others or failed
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
import os
import sys
from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable  # noqa: UP035

_Waits = __import__("_rdzv_waits").Waits
_Steps, _Work = __import__("_rdzv_steps").Steps, __import__("_rdzv_work").Work
_probe: "Any" = __import__("_rdzv_probe")
_errors, _stacks = __import__("_rdzv_errors"), __import__("_rdzv_stacks")

_SAMPLE_SECONDS, _HELPER_SECONDS = 0.25, 0.5
_FRAMES_MAX, _FRAMES_ON_A_FULL_DISK, _THREADS_MAX, _ERROR_LENGTH_MAX = 100, 20, 32, 1000
_RESERVED_BYTES = {".work": 100, ".progress": 16 * 1024, ".look": 16 * 1024}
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
        self._alarm = _held_lock()
        self._steps = None if is_helper else _Steps(self._wake)
        self.waits = None if self._steps is None else _Waits(self._steps.count)
        self._work = _Work()
        self._stem, self._owner, self._started_at = "", os.stat(folder).st_uid, monotonic()
        self._main_thread = _thread.get_ident()
        self._in_torch = _thread.allocate_lock()
        self._has_bell, self._has_parked, self._for_ever = _held_lock(), _held_lock(), _held_lock()
        self._samples = self._waiting_samples = self._advances = 0
        self._is_reporting = self._may_park = False
        self._kind = ""
        self._reading: object = None
        self._ending: str | None = None  # once Python is exiting: its uncaught exception, or empty
        self._chain: object = ()  # of that exception, or of one that is unwinding
        self._raised_at: object = ()  # the frames of the one that is unwinding
        self._answered = b""
        self.also: Callable[[], None] = lambda: None  # called with each sample, and at the exit

    def start(self) -> None:
        self._facts = {name: os.environ[name] for name in _LAUNCH_VARIABLES if name in os.environ}
        if _STACKS_SIGNAL is not None:
            faulthandler.unregister(_STACKS_SIGNAL)  # A fork has its parent's.
            _signal.signal(_STACKS_SIGNAL, _signal.SIG_IGN)  # Python puts this back as it exits.
        self._register()
        if self._steps is not None:
            self._steps.follow()  # A standby has imported PyTorch already.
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
        self._may_park = True
        self._wake()
        self._has_parked.acquire(timeout=1)
        is_locked = self._in_torch.acquire(timeout=1)
        error = _probe.describe_failure() if _probe.has_failed() else {}
        self._ending = " ".join(error.get("message", "").split())[:_ERROR_LENGTH_MAX]
        self._chain, self._raised_at = error.get("chain", ()), ()
        # A worker can lose a peer before any sample has seen its process group.
        self._is_reporting |= bool(self._ending) and "torch.distributed" in sys.modules
        if is_locked:
            self._kind = ""
            self._write_progress()
            self._in_torch.release()
        self.also()

    def _register(self) -> None:
        stem = os.path.join(self.folder, os.urandom(8).hex())
        namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
        for suffix, size in _RESERVED_BYTES.items():
            if self.waits is not None or suffix != ".progress":
                _write(stem + suffix, (monotonic(),) * 2 if suffix == ".work" else None, size)
        descriptor = _create(stem + ".new")
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
        os.write(descriptor, _line((self.pid, namespace, self._started_at, self._facts)))
        os.rename(stem + ".new", stem + ".process")
        if _STACKS_SIGNAL is not None:
            faulthandler.register(_STACKS_SIGNAL, descriptor)
        self._stem = stem

    def _register_again(self) -> None:
        """After a cleaner has removed the files. Another user may have taken the folder's name."""
        if os.stat(self.folder).st_uid == self._owner:
            self._register()
            self._open_bell()

    def _wake(self) -> None:
        try:
            self._alarm.release()
        except RuntimeError:  # It has been woken already.
            pass

    def _run(self) -> None:
        try:
            self._open_bell()
        except OSError:  # All else works without it.
            pass
        self._has_bell.release()
        due, is_sampled = 0.0, True
        while True:
            if is_sampled:  # The pause varies, so that the samples cannot keep time with the program's steps.
                pause = _SAMPLE_SECONDS * (0.5 + os.urandom(1)[0] / 256) if self.waits else _HELPER_SECONDS
                due = monotonic() + pause
            self._alarm.acquire(timeout=max(due - monotonic(), 0))
            if self._may_park:
                self._has_parked.release()
                self._for_ever.acquire()
            is_sampled = monotonic() >= due
            try:
                if not is_sampled:
                    with self._in_torch:
                        self._write_progress()
                    continue
                if not os.path.exists(self._stem + ".process"):
                    self._register_again()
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
        frames, threads = _stacks.other_threads(), _threads()
        main = frames.pop(self._main_thread, None)
        native_ids = {ident: getattr(threads.get(ident), "native_id", None) for ident in frames}
        self._work.sample(main, {native: frames[ident] for ident, native in native_ids.items() if native})
        _write(self._stem + ".work", (monotonic(), self._work.worked_at))
        if self._steps is not None and self.waits is not None and self._ending is None:
            self._steps.follow()
            self._kind, is_sure = self.waits.glance(main, list(frames.values()))
            is_at_prompt = _stacks.is_at_prompt(main)
            self._advances += is_at_prompt
            _probe.prompted_at = monotonic() if is_at_prompt else _probe.prompted_at
            self._note_unwinding()
            self._is_reporting |= bool(self._kind or self._raised_at) or self.waits.has_had_groups or is_at_prompt
            if self._is_reporting and self._kind != "init":
                self._samples += 1 + missed
                self._waiting_samples += is_sure and not missed
            self._write_progress()

    def _note_unwinding(self) -> None:
        exception = _stacks.without_collections(lambda: _errors.unwinding_in(self._main_thread))
        self._chain = _errors.describe_chain(exception, _errors.plain_text)
        self._raised_at = (
            () if exception is None else _stacks.shortened(_errors.stack_of(exception), _FRAMES_ON_A_FULL_DISK)
        )

    def _write_progress(self) -> None:
        if self._steps is None or self.waits is None:
            return
        reading = self._steps.read(self.waits.replayed_steps)
        self._advances += reading != self._reading and not self.waits.has_just_failed()
        self._reading = reading
        self._is_reporting |= reading is not None
        if self._is_reporting:
            counts = self.waits.moves + self._advances, self._samples, self._waiting_samples
            error, backends = (self._ending, self._chain, self._raised_at), (self.waits.uses_gpu, self.waits.unread)
            _write(self._stem + ".progress", (*counts, self._kind, *error, *backends, reading))

    def _answer(self) -> None:
        with open(os.path.join(self.folder, "request"), "rb", buffering=0) as file:
            request = file.read()
        if request == self._answered:
            return
        self._answered, number = request, int(request)
        if number:
            _write(self._stem + ".look", (number, None))
            try:
                _write(self._stem + ".look", (number, self._look(_FRAMES_MAX, _THREADS_MAX)))
            except OSError:
                _write(self._stem + ".look", (number, self._look(_FRAMES_ON_A_FULL_DISK, 0)))

    def _look(self, frames_max: int, threads_max: int) -> "dict[str, object]":
        frames, threads = _stacks.other_threads(detailed=True), _threads()
        main = frames.pop(self._main_thread, None)
        others = [
            (getattr(threads.get(ident), "name", "unnamed"), _stacks.shortened(_stacks.stack_of(frame), frames_max))
            for ident, frame in list(frames.items())[:threads_max]
        ]
        look: dict[str, object] = {"main": _stacks.shortened(_stacks.stack_of(main), frames_max), "others": others}
        look["threads_left_out"] = len(frames) - len(others)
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


def _threads() -> "dict[int, object]":
    return dict(getattr(sys.modules.get("threading"), "_active", {}))


def _line(value: object) -> bytes:
    return ascii(value).encode() + b"\n"


def _create(path: str) -> int:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o644)
    os.fchmod(descriptor, 0o644)  # A sidecar may be another user.
    return descriptor


def _write(path: str, value: object, size: int = 0) -> None:
    """It keeps no descriptor, since a program may close them all and then use the number again."""
    descriptor, data = _create(path), _line(value).ljust(size)
    try:
        while data:
            data = data[os.write(descriptor, data) :]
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
