"""The part of the probe that tells what a worker waits for, from PyTorch's recorders and from its main thread's stack.

It imports nothing, and uses PyTorch only once the program has. A glance is cheap enough for several a second. A look
reads the recorders' entries, which holds the GIL for about 0.1 s, so it is taken only when an agent asks.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any

_C10D_FILE, _LINK_FILE = "/torch/distributed/distributed_c10d.py", "/rdzv/blocking/link.py"
_BLOCKING_PREFIXES = (
    *("all_", "_all_gather", "barrier", "broadcast", "gather", "monitored_barrier", "reduce", "_reduce_scatter"),
    *("scatter", "send", "recv", "new_", "split_group"),
)
# gloo's threads finish out of order, so its counters can show work that is done. A wait also needs one of these.
_WAITING_FILES = ("/torch/autograd/", "/torch/distributed/", "/torch/nn/parallel/")
_GENERIC_RECORDER = "_dump_fr_trace_json"
_PEER_ARGUMENTS = {"send": "dst", "recv": "src"}
_SIZED_OPERATIONS = ("all_reduce", "broadcast")  # every rank must give these the same number of elements
_GROUPS_MAX, _RUNS_MAX = 64, 32
_LAUNCHED_AS = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")


class Waits:
    def __init__(self) -> None:
        self.moves = 0  # rises when the worker begins an operation or a wait; one that fails or ends is no move
        self.has_had_groups = False
        self._counts: dict[object, int] = {}
        self._last_wait: object = None
        self._recorders: list[tuple[str, Any]] | None = None
        self._wait_lines: dict[tuple[str, int], bool] = {}
        self._entries: tuple[object, list[Any]] = (None, [])

    def glance(self, frame: "FrameType | None") -> "tuple[str, bool]":
        """Returns the kind of wait that the worker may be in, and whether it surely is."""
        groups = self._groups()
        kind, name, _ = self._blocking_call(frame, groups)
        counters = self._counters() if groups else {}
        has_moved = self._note({key: enqueued for key, (enqueued, _) in counters.items()})
        if groups and not has_moved:
            has_moved = self._note(_sequence_numbers(groups, only_gloo=bool(counters)))
        pending = [(key, done) for key, (enqueued, done) in counters.items() if enqueued > done]
        wait = (kind, name, pending) if kind or pending else None
        self.moves += has_moved or wait not in (None, self._last_wait)
        self._last_wait = wait
        is_in_torch = frame is not None and any(each in frame.f_code.co_filename for each in _WAITING_FILES)
        is_sure = bool(kind) or any(is_in_torch or key[0] != _GENERIC_RECORDER for key, _ in pending)
        return kind or "collective" * bool(pending), is_sure

    def look(self, frame: "FrameType | None") -> "dict[str, object]":
        """`counts` has the number of each group's last collective. `wait` has the fields of a `WorkerWait`."""
        groups = self._groups()
        kind, name, call = self._blocking_call(frame, groups)
        entries = self._read_entries() if groups else []
        counts = {each["process_group"][0]: each["collective_seq_id"] for each in entries if not each.get("is_p2p")}
        for group, number in _sequence_numbers(groups, only_gloo=True).items() if groups else ():
            if counts.get(group, 0) > number:  # That entry is of an earlier group of this name.
                counts[group] = number
        oldest = next((each for each in entries if not each["retired"]), None)
        wait: tuple[object, ...] | None = (kind, name, "", 0, []) if kind else None
        if call is not None and name in _PEER_ARGUMENTS:
            wait = _peer_wait(name, _peer_of(call, name))
        elif oldest is not None and (kind == "other" or (not kind and _may_block_on(oldest, frame))):
            wait = _recorded_wait(oldest, groups)
        latest = dict(list(counts.items())[-_GROUPS_MAX:])
        return {"wait": wait, "counts": latest if groups else None, "has_had_groups": self.has_had_groups}

    def has_used_torch(self) -> bool:
        return bool(self._groups()) or self.has_had_groups

    def _groups(self) -> "dict[Any, str]":
        groups = dict(getattr(_world(), "pg_names", ()))
        self.has_had_groups |= bool(groups)
        return groups

    def _note(self, counts: "dict[Any, int]") -> bool:
        """A group that is made again has its old name, and counts from the start."""
        changed = {key: count for key, count in counts.items() if 0 < count != self._counts.get(key)}
        self._counts.update(changed)
        return bool(changed)

    def _traces(self, with_entries: bool) -> "list[tuple[str, Any]]":
        """gloo has one recorder and NCCL another. They are found by name, so that a new backend's is read too."""
        if self._recorders is None:
            module = vars(sys.modules["torch"]._C._distributed_c10d)
            names = [name for name in module if name.startswith("_dump_") and name.endswith("_trace_json")]
            self._recorders = [(name, module[name]) for name in names]
        return [(name, sys.modules["json"].loads(dump(with_entries, False))) for name, dump in self._recorders]

    def _counters(self) -> "dict[tuple[str, str], tuple[int, int]]":
        return {
            (name, index): (int(status["last_enqueued_collective"]), max(int(status["last_completed_collective"]), 0))
            for name, trace in self._traces(with_entries=False)
            for index, status in trace.get("pg_status", {}).items()
        }

    def _read_entries(self) -> "list[Any]":
        """The oldest unfinished entry of all, and the latest collective of each group, in order of time."""
        counters = self._counters()
        if counters != self._entries[0]:
            entries = [each for _, trace in self._traces(with_entries=True) for each in trace.get("entries", ())]
            entries.sort(key=lambda each: each["time_created_ns"])
            latest = {each["process_group"][0]: each for each in entries if not each.get("is_p2p")}
            kept = [each for each in entries if not each["retired"]][:1] + list(latest.values())
            self._entries = counters, sorted(kept, key=lambda each: each["time_created_ns"])
        return self._entries[1]

    def _blocking_call(self, innermost: "FrameType | None", groups: object) -> "tuple[str, str, FrameType | None]":
        """The kind of call that the thread is blocked in, its name, and for one of PyTorch's, its frame."""
        found: tuple[str, str, FrameType | None] = ("", "", None)
        frame, is_in_rdzv = innermost, False
        while frame is not None:
            file, name = frame.f_code.co_filename, frame.f_code.co_name
            if file.endswith(_C10D_FILE):
                if name == "init_process_group":
                    return "init", name, frame
                if name.startswith(_BLOCKING_PREFIXES) and found[1] not in _PEER_ARGUMENTS:
                    found = "other", name, frame
            elif file.endswith(_LINK_FILE) and name == "call":
                is_in_rdzv = True
            elif name == "_close_with_exception":  # The worker is only reporting its failure.
                return "", "", None
            frame = frame.f_back
        if is_in_rdzv and not found[0]:
            return "rdzv", "a call of rdzv", None
        if groups and innermost is not None and not found[0] and self._calls_wait(innermost):
            return "other", "wait()", None
        return found

    def _calls_wait(self, frame: "FrameType") -> bool:
        """`work.wait()` has no frame of its own, and after gloo's `irecv` nothing else shows that the worker waits."""
        if "wait" not in frame.f_code.co_names:
            return False
        place = file, number = frame.f_code.co_filename, frame.f_lineno or 0
        if place not in self._wait_lines:
            try:
                with open(file, "rb") as source:
                    self._wait_lines[place] = b".wait(" in source.read().splitlines()[number - 1].replace(
                        b"os.wait(", b""
                    )
            except (OSError, IndexError):
                self._wait_lines[place] = False
        return self._wait_lines[place]


