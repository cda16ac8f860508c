"""The probe: it tells an rdzv agent how a Python worker's main thread ended, and starts the thread of _rdzv_sampler.py.

It runs in the worker's own Python, which may be as old as 3.6 and may not have rdzv. It leaves `sys.excepthook` alone,
since programs replace that and also call it for exceptions that they have handled.

The file that RDZV_PROBE_FILE names holds `{}` from the start, and a JSON object once the main thread has failed. A
script may run several Pythons, and each starts the file afresh. Locks tell who is alive, because a sidecar cannot
see the worker's processes: byte 0 is locked while a main thread runs, and byte 1 while a failed process is exiting.
"""

import os
import sys

TYPE_CHECKING = False  # Importing typing would slow the start of every Python.
if TYPE_CHECKING:
    from typing import Any, Callable, NoReturn  # noqa: UP035

_RUNNING_BYTE, _EXITING_BYTE = 0, 1
_INTERRUPTED_CODE = 130
_CHAIN_LENGTH_MAX, _MESSAGE_LENGTH_MAX = 16, 16000

_has_started = False


class _ExitCall:
    def __init__(self, status: object) -> None:
        self.status = status.code if isinstance(status, SystemExit) else status
        self.is_uncaught = False


class _CatchDetector:
    """It is freed with a SystemExit's traceback. If no frame is running then, nothing caught the exception."""

    def __init__(self, call: _ExitCall) -> None:
        self._call = call
        self._current_frame = sys._getframe  # The module's names may be gone by the time that this is needed.

    def __del__(self) -> None:
        self._call.is_uncaught = self._current_frame().f_back is None


class _Exit:
    """In place of `sys.exit`, since Python keeps no trace of an uncaught SystemExit. It must not bind as a method."""

    def __init__(self, probe: "_Probe", thread_id: "Callable[[], int]") -> None:
        self._probe, self._plain_exit = probe, sys.exit
        self._thread_id, self._main_thread = thread_id, thread_id()

    def __call__(self, status: "Any" = None) -> "NoReturn":
        if self._thread_id() == self._main_thread:
            self._probe.last_exit = _ExitCall(status)
            _detector = _CatchDetector(self._probe.last_exit)
        self._plain_exit(status)

    def __reduce__(self) -> str:
        return "exit"


class _Probe:
    def __init__(self, path: str) -> None:
        self._path = path
        self._pid = os.getpid()
        self.last_exit = _ExitCall(None)
        self._descriptor = self._lock(_RUNNING_BYTE)
        self._file_status = os.fstat(self._descriptor)
        _replace_text(self._descriptor, "{}")

    def install(self) -> None:
        import functools
        import threading

        # Python calls this first when the main thread has ended. Exit handlers come later, and may never be reached.
        join_threads = threading._shutdown  # type: ignore[attr-defined]

        def report_and_join_threads() -> None:
            try:
                self._report()
            finally:
                join_threads()

        threading._shutdown = report_and_join_threads  # type: ignore[attr-defined]
        sys.exit = functools.update_wrapper(_Exit(self, threading.get_ident), sys.exit)

    def _lock(self, byte: int) -> int:
        import fcntl

        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.lockf(descriptor, fcntl.LOCK_SH, 1, byte)
        return descriptor

    def _report(self) -> None:
        exception, call = _uncaught_exception(), self.last_exit
        if os.getpid() != self._pid or (exception is None and not (call.is_uncaught and _exit_code(call.status))):
            return
        try:
            self._release()
            import json

            error = _describe_exit(call.status) if exception is None else _describe_exception(exception)
            error.update(pid=self._pid, program=os.path.basename(sys.argv[0]))
            _replace_text(self._lock(_EXITING_BYTE), json.dumps(error))
        except Exception:  # The program's own failure matters more, and the agent still has its stderr.
            pass

    def _release(self) -> None:
        """This also frees a descriptor, for a program that has run out of them."""
        try:
            if os.path.samestat(os.fstat(self._descriptor), self._file_status):
                os.close(self._descriptor)
        except OSError:  # The program has closed it.
            pass


def _uncaught_exception() -> "BaseException | None":
    """pytest and interactive consoles leave exceptions here too, but those never reached the outermost frame."""
    exception: BaseException | None = getattr(sys, "last_value", None)
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None:
        return exception if isinstance(exception, SyntaxError) else None
    frame = traceback.tb_frame
    return exception if frame.f_back is None and frame.f_globals.get("__name__") in ("__main__", "runpy") else None


def _describe_exception(exception: BaseException) -> "dict[str, object]":
    import traceback

    # A SyntaxError starts with indented lines that show its place.
    lines = traceback.format_exception_only(type(exception), exception)
    return {
        "code": _INTERRUPTED_CODE if isinstance(exception, KeyboardInterrupt) else 1,
        "message": next(line for line in lines if not line.startswith(" ")),
        "traceback": "".join(traceback.format_exception(type(exception), exception, sys.last_traceback)),
        "chain": describe_chain(exception),
    }


def describe_chain(exception: "BaseException | None") -> "list[tuple[str, str, str]]":
    """The fields of `Raised` in rdzv/session/symptoms.py, for the exception and for those that led to it."""
    chain: list[tuple[str, str, str]] = []
    while exception is not None and len(chain) < _CHAIN_LENGTH_MAX:
        kind, traceback, origin = type(exception), exception.__traceback__, ""
        while traceback is not None:
            origin, traceback = traceback.tb_frame.f_code.co_filename, traceback.tb_next
        try:
            message = str(exception)[-_MESSAGE_LENGTH_MAX:]
        except Exception:
            message = ""
        chain.append((f"{kind.__module__}.{kind.__qualname__}", origin, message))
        before = exception.__cause__ if exception.__suppress_context__ else exception.__context__
        exception = before or vars(exception).get("rdzv_first_cause")
    return chain


def _describe_exit(status: object) -> "dict[str, object]":
    return {"code": _exit_code(status), "message": "" if isinstance(status, int) else str(status), "traceback": ""}


def _exit_code(status: object) -> int:
    return status % 256 if isinstance(status, int) else int(status is not None)


def _replace_text(descriptor: int, text: str) -> None:
    os.ftruncate(descriptor, 0)
    os.pwrite(descriptor, text.encode(), 0)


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
        _watch_main_thread()
        _start_sampler(standby)
