"""The server's log: one line for each event."""

from __future__ import annotations

import json
import logging
from datetime import datetime, timezone

from rendezvous.terminal import one_line

LOG_FORMATS = ("plain", "json")


class _Plain(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record)} {record.levelname} {one_line(record.getMessage())}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
            "event": getattr(record, "event", None),
            "job": getattr(record, "job", None),
            "traceback": record.exc_info and self.formatException(record.exc_info),
        }
        return json.dumps({name: value for name, value in line.items() if value is not None})


def log_to_stderr(log_format: str) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Plain())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
