"""The part of the probe that reads the backends of PyTorch's process groups.

Each backend numbers the collectives that it is given, and most have a *recorder* with counters and entries. Recorders
disagree on what is finished, so the numbers are what ranks are compared by. Entries only say what a wait is for.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

    Counters = dict[str, tuple[int, int]]

GLOO = "gloo"
ON_GPU = "/gpu"  # after a group's name, since one group may have gloo too
_KNOWN = (GLOO, "nccl", "nccl2", "nccl-lazy")
_RING_SIZE_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")


def world() -> "Any":
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def groups() -> "dict[Any, str]":
    return dict(getattr(world(), "pg_names", ()))


def sequence_numbers() -> "dict[tuple[str, str], int | None]":
    """By backend and group. gloo's count its `send` and `recv` too. None stands for a backend that has none."""
    numbers: dict[tuple[str, str], int | None] = {}
    for group, group_name in groups().items():
        try:
            for name, backend in _backends_of(group):
                try:
                    numbers[name, group_name] = backend._get_sequence_number_for_group()
                except (AttributeError, RuntimeError):
                    numbers[name, group_name] = None
        except KeyError:  # It has just been destroyed.
            pass
        except Exception:  # Nothing may be raised into a program that begins a capture.
            numbers["of this PyTorch", group_name] = None
    return numbers


def has_failed() -> bool:
    """Whether a watchdog has found an error. It asks nothing of CUDA."""
    try:
        backends = [backend for group in groups() for name, backend in _backends_of(group) if name in _KNOWN[1:]]
        return any(each.get_error().name != "SUCCESS" for each in backends)
    except (AttributeError, KeyError, RuntimeError):
        return False


def gpu_counts(numbers: "dict[tuple[str, str], int | None]") -> "dict[str, int]":
    return {group + ON_GPU: count for (name, group), count in numbers.items() if name != GLOO and count is not None}


def _backends_of(group: "Any") -> "Iterator[tuple[str, Any]]":
    """A group that is written in Python has no backend, and is not called from here."""
    if not group._device_types:
        yield str(world().pg_map[group][0]), None
    for device in group._device_types:
        backend = group._get_backend(device)
        backend = getattr(backend, "wrapped_pg", backend)
        yield backend.name(), backend


def _dump(backend: str, with_entries: bool) -> "Any":
    """None if it has no recorder that may be read."""
    bindings = sys.modules["torch"]._C._distributed_c10d
    if _is_unsafe(backend):
        return None
    try:
        own = getattr(bindings, f"_dump_{backend}_trace_json", None)
        dump = own(with_entries, False) if own else None
        return sys.modules["json"].loads(
            dump or bindings._dump_fr_trace_json(with_entries, False, *[backend] * (backend != GLOO))
        )
    except (AttributeError, TypeError, RuntimeError, ValueError):
        return None


def counters(backend: str) -> "Counters | None":
    """For each group, its last operation that was begun and that was finished, or -1. This asks nothing of CUDA."""
    try:
        return {
            index: (int(status["last_enqueued_collective"]), int(status["last_completed_collective"]))
            for index, status in _dump(backend, with_entries=False).get("pg_status", {}).items()
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        return None


def can_read_moves(backend: str, its_counters: "Counters | None", numbers: "list[int | None]") -> bool:
    """A backend that is known needs no recorder, where that is known to be off or to be empty so far."""
    if backend in _KNOWN and None not in numbers:
        is_too_early = its_counters is not None and all(each in (0, 1) for each in numbers)
        if backend == GLOO or is_too_early or _is_unsafe(backend) or _is_turned_off():
            return True
    return bool(its_counters)


def is_counting(its_counters: "Counters | None") -> bool:
    """Not with TORCH_NCCL_BLOCKING_WAIT. Entries are then never retired, and point at events that have gone."""
    return any(begun >= 0 for begun, _ in (its_counters or {}).values())


def misses_sends(backend: str, its_counters: "Counters | None") -> bool:
    is_idle = bool(its_counters) and not is_counting(its_counters)
    return backend != GLOO and (is_idle or _is_unsafe(backend) or _is_turned_off())


def _is_unsafe(backend: str) -> bool:
    """On ROCm, any dump would ask RCCL about each communicator, which can hang."""
    return backend == "nccl" and bool(sys.modules["torch"].version.hip)


def _is_turned_off() -> bool:
    return next(filter(None, map(os.environ.get, _RING_SIZE_VARIABLES)), "").strip() == "0"


class CountedMethod:
    """It counts the look-ups of a method, so that no frame of its own stands in the call."""

    uses = 0

    def __init__(self, method: "Any") -> None:
        self._method = method

    def __get__(self, instance: object, owner: "type | None" = None) -> "Any":
        CountedMethod.uses += 1
        return self._method.__get__(instance, owner)


def count_sends() -> None:
    group_class = sys.modules["torch"]._C._distributed_c10d.ProcessGroup
    for name in ("send", "recv"):
        if not isinstance(vars(group_class)[name], CountedMethod):
            setattr(group_class, name, CountedMethod(vars(group_class)[name]))


def entries(backend: str) -> "list[Any]":
    """The oldest first. For `nccl`, this queries CUDA's events."""
    return list((_dump(backend, with_entries=True) or {}).get("entries", ()))


def unfinished(all_entries: "list[Any]") -> "list[Any]":
    """Of a GPU's entries. Some are never retired, so what came after them in their group counts too."""
    found, has_finished = [], set()
    ids: dict[str, int] = {}
    is_batch_open: dict[tuple[str, int], bool] = {}
    for each in reversed(all_entries):
        group, is_open = each["process_group"][0], not each["retired"] and each["state"] != "completed"
        if ids.setdefault(group, each["pg_id"]) != each["pg_id"]:  # It is of an earlier group of this name.
            continue
        batch = group, each["p2p_seq_id"]
        if each["is_p2p"]:
            is_open = is_batch_open.get(batch, is_open)
        elif each["profiling_name"].endswith(":coalesced") and _closes_sends(each, all_entries):
            is_batch_open[batch], is_open = is_open, False
        elif not is_open:
            has_finished.add(group)
        if is_open and (each["is_p2p"] or group not in has_finished):
            found.append(each)
    return found[::-1]


def _closes_sends(closing: "Any", all_entries: "list[Any]") -> bool:
    """Up to PyTorch 2.14, only this last entry of a batch is ever retired, and it looks like a collective."""
    position = closing["record_id"] - all_entries[0]["record_id"]
    before = all_entries[position - 1] if 0 < position < len(all_entries) else closing
    return bool(before["is_p2p"]) and all(before[each] == closing[each] for each in ("pg_id", "collective_seq_id"))
