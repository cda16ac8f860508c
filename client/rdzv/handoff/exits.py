"""How the program ends, for an exit handler. Python tells those of an uncaught exception, but of no exit code."""

from __future__ import annotations

import dis
import sys
import threading
from functools import cache, wraps
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any

from rdzv.session.causes import is_normal_exit

_BOOTSTRAP = BaseProcess._bootstrap.__code__  # type: ignore[attr-defined]


class ExitWatch:
    """It keeps the frame that the program runs under, which shows afterwards how it was left."""

    def __init__(self) -> None:
        self._frame: FrameType | None = None
        self._last_exit: SystemExit | None = None
        plain_exit = sys.exit

        @wraps(plain_exit)
        def noted_exit(*status: Any) -> Any:
            try:
                plain_exit(*status)
            except SystemExit as raised:
                is_programs = sys._getframe(1).f_globals.get("__name__") != "multiprocessing.spawn"
                if is_programs and threading.current_thread() is threading.main_thread():
                    self._last_exit = raised
                raise

        sys.exit = noted_exit

    def begin(self) -> None:
        """Also after a fork, which has another frame."""
        frame = sys._current_frames().get(threading.main_thread().ident or 0)
        while frame is not None and frame.f_back is not None and frame.f_code is not _BOOTSTRAP:
            frame = frame.f_back
        self._frame, self._last_exit = frame, None

    def failure(self) -> BaseException | None:
        # Up to Python 3.12, multiprocessing runs its handlers while a child's exception is still propagating.
        exception = sys.exc_info()[1] or getattr(sys, "last_value", None) or self._exit()
        if is_normal_exit(exception):
            return None
        # PyTorch's spawn catches the real one, and exits.
        return (exception.__context__ or exception) if isinstance(exception, SystemExit) else exception

    def _exit(self) -> SystemExit | None:
        if (frame := self._frame) is None:
            return None
        if frame.f_code is _BOOTSTRAP:
            code = frame.f_locals.get("exitcode")
            return (self._last_exit or SystemExit(code)) if code else None
        has_returned = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
        return None if has_returned else self._last_exit


exit_watch = cache(ExitWatch)
