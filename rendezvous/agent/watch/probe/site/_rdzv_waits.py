"""The part of the probe that tells whether a worker moves and what it waits for, from its backends and its stack.

It imports nothing, and uses PyTorch only once the program has. A glance is cheap enough for several a second. A look
may read the recorders' entries, which holds the GIL for about 0.1 s, so it is taken only when an agent asks.
"""

import os
from time import monotonic

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

_backends, _gpu = __import__("_rdzv_backends"), __import__("_rdzv_gpu")

_C10D_FILE, _LINK_FILE = "/torch/distributed/distributed_c10d.py", "/rdzv/blocking/link.py"
_BLOCKING_PREFIXES = (
    *("all_", "_all_gather", "barrier", "broadcast", "gather", "monitored_barrier", "reduce", "_reduce_scatter"),
    *("scatter", "send", "recv", "isend", "irecv", "batch_isend_irecv", "new_", "split_group"),
)
# gloo's threads finish out of order, so its counters can show work that is done. A wait also needs one of these.
_WAITING_FILES = ("/torch/autograd/", "/torch/distributed/", "/torch/nn/parallel/")
_PEER_ARGUMENTS = {"send": "dst", "recv": "src", "isend": "dst", "irecv": "src"}
_SIZED_OPERATIONS = ("all_reduce", "broadcast")  # every rank must give these the same number of elements
_GROUPS_MAX, _RUNS_MAX = 64, 32
_FAILURE_SECONDS = 20  # `nccl2` takes 15 by default. A program that lives longer has got over the error.
_LAUNCHED_AS = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
_GIVEN_STORE = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
_STEPS = "/steps"  # Graphs count them as if they were a group's collectives.


