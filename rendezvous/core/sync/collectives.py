"""What each member gives to an object collective and gets from it. The server never decodes the values."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from rdzv.protocol.errors import Conflict, InvalidRequest, LimitError
from rendezvous.core.base.limits import Limits
from rendezvous.core.base.requests import OK, Reply

# By the first byte of msgpack's bytes and text.
_HEADER_BYTES = {b"\xc4": 2, b"\xc5": 3, b"\xc6": 5, b"\xd9": 2, b"\xda": 3, b"\xdb": 5}
_HEADER_BYTES |= {bytes([marker]): 1 for marker in range(0xA0, 0xC0)}


class Collective(NamedTuple):
    """A collective as one member called it."""

    kind: str
    root: int
    pickle: bool
    caller: int

    def matches(self, other: Collective) -> bool:
        return (self.kind, self.root, self.pickle) == (other.kind, other.root, other.pickle)

    def describe(self) -> str:
        arguments = [] if self.kind == "all_gather" else [f"{'dst' if self.kind == 'gather' else 'src'}={self.root}"]
        if self.pickle:
            arguments.append("pickle=True")
        return f"{self.kind}({', '.join(arguments)})"

    def conflict_with(self, first: Collective) -> Conflict:
        return Conflict(
            f"rank {first.caller} called {first.describe()}, but rank {self.caller} called {self.describe()}: "
            "all members must call the same collectives in the same order"
        )

    def check(self, parts: Sequence[bytes], size: int) -> None:
        if self.root >= size:
            raise InvalidRequest(f"{self.describe()} names no rank of a group of {size}")
        if self.kind in ("all_gather", "gather"):
            expected = 1
        elif self.caller != self.root:
            expected = 0
        else:
            expected = size if self.kind == "scatter" else 1
        if len(parts) != expected:
            raise InvalidRequest(f"{self.describe()} takes {expected} parts from rank {self.caller}, not {len(parts)}")

    def check_sizes(self, parts: Sequence[bytes], limits: Limits) -> None:
        """Bytes and text count without msgpack's header, as they do in the store."""
        largest = max(parts, key=len, default=b"")
        header = 0 if self.pickle else _HEADER_BYTES.get(largest[:1], 0)
        limits.check("max_value_bytes", len(largest) - header, "the size of the value")

    def stopped_by(self, error: LimitError) -> LimitError:
        return LimitError(f"{self.describe()} was refused on rank {self.caller}: {error}")

    def replies(self, parts: Mapping[int, Sequence[bytes]], limits: Limits) -> Callable[[int], Reply]:
        """Each rank's reply. Ranks that get the same value share one."""
        if self.kind == "scatter":
            pieces = parts[self.root]
            return lambda rank: Reply("ok", pieces[rank], len(pieces[rank]))
        if self.kind in ("broadcast", "broadcast_object_list"):
            (value,) = parts[self.root]
            shared = Reply("ok", value, len(value))
            return lambda rank: shared
        values = [parts[rank][0] for rank in range(len(parts))]
        gathered = Reply.of_list(values, sum(map(len, values)), limits)
        return lambda rank: gathered if self.kind == "all_gather" or rank == self.root else OK
