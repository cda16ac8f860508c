"""PMI-1, in which MPICH and its relatives find each other: lines of `name=value` fields, `cmd` first."""

from __future__ import annotations

from rdzv.protocol.errors import InvalidRequest

NAME_LENGTH_MAX, KEY_LENGTH_MAX, VALUE_LENGTH_MAX = 256, 64, 1024
LINE_BYTES_MAX = 4096
EXITED = b""  # sent instead of a line when the process has exited with 0
FINALIZE_ACK = b"cmd=finalize_ack\n"


class LineReader:
    """Splits a byte stream into lines and skips blank ones. A line may span several chunks."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, data: bytes) -> list[bytes]:
        *lines, self._unfinished = parts = (self._unfinished + data).split(b"\n")
        if max(map(len, parts)) > LINE_BYTES_MAX:
            raise InvalidRequest(f"a PMI line has at most {LINE_BYTES_MAX} bytes")
        return [line for line in lines if line.strip()]


def decode_line(line: bytes) -> dict[str, str]:
    """Decodes as Latin-1, which takes any bytes. A word with no `=` continues the last field, as in a message."""
    fields: dict[str, str] = {}
    name = ""
    for word in filter(None, line.strip().decode("latin-1").split(" ")):
        if "=" in word and name != "message":
            name, _, value = word.partition("=")
            fields[name] = value
        elif name:
            fields[name] += f" {word}"
    return fields


def encode_line(command: str, **fields: object) -> bytes:
    words = (f"{name}={value}" for name, value in {"cmd": command, **fields}.items())
    return " ".join(words).encode("latin-1") + b"\n"