class Waits:
    """`count_steps` gives the optimizer steps that the program has called, captured ones included."""

    def __init__(self, count_steps: "Callable[[], int]") -> None:
        self.moves = 0  # rises when the worker begins an operation or a wait; one that fails or ends is no move
        self.has_had_groups = self.uses_gpu = False
        self.unread = ""  # the backend whose moves cannot be read, if there is one
        self._graphs = _gpu.Graphs(
            lambda: {**_backends.gpu_counts(_backends.sequence_numbers()), _STEPS: count_steps()}
        )
        self._numbers: dict[tuple[str, str], int | None] = {}
        self._counters: dict[str, dict[str, tuple[int, int]]] = {}  # by backend
        self._misses_work = False  # whether a GPU's backend shows nothing of what is unfinished
        self._counts: dict[object, int] = {}
        self._last_wait: object = None
        self._failed_at: float | None = None
        self._moved_at = self._still_since = monotonic()
        self._position: object = None  # of the thread that may wait for the GPU
        self._recorded: dict[tuple[str, str], int] = {}  # by backend and group, the last collective with an entry
        self._wait_lines: dict[tuple[str, int], bool] = {}
        self._entries: dict[str, tuple[object, Any]] = {}  # by backend: the state that they were read in, and a digest

    def glance(self, frame: "FrameType | None", others: "list[FrameType]") -> "tuple[str, bool]":
        """The kind of wait that the worker may be in, and whether it surely is. `frame` is the main thread's."""
        self._graphs.follow()
        has_moved = self._read_backends()
        kind, name, _ = self._blocking_call(frame, self._numbers)
        if kind == "other" and not self.has_had_groups and _backends.world() is None:
            self.unread = "of this PyTorch"
        pending = self._pending()
        wait = (kind, name, pending) if kind or pending else None
        if (has_moved or wait not in (None, self._last_wait)) and not self.has_just_failed():
            self.moves, self._moved_at = self.moves + 1, monotonic()
        self._last_wait = wait
        likelihood, is_still = self._gpu_wait(frame, others)
        is_in_torch = frame is not None and any(each in frame.f_code.co_filename for each in _WAITING_FILES)
        is_sure = any(is_in_torch if each[0] == _backends.GLOO else likelihood == _gpu.SURELY for each in pending)
        may_wait = is_still and likelihood == _gpu.SURELY
        is_sure |= may_wait and self._misses_work
        return kind or "collective" * bool(pending) or "gpu" * may_wait, bool(kind) or is_sure

    def look(self, frame: "FrameType | None", others: "list[FrameType]") -> "dict[str, object]":
        """Call it just after a glance. `counts` has the number of each group's last collective. `wait` has the fields
        of a `WorkerWait`.
        """
        groups = _backends.groups()
        kind, name, call = self._blocking_call(frame, groups)
        likelihood, is_still = self._gpu_wait(frame, others)
        counts, on_gloo = self._read_gloo() if _backends.GLOO in self._counters else ({}, None)
        counts.update(self._recorded_counts(), **self._gpu_counts())
        remark = _remark_on_store(frame) if kind == "init" else ""
        wait: tuple[object, ...] | None = (kind, name + remark, "", 0, []) if kind else None
        is_in_torch = frame is not None and any(
            each in frame.f_code.co_filename for each in ("/torch/", "/torchinductor")
        )
        if call is not None and name in _PEER_ARGUMENTS:
            wait = _peer_wait(name.lstrip("i"), _peer_of(call, name))
        elif on_gloo is not None and (kind == "other" or (not kind and is_in_torch)):
            wait = _collective_wait(on_gloo, on_gloo["process_group"][0], on_gloo["collective_seq_id"], groups)
        elif self.uses_gpu and is_still and (kind == "other" or (not kind and likelihood == _gpu.SURELY)):
            wait = (
                _wait_on_gpu(self._read_gpu(), counts, groups)
                or wait
                or ("gpu", "a call that needs the GPU", "", 0, [])
            )
        has_work = any(each[0] != _backends.GLOO for each in self._pending())
        return {
            "wait": wait,
            "may_wait": wait is None and is_still and likelihood == _gpu.MAYBE and has_work,
            "counts": dict(list(counts.items())[-_GROUPS_MAX:]) if groups else None,
            "has_had_groups": self.has_had_groups,
        }

    @property
    def replayed_steps(self) -> int:
        """Less those that were only captured."""
        replayed: int = self._graphs.corrections.get(_STEPS, 0)
        return replayed

    def has_used_torch(self) -> bool:
        return bool(_backends.groups()) or self.has_had_groups

    def has_just_failed(self) -> bool:
        """`nccl2` may free the waiters before it ends the process. What they begin then must not clear the hang."""
        self._failed_at = (self._failed_at or monotonic()) if self.uses_gpu and _backends.has_failed() else None
        return self._failed_at is not None and monotonic() - self._failed_at < _FAILURE_SECONDS

    def _read_backends(self) -> bool:
        """Returns whether any has been given work. A group that is made again has its old name, and counts anew."""
        numbers = self._numbers = _backends.sequence_numbers()
        by_backend: dict[str, list[int | None]] = {}
        for (name, _), number in numbers.items():
            by_backend.setdefault(name, []).append(number)
        found = {name: _backends.counters(name) for name in by_backend}
        self.unread = next(
            (each for each in found if not _backends.can_read_moves(each, found[each], by_backend[each])), ""
        )
        self._counters = {name: counters or {} for name, counters in found.items()}
        self.has_had_groups |= bool(numbers)
        self.uses_gpu = bool(by_backend.keys() - {_backends.GLOO})
        if not numbers:
            for group in self._graphs.corrections.keys() - {_STEPS}:
                del self._graphs.corrections[group]
        self._misses_work = any(_backends.misses_sends(*each) for each in found.items())
        if self._misses_work:
            _backends.count_sends()
        counts: dict[Any, Any] = {**numbers, **self._gpu_counts(), "sends": _backends.CountedMethod.uses}
        for name, counters in self._counters.items():
            counts.update(((name, index, "begun"), begun + 1) for index, (begun, _) in counters.items())
        changed = {key: count for key, count in counts.items() if count and count != self._counts.get(key)}
        self._counts.update(changed)
        return bool(changed)

    def _gpu_counts(self) -> "dict[str, int]":
        counts, corrections = _backends.gpu_counts(self._numbers), self._graphs.corrections
        for before in list(self._graphs.open_captures.values()):
            counts.update((group, count) for group, count in before.items() if group in counts)
        return {group: max(count + corrections.get(group, 0), 0) for group, count in counts.items()}

    def _recorded_counts(self) -> "dict[str, int]":
        """For a backend that tells no numbers, as `nccl-lazy`. They leave out what a graph replays."""
        unnumbered = [key for key, number in self._numbers.items() if number is None and key[0] != _backends.GLOO]
        if not unnumbered or self._graphs.open_captures:
            return {}
        self._read_gpu()
        return {key[1] + _backends.ON_GPU: self._recorded[key] for key in unnumbered if key in self._recorded}

    def _pending(self) -> "list[tuple[str, str, int]]":
        """NCCL numbers sends apart from collectives, so its counters can fall."""
        return [
            (name, index, done)
            for name, counters in self._counters.items()
            for index, (begun, done) in counters.items()
            if begun > done or (begun < done and name == "nccl")
        ]

    def _gpu_wait(self, frame: "FrameType | None", others: "list[FrameType]") -> "tuple[int, bool]":
        """How likely a wait for the GPU is, and whether its thread has stood there for most of this standstill."""
        if frame is None or not self.uses_gpu:
            return _gpu.NO, False
        if frame.f_code.co_filename.endswith("/threading.py"):  # It may wait for the thread that trains.
            frame = max(others, key=_gpu.waits_for_gpu, default=frame)
        now, code = monotonic(), frame.f_code
        position = code, "is_completed" in code.co_names or frame.f_lasti
        is_same, self._position = position == self._position, position
        self._still_since = self._still_since if is_same else now
        return _gpu.waits_for_gpu(frame), is_same and 2 * (now - self._still_since) >= now - self._moved_at

    def _read_gloo(self) -> "tuple[dict[str, int], Any]":
        """The number of each group's last collective, and the oldest that is unfinished."""
        state = self._counters[_backends.GLOO]
        if self._entries.get(_backends.GLOO, (None,))[0] != state:
            collectives = [each for each in _backends.entries(_backends.GLOO) if not each.get("is_p2p")]
            counts = {each["process_group"][0]: each["collective_seq_id"] for each in collectives}
            self._entries[_backends.GLOO] = (
                state,
                (counts, next((each for each in collectives if not each["retired"]), None)),
            )
        counts, oldest = self._entries[_backends.GLOO][1]
        counts, on_gpu = dict(counts), _backends.gpu_counts(self._numbers)
        for (name, group), number in self._numbers.items():
            if (
                name == _backends.GLOO
                and group + _backends.ON_GPU not in on_gpu
                and counts.get(group, 0) > (number or 0)
            ):
                counts[group] = number  # That entry is of an earlier group of this name.
        return counts, oldest

    def _read_gpu(self) -> "list[Any]":
        """The unfinished entries, the oldest first. None are read during a capture, and no capture begins meanwhile."""
        found = []
        for name in self._counters.keys() - {_backends.GLOO}:
            state = self._counters[name], self.moves
            if not _backends.is_counting(self._counters[name]):
                continue
            if self._entries.get(name, (None,))[0] != state:
                with self._graphs.no_capture_begins:
                    if self._graphs.open_captures:
                        return []
                    entries = _backends.entries(name)
                self._entries[name] = state, _backends.unfinished(entries)
                self._recorded.update({(name, each["process_group"][0]): each["collective_seq_id"] for each in entries})
            found += self._entries[name][1]
        return sorted(found, key=lambda each: each["time_created_ns"])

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