def _may_block_on(entry: "Any", frame: "FrameType | None") -> bool:
    """A wait for a GPU can be on any line. With gloo, a worker in its own code has only begun an asynchronous call."""
    file = "" if frame is None else frame.f_code.co_filename
    return not entry["profiling_name"].startswith("gloo:") or "/torch/" in file or "/torchinductor" in file


def _world() -> "Any":
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def _sequence_numbers(groups: "dict[Any, str]", only_gloo: bool) -> "dict[Any, int]":
    """They count gloo's `send` and `recv`, which its recorder does not, and they work where there is no recorder."""
    numbers, backends = {}, _world().pg_map
    for group, name in groups.items():
        try:
            if not only_gloo or "gloo" in backends[group][0]:
                numbers[name] = group._get_sequence_number_for_group()
        except (AttributeError, KeyError, RuntimeError):  # Some backends have none, and a group may just have gone.
            pass
    return numbers


def _members(group: object) -> "list[int]":
    """By their rank in the group. There are none if PyTorch's ranks are not the launcher's, as with `mp.spawn`."""
    world = _world()
    default = world.default_pg
    if (str(default.rank()), str(default.size())) != _LAUNCHED_AS:
        return []
    return list(world.pg_group_ranks.get(default if group is None else group, ()))


def _peer_of(call: "FrameType", name: str) -> "list[int]":
    arguments, argument = call.f_locals, _PEER_ARGUMENTS[name]
    members, rank, index = _members(arguments.get("group")), arguments.get(argument), arguments.get("group_" + argument)
    return [rank] if type(rank) is int and members else members[index : index + 1] if type(index) is int else []


def _peer_wait(name: str, peers: "list[int]") -> "tuple[object, ...]":
    return "peer" if peers else "other", name, "", 0, _runs(peers)


def _recorded_wait(entry: "Any", groups: "dict[Any, str]") -> "tuple[object, ...]":
    name = entry["process_group"][0]
    members = next((_members(group) for group in groups if groups[group] == name), [])
    operation, _, ends = entry["profiling_name"].split(":")[-1].partition(" ")
    if entry.get("is_p2p"):  # NCCL names them as in "nccl:recv 0<-1", unless they are batched.
        index = ends.replace("<-", "->").rpartition("->")[2]
        return _peer_wait(operation, members[int(index) : int(index) + 1] if index.isdigit() else [])
    if operation in _SIZED_OPERATIONS and len(entry["input_sizes"]) == 1:
        operation += " of size " + ("x".join(map(str, entry["input_sizes"][0])) or "1")
    return "collective", operation, name, entry["collective_seq_id"], _runs(sorted(members))


def _runs(ranks: "list[int]") -> "list[int]":
    """As start, stop and step in turn, so that a group of any size is short. Too irregular a group gets none."""
    runs: list[int] = []
    for rank in ranks:
        if runs and runs[-2] - runs[-3] == 1:
            runs[-2:] = rank + 1, rank - runs[-3]
        elif runs and rank == runs[-2] - 1 + runs[-1]:
            runs[-2] = rank + 1
        else:
            runs += rank, rank + 1, 1
    return runs if len(runs) <= 3 * _RUNS_MAX else []
