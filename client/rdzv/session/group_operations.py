"""The operations of a group. A collective's values are msgpack, or pickle where both sides ask for it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, MutableSequence, Sequence
from typing import Any, cast

import msgpack

from rdzv.protocol.errors import GroupFailed, error_from_wire
from rdzv.protocol.framing import encode_request
from rdzv.protocol.messages import Fault, Member, RankAssignment
from rdzv.protocol.ranges import to_ranges
from rdzv.session.arguments import as_text, integer
from rdzv.session.calls import Operation, T, nothing
from rdzv.session.causes import fault_of, format_traceback, to_wire
from rdzv.session.generation_state import GenerationState


class GroupOperations:
    def __init__(self, assignment: RankAssignment, state: GenerationState) -> None:
        self._assignment = assignment
        self._state = state

    def members(self) -> Operation[list[Member]]:
        return self._build("members", (), decode_members)

    def history(self) -> Operation[list[GroupFailed]]:
        return Operation("history", (), lambda rows: [cast(GroupFailed, error_from_wire(row)) for row in rows])

    def barrier(self, name: str, ranks: Iterable[int] | None) -> Operation[None]:
        name, ranges = as_text(name), [] if ranks is None else self._subset(ranks)
        return self._build("barrier", (name, ranges), nothing, round_key=(name, *ranges))

    def broadcast(self, value: Any, src: int, pickle: bool) -> Operation[Any]:
        src = self._rank("src", src)
        parts = [encode_value(value, pickle)] if src == self._assignment.rank else []
        return self._collective("broadcast", src, pickle, parts, lambda sent: decode_value(sent, pickle))

    def broadcast_object_list(self, objects: MutableSequence[Any], src: int, pickle: bool) -> Operation[None]:
        if not isinstance(objects, MutableSequence):
            raise TypeError(
                f"objects must be a list, since it is filled in place, not {type(objects).__name__}: "
                "put it in one, and pass pickle=True on every member unless it is plain data"
            )
        src = self._rank("src", src)
        parts = [encode_value(list(objects), pickle)] if src == self._assignment.rank else []

        def fill(sent: bytes) -> None:
            if pickle and parts == [sent]:  # pickle changes no value, so the source keeps its own objects
                return
            received = decode_value(sent, pickle)
            if parts == [sent]:  # the source keeps its objects, except those that msgpack changes, such as tuples
                received = [own if own == each else each for own, each in zip(objects, received, strict=True)]
            objects.clear()
            objects.extend(received)

        return self._collective("broadcast_object_list", src, pickle, parts, fill)

    def all_gather(self, value: Any, pickle: bool) -> Operation[list[Any]]:
        parts = [encode_value(value, pickle)]
        return self._collective("all_gather", 0, pickle, parts, lambda sent: _decode_each(sent, pickle))

    def gather(self, value: Any, dst: int, pickle: bool) -> Operation[list[Any] | None]:
        dst, parts = self._rank("dst", dst), [encode_value(value, pickle)]
        return self._collective("gather", dst, pickle, parts, lambda sent: sent and _decode_each(sent, pickle))

    def scatter(self, values: Iterable[Any] | None, src: int, pickle: bool) -> Operation[Any]:
        src, size, parts = self._rank("src", src), self._assignment.size, []
        if src == self._assignment.rank:
            if not isinstance(values, Iterable) or isinstance(values, (str, bytes, dict)):
                raise TypeError(f"values must be a list of {size} on rank {src}, not {type(values).__name__}")
            parts = [encode_value(value, pickle) for value in values]
            if len(parts) != size:
                raise ValueError(f"scatter needs one value for each of the {size} ranks, not {len(parts)}")
        return self._collective("scatter", src, pickle, parts, lambda sent: decode_value(sent, pickle))

    def close(self) -> Operation[None]:
        return self._build("close", (), nothing, round_key=())

    def abort(self, fault: Fault, final: bool = False) -> Operation[None]:
        """Raises `GroupFailed` once the first cause is known. It is sent even after a failure, for `final`'s sake."""
        return Operation("abort", (self._assignment.generation, to_wire(fault), bool(final)), nothing)

    def report(self, exception: BaseException) -> Operation[None]:
        operation = self.abort(fault_of(exception, format_traceback(exception)))
        operation.generation = self._assignment.generation  # unlike an abort, it is not sent after a failure
        return operation

    def _collective(
        self, kind: str, root: int, pickle: bool, parts: list[bytes], decode: Callable[[Any], T]
    ) -> Operation[T]:
        operation = self._build("collective", (kind, root, bool(pickle), parts), decode, round_key=())
        operation.variant = variant = (kind, root, bool(pickle))
        operation.if_too_large = lambda size: encode_request("too_large", (self._assignment.generation, *variant, size))
        return operation

    def _build(
        self,
        name: str,
        arguments: Sequence[Any],
        decode: Callable[[Any], T],
        round_key: tuple[object, ...] | None = None,
    ) -> Operation[T]:
        if self._state.ended is not None:
            raise self._state.ended.copy()
        generation = self._assignment.generation
        operation = Operation(name, (generation, *arguments), decode, generation=generation)
        if round_key is not None:
            operation.resume_key, operation.survives_timeout = (name, generation, round_key), True
        return operation

    def _rank(self, name: str, rank: int) -> int:
        rank = integer(name, rank)
        if not 0 <= rank < self._assignment.size:
            raise ValueError(f"{name} must be a rank from 0 to {self._assignment.size - 1}, not {rank}")
        return rank

    def _subset(self, ranks: Iterable[int]) -> list[int]:
        if not isinstance(ranks, Iterable):
            raise TypeError(f"ranks must be a list of ranks, not {type(ranks).__name__}; a timeout goes by keyword")
        chosen = {self._rank("each of ranks", rank) for rank in ranks}
        if self._assignment.rank not in chosen:
            raise ValueError(
                f"ranks must include the caller, rank {self._assignment.rank}: the others skip this barrier"
            )
        return [] if len(chosen) == self._assignment.size else to_ranges(sorted(chosen))


def decode_members(rows: list[list[Any]]) -> list[Member]:
    return [Member(*row) for row in rows]


def _decode_each(parts: list[bytes], pickle: bool) -> list[Any]:
    return [decode_value(part, pickle) for part in parts]


def encode_value(value: Any, use_pickle: bool) -> bytes:
    if use_pickle:
        import pickle

        return pickle.dumps(value, protocol=5)
    try:
        return msgpack.packb(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(
            f"msgpack cannot carry this value ({error}): send plain data, or pass pickle=True on every member"
        ) from None


def decode_value(encoded: bytes, use_pickle: bool) -> Any:
    if use_pickle:
        import pickle

        return pickle.loads(encoded)
    try:
        return msgpack.unpackb(encoded, strict_map_key=False)
    except TypeError:  # a tuple was a key, and a list cannot be
        return msgpack.unpackb(encoded, strict_map_key=False, object_pairs_hook=_dict_with_tuple_keys)


def _dict_with_tuple_keys(pairs: Any) -> dict[Any, Any]:
    return {_frozen(key): value for key, value in pairs}


def _frozen(key: Any) -> Any:
    return tuple(map(_frozen, key)) if isinstance(key, list) else key
