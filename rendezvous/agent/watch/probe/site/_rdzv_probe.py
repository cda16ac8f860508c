"""The probe: it tells an rdzv agent how a Python worker's main thread ended, and starts the thread of _rdzv_sampler.py.

It runs in the worker's own Python, which may be as old as 3.6 and may not have rdzv. It leaves `sys.excepthook` alone,
since programs replace that and also call it for exceptions that they have handled.

The first line of the file that RDZV_PROBE_FILE names is `{}` from the start, and a JSON object once the main thread has
failed. The rest holds room for that, since the disk may be full by then. A script may run several Pythons, and each
starts the file afresh. Locks tell who is alive, because a sidecar cannot see the worker's processes: byte 0 is locked
while a main thread runs, and byte 1 while a failed process is exiting.
"""

import _thread
import os
import sys
from time import monotonic

TYPE_CHECKING = False  # Importing typing would slow the start of every Python.
if TYPE_CHECKING:
    from typing import Any, NoReturn

_errors = __import__("_rdzv_errors")

_RUNNING_BYTE, _EXITING_BYTE = 0, 1
_INTERRUPTED_CODE = 130
_MESSAGE_LENGTH_MAX, _TRACEBACK_LENGTH_MAX, _RESERVED_BYTES = 4000, 30_000, 64 * 1024

_DEBUGGED_SECONDS = 2.0

_has_started = False
prompted_at = -_DEBUGGED_SECONDS  # when the sampler last saw a debugger's prompt


class _ExitCall:
    """Frameworks such as Hydra print an exception and exit. It is described at once, or its frames would stay alive."""

    def __init__(self, status: object, caller: str = "") -> None:
        status = status.code if isinstance(status, SystemExit) else status
        code = status % 256 if isinstance(status, int) else int(status is not None)
        handled = sys.exc_info()[1]
        self.is_uncaught = False
        self.error: dict[str, Any] = {"message": "", "traceback": ""}
        if code and caller.endswith("/pdb.py"):
            self.error.update(message="bdb.BdbQuit", chain=[("bdb.BdbQuit", caller, "")])
        elif code and isinstance(handled, Exception):
            try:
                self.error.update(_describe_exception(handled), was_caught=isinstance(status, int))
            except Exception:  # The program may have no descriptor left for an import.
                pass
        if code and not isinstance(status, int):
            self.error["message"] = _errors.without_middle(str(status), _MESSAGE_LENGTH_MAX)
        self.error["code"] = code


class _CatchDetector:
    """It is freed with a SystemExit's traceback. If no frame is running then, nothing caught the exception."""

    def __init__(self, call: _ExitCall) -> None:
        self._call = call
        self._current_frame = sys._getframe  # The module's names may be gone by the time that this is needed.

    def __del__(self) -> None:
        self._call.is_uncaught = self._current_frame().f_back is None


class _Exit:
    """In place of `sys.exit`, since Python keeps no trace of an uncaught SystemExit. It must not bind as a method."""

    last = _ExitCall(None)

    def __init__(self) -> None:
        self._thread_id, self._main_thread = _thread.get_ident, _thread.get_ident()  # gevent replaces that function.
        self.__wrapped__, self.__doc__, self.__module__ = sys.exit, sys.exit.__doc__, "sys"
        self.__name__ = self.__qualname__ = "exit"

    def __call__(self, status: "Any" = None) -> "NoReturn":
        _detector = self.note(status)
        self.__wrapped__(status)

    def note(self, status: object) -> "_CatchDetector | None":
        """The caller holds the result while it raises."""
        if self._thread_id() != self._main_thread:
            return None
        caller = sys._getframe(1).f_back
        _Exit.last = _ExitCall(status, "" if caller is None else caller.f_code.co_filename)
        return _CatchDetector(_Exit.last)

    def __reduce__(self) -> str:
        return "exit"


