"""Whether a failure only shows that a peer was lost, or was waited for in vain.

A program's own errors say "timeout" and "closed by peer" too. So a message counts only if the exception's type and
origin show that it is the word of PyTorch, its backends or rdzv, and only their exact phrases count.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import NamedTuple

from rdzv.protocol.errors import Symptom

# gloo's "[enforce fail at FILE]" is an error in its own right, such as sizes that differ.
_GLOO = r"\[\S*gloo/transport/\w+/\w+\.(?:cc|h):\d+\]|Application timeout caused pair closure"
ABORTED = "NCCL communicator was aborted"  # It does not say why.
_WORDS: dict[Symptom, str] = {
    "timed_out": (
        r"Timed out waiting \d+ms for \w+ operation|Timed out after \d+ seconds waiting for clients"
        r"|wait timeout after \d+ms, keys: |collective operation timeout|Operation timed out after \d+ ms"
        r"|failed to pass monitoredBarrier|NCCL operation timed out"
        r"|The client socket has timed out after \w+ while trying to connect|rdzv\.Timeout: "
    ),
    "lost_peer": (
        rf"{_GLOO}|ncclRemoteError|nccl hit async error|{ABORTED}|DistNetworkError: (?!The server socket)"
        r"|rdzv\.GroupFailed: |rdzv: the first cause is elsewhere"
    ),
}
STORE_ERROR = "torch.distributed.DistNetworkError"
_TYPES = {
    *("rdzv.GroupFailed", "rdzv.Timeout", STORE_ERROR),
    *(f"torch.distributed.{name}" for name in ("DistError", "DistBackendError", "DistStoreError")),
    # These quote the exception of a child process.
    "torch.distributed.elastic.multiprocessing.errors.ChildFailedError",
    "torch.multiprocessing.spawn.ProcessRaisedException",
}


class Raised(NamedTuple):
    """One exception of a chain. The probe writes the same from inside a worker."""

    type: str  # with its module
    origin: str  # the file of its innermost frame
    message: str

    @property
    def is_of_a_backend(self) -> bool:
        """gloo raises a plain RuntimeError, also from a `wait()` in the user's own file."""
        is_plain = self.type == "builtins.RuntimeError"
        return self.type in _TYPES or (is_plain and ("/torch/" in self.origin or bool(re.search(_GLOO, self.message))))


def symptom_of(chain: Iterable[Raised]) -> Symptom | None:
    return symptom_in_output("\n".join(f"{each.type}: {each.message}" for each in chain if each.is_of_a_backend))


def symptom_in_output(text: str) -> Symptom | None:
    """For a process that has left no exception, such as one that NCCL's watchdog has aborted."""
    return next((symptom for symptom, words in _WORDS.items() if re.search(words, text)), None)
