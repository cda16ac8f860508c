"""How the program ends, for an exit handler. Python tells those of an uncaught exception, but of no exit code."""

from __future__ import annotations

import atexit
import ctypes
import gc
import sys
import threading
from functools import cache, update_wrapper
from multiprocessing.process import BaseProcess
from types import FrameType, ModuleType
from typing import Any

from rdzv.process_hooks import uncaught_exception
from rdzv.session.causes import is_normal_exit

_BOOTSTRAP = BaseProcess._bootstrap.__code__  # type: ignore[attr-defined]


class ExitWatch:
    """Python has no hook for an uncaught `SystemExit`, but reads its `code` with no frame left. That is watched."""

    def __init__(self) -> None:
        self._bootstrap: FrameType | None = None  # of a child of multiprocessing
        self._uncaught: SystemExit | None = None
        plain_code = vars(SystemExit)["code"]

        def noted_code(raised: SystemExit) -> object:
            if sys._getframe().f_back in (None, self._bootstrap):
                self._uncaught = self._uncaught or raised
            return plain_code.__get__(raised)

        _set_code_attribute(property(noted_code, plain_code.__set__, plain_code.__delete__))
        atexit.register(_set_code_attribute, plain_code)

    def begin(self) -> None:
        """Also after a fork, which has another frame."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame is not None and frame.f_code is not _BOOTSTRAP:
            frame = frame.f_back
        self._bootstrap, self._uncaught = frame, None

    def failure(self) -> BaseException | None:
        # Up to Python 3.12, multiprocessing runs its handlers while a child's exception is still propagating.
        exception = sys.exc_info()[1] or uncaught_exception() or self._exit()
        if is_normal_exit(exception):
            return None
        if isinstance(exception, SystemExit) and isinstance(exception.code, int):
            return exception.__context__ or exception  # PyTorch's spawn catches the real one, and exits.
        return exception

    def _exit(self) -> SystemExit | None:
        if self._bootstrap is not None and (code := self._bootstrap.f_locals.get("exitcode")):
            return self._uncaught or SystemExit(code)
        return self._uncaught


def _set_code_attribute(descriptor: object) -> None:
    """A built-in class can be changed only through the dictionary behind its `__dict__`."""
    gc.get_referents(vars(SystemExit))[0]["code"] = descriptor
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))


class _Exit:
    """In place of `sys.exit`, which before Python 3.12 makes no exception object. It must not bind as a method."""

    def __init__(self) -> None:
        self._plain = sys.exit
        update_wrapper(self, sys.exit, updated=())

    def __call__(self, status: Any = None, /) -> None:
        try:
            self._plain(status)
        except SystemExit:  # This makes the object.
            raise

    def __reduce__(self) -> str:
        return "exit"

    def install(self) -> None:
        for module in [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]:
            names = ModuleType.__getattribute__(module, "__dict__")  # A lazy module must not be loaded.
            names.update({name: self for name, value in list(names.items()) if value is self._plain})


if sys.version_info < (3, 12):
    _Exit().install()  # at once, since `sys.exit(main())` looks the function up first
exit_watch = cache(ExitWatch)