class _Probe:
    def __init__(self, path: str) -> None:
        self._path = path
        self._pid = os.getpid()
        self._descriptor = self._lock(_RUNNING_BYTE)
        self._file_status = os.fstat(self._descriptor)
        os.pwrite(self._descriptor, b"{}\n".ljust(_RESERVED_BYTES), 0)

    def install(self) -> None:
        import threading

        # Python calls this first when the main thread has ended. Exit handlers come later, and may never be reached.
        join_threads = threading._shutdown  # type: ignore[attr-defined]

        def report_and_join_threads() -> None:
            try:
                self._report()
            finally:
                join_threads()

        threading._shutdown = report_and_join_threads  # type: ignore[attr-defined]

    def _lock(self, byte: int) -> int:
        import fcntl

        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.lockf(descriptor, fcntl.LOCK_SH, 1, byte)
        return descriptor

    def _report(self) -> None:
        if os.getpid() != self._pid or not has_failed():
            return
        try:
            self._release()
            import json

            error = dict(describe_failure(), pid=self._pid, program=os.path.basename(sys.argv[0]))
            error["was_debugged"] = monotonic() - prompted_at < _DEBUGGED_SECONDS
            os.pwrite(self._lock(_EXITING_BYTE), json.dumps(error).encode() + b"\n", 0)
        except Exception:  # The program's own failure matters more, and the agent still has its stderr.
            pass

    def _release(self) -> None:
        """This also frees a descriptor, for a program that has run out of them."""
        try:
            if os.path.samestat(os.fstat(self._descriptor), self._file_status):
                os.close(self._descriptor)
        except OSError:  # The program has closed it.
            pass


def has_failed() -> bool:
    """For a main thread that has ended."""
    return _uncaught_exception() is not None or (_Exit.last.is_uncaught and bool(_Exit.last.error["code"]))


def describe_failure() -> "dict[str, Any]":
    """Fields of the agent's `MainThreadError`."""
    exception = _uncaught_exception()
    return _Exit.last.error if exception is None else _describe_exception(exception)


def _uncaught_exception() -> "BaseException | None":
    """pytest and interactive consoles leave exceptions here too, but those never reached the outermost frame."""
    exception: BaseException | None = getattr(sys, "last_value", None)
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None:
        return exception if isinstance(exception, SyntaxError) else None
    frame = traceback.tb_frame
    return exception if frame.f_back is None and frame.f_globals.get("__name__") in ("__main__", "runpy") else None


def _describe_exception(exception: BaseException) -> "dict[str, Any]":
    import traceback

    def message_of(each: BaseException) -> str:
        """A SyntaxError starts with indented lines that show its place."""
        lines = traceback.format_exception_only(type(each), each)
        text: str = _errors.without_middle(next(line for line in lines if line[:1] != " "), _MESSAGE_LENGTH_MAX)
        return text

    last = _errors.without_groups(exception)
    first = _errors.first_of(last)
    parts = traceback.format_exception(type(exception), exception, exception.__traceback__)
    return {
        "code": _INTERRUPTED_CODE if isinstance(exception, KeyboardInterrupt) else 1,
        "message": message_of(first),
        "then": "" if first is last else message_of(last),
        "traceback": _errors.without_middle("".join(parts), _TRACEBACK_LENGTH_MAX),
        "chain": _errors.describe_chain(first),
    }


def _note_exits() -> None:
    """`exit()` needs no import, so scripts use it too. Python may not have made it yet, so its class is changed."""
    import _sitebuiltins

    sys.exit = wrapper = _Exit()
    quit_plainly = _sitebuiltins.Quitter.__call__

    def note_and_quit(quitter: "Any", code: "Any" = None) -> "NoReturn":
        _detector = wrapper.note(code)
        quit_plainly(quitter, code)

    _sitebuiltins.Quitter.__call__ = note_and_quit  # type: ignore[method-assign, assignment]


def _watch_main_thread() -> None:
    """A Python that another one started gets no probe. One that replaced it through exec has its pid, and does."""
    path, pid = os.environ.get("RDZV_PROBE_FILE"), str(os.getpid())
    if path and os.environ.setdefault("RDZV_PROBE_PID", pid) == pid:
        try:
            probe = _Probe(path)
        except OSError:  # A full disk, or another user's file, must not stop the program.
            return
        probe.install()


def _start_sampler(standby: "Any") -> None:
    """Every Python gets one, since a data loader or a nested launcher's worker may be the one that is stuck."""
    if os.environ.get("RDZV_PROBE_DIR"):
        try:
            sampler = __import__("_rdzv_sampler").start(os.environ["RDZV_PROBE_DIR"])
            if "RDZV_PROBE_IMPORTS" in os.environ:
                path = os.environ.pop("RDZV_PROBE_IMPORTS")
                sampler.also = __import__("_rdzv_imports").ImportLog(path, standby).write
        except Exception:  # The program must run where the folder is out of reach, or no thread can be started.
            pass


def start(standby: "Any" = None) -> None:
    """rdzv_probe.pth and sitecustomize.py both call this."""
    global _has_started
    if not _has_started:
        _has_started = True
        _note_exits()
        _watch_main_thread()
        _start_sampler(standby)