def _remark_on_store(frame: "FrameType | None") -> str:
    """Where the agent hosts the store, no rank does. So a script that names an address of its own finds none there."""
    while frame is not None and frame.f_code.co_name != "_create_c10d_store":
        frame = frame.f_back
    if frame is None or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return ""
    host, port = frame.f_locals.get("hostname"), str(frame.f_locals.get("port"))
    if (host, port) == _GIVEN_STORE:
        return ""
    advice = "leave MASTER_ADDR and MASTER_PORT as they are given, or pass --store rank0"
    return f" for a store at {host}:{port}, which the script has chosen and nobody hosts ({advice})"


def _members(group: object) -> "list[int]":
    """By their rank in the group. There are none if PyTorch's ranks are not the launcher's, as with `mp.spawn`."""
    world = _backends.world()
    default = world.default_pg
    if (str(default.rank()), str(default.size())) != _LAUNCHED_AS:
        return []
    return list(world.pg_group_ranks.get(default if group is None else group, ()))


def _peer_of(call: "FrameType", name: str) -> "list[int]":
    arguments, argument = call.f_locals, _PEER_ARGUMENTS[name]
    members, rank, index = _members(arguments.get("group")), arguments.get(argument), arguments.get("group_" + argument)
    return [rank] if type(rank) is int and members else members[index : index + 1] if type(index) is int else []


def _peer_wait(name: str, peers: "list[int]", group: str = "") -> "tuple[object, ...]":
    return "peer" if peers else "other", name, group, 0, _runs(peers)


def _members_of(entry: "Any", groups: "dict[Any, str]") -> "list[int]":
    return next((_members(group) for group, name in groups.items() if name == entry["process_group"][0]), [])


def _wait_on_gpu(
    entries: "list[Any]", counts: "dict[str, int]", groups: "dict[Any, str]"
) -> "tuple[object, ...] | None":
    """The GPU is in the oldest unfinished operation, however far the program has run ahead."""
    for oldest in entries:
        key = oldest["process_group"][0] + _backends.ON_GPU
        alike = [each for each in entries if all(each[fact] == oldest[fact] for fact in ("process_group", "is_p2p"))]
        if oldest["is_p2p"] and key in counts:  # They are named as in "nccl:recv 0<-1".
            names = [each["profiling_name"].split(":")[-1].replace("<-", "->").partition(" ") for each in alike]
            members, indexes = _members_of(oldest, groups), {ends.rpartition("->")[2] for _, _, ends in names}
            peers = [rank for index, rank in enumerate(members) if str(index) in indexes]
            return _peer_wait(" and ".join(sorted({name for name, _, _ in names}, reverse=True)), sorted(peers), key)
        if counts.get(key, 0) >= len(alike):
            return _collective_wait(oldest, key, counts[key] - len(alike) + 1, groups)
    return None


def _collective_wait(entry: "Any", key: str, number: int, groups: "dict[Any, str]") -> "tuple[object, ...]":
    operation = entry["profiling_name"].split(":")[-1].partition(" ")[0]
    if operation in _SIZED_OPERATIONS and len(entry["input_sizes"]) == 1:
        operation += " of size " + ("x".join(map(str, entry["input_sizes"][0])) or "1")
    return "collective", operation, key, number, _runs(sorted(_members_of(entry, groups)))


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
