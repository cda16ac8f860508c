"""The agent's own error file, where a scheduler that starts torchrun looks for the cause of a failure."""

from __future__ import annotations

import json
import time
from collections.abc import Callable
from pathlib import Path

import rdzv
from rdzv.session.arguments import given_or_environment


def write_own_error_file(error: rdzv.Error, code: int, say: Callable[[str], None]) -> None:
    if path := given_or_environment(None, "TORCHELASTIC_ERROR_FILE"):
        extra = {"py_callstack": getattr(error, "detail", ""), "timestamp": str(int(time.time()))}
        try:
            Path(path).write_text(
                json.dumps({"message": {"message": str(error), "extraInfo": extra, "errorCode": code}})
            )
        except OSError as problem:
            say(f"cannot write TORCHELASTIC_ERROR_FILE {path}: {problem.strerror}")
