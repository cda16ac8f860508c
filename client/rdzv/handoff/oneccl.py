"""Intel's oneCCL on CPUs, over NumPy arrays. It has no Python bindings, so this calls its C API."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from ctypes import POINTER, byref, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import rdzv
from rdzv.handoff.checks import check_group, check_rank, needs, not_installed
from rdzv.handoff.helpers import LibraryThread
from rdzv.handoff.lifetime import time_limit
from rdzv.session.arguments import Duration, integer

with needs("NumPy", "oneccl"):
    import numpy as np
    from numpy.typing import ArrayLike, NDArray

__all__ = ["DATA_TYPES", "REDUCTIONS", "Communicator", "communicator"]

# NumPy's names, and oneCCL's numbers. NumPy gets bfloat16 from the package ml_dtypes.
DATA_TYPES = {
    "int8": 0,
    "uint8": 1,
    "int32": 2,
    "uint32": 3,
    "int64": 4,
    "uint64": 5,
    "float16": 6,
    "float32": 7,
    "float64": 8,
    "bfloat16": 9,
}
REDUCTIONS = {"sum": 0, "prod": 1, "max": 2, "min": 3}

_started: list[rdzv.Group] = []
# In load order: each depends on some of the earlier ones.
_FILES = ("libfabric.so.1", "libccl.so.2", "libccl.so.1", "libccl_legacy_cpu.so")
_API = "libccl.so.2"


@contextmanager
def communicator(group: rdzv.Group, *, timeout: Duration | None = None) -> Iterator[Communicator]:
    """A communicator of the group. Every member must enter it. `timeout` is also the default of its calls."""
    check_group(group)
    limit = time_limit(group, timeout)
    if _started and _started[0] is not group:
        raise RuntimeError("oneCCL serves only one generation in a process: to go on after a failure, use rdzv run")
    _configure(group)
    load_library()
    with closing(LibraryThread(group, "oneCCL")) as thread:
        made = UniqueId()
        if group.rank == 0:
            thread.call("start", lambda: call_library("GetUniqueId", byref(made)), limit)
        shared = UniqueId.from_buffer_copy(group.broadcast(bytes(made), timeout=limit))
        _started.append(group)
        started = Communicator(thread, limit, shared, group)
        try:
            check_rank("oneCCL", started.rank, started.size, group)
            yield started
            group.barrier("oneccl-destroy", timeout=limit)
            started._call("CommDestroy", None, started._handle)
        finally:
            started._handle = c_void_p()


def _configure(group: rdzv.Group) -> None:
    defaults = {
        "CCL_ATL_TRANSPORT": "ofi",  # the other one needs MPI
        "CCL_PROCESS_LAUNCHER": "none",
        "CCL_PLUGIN": "ONECCL_LEGACY_CPU",
        "CCL_LOCAL_RANK": str(group.local_rank),
        "CCL_LOCAL_SIZE": str(group.local_size),
    }
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


class Communicator:
    """Each collective returns a new array. All members must give arrays of one shape and type.

    A call raises `GroupFailed` when the group fails, or `Timeout`. After either, the communicator is of no more use.
    """

    def __init__(self, thread: LibraryThread, timeout: float, shared: UniqueId, group: rdzv.Group) -> None:
        self._thread = thread
        self._timeout = timeout
        self._group = group
        self._handle, rank, size = c_void_p(), c_int(), c_int()
        self._call("CommInitRank", None, byref(self._handle), group.size, shared, group.rank)
        self._call("CommUserRank", None, self._handle, byref(rank))
        self._call("CommCount", None, self._handle, byref(size))
        self.rank, self.size = rank.value, size.value

    def all_reduce(self, array: ArrayLike, op: str = "sum", *, timeout: Duration | None = None) -> NDArray[Any]:
        reduction = REDUCTIONS.get(str(op).strip().lower())
        if reduction is None:
            raise ValueError(f"op must be one of {', '.join(REDUCTIONS)}, not {op!r}")
        return self._collective("AllReduce", array, (), timeout, reduction)

    def broadcast(self, array: ArrayLike, src: int = 0, *, timeout: Duration | None = None) -> NDArray[Any]:
        if not 0 <= integer("src", src) < self.size:
            raise ValueError(f"src must be a rank from 0 to {self.size - 1}, not {src}")
        return self._collective("Broadcast", array, (), timeout, int(src))

    def all_gather(self, array: ArrayLike, *, timeout: Duration | None = None) -> NDArray[Any]:
        """The members' arrays along a new first axis, by rank."""
        return self._collective("AllGather", array, (self.size,), timeout)

    def _collective(
        self, name: str, array: ArrayLike, more_axes: tuple[int, ...], timeout: Duration | None, *options: int
    ) -> NDArray[Any]:
        given = np.asarray(array)
        if given.dtype.name not in DATA_TYPES:
            raise TypeError(f"oneCCL has no type for {given.dtype.name}: convert to one of {', '.join(DATA_TYPES)}")
        if not self._handle:
            raise RuntimeError("this oneCCL communicator was ended with its `with` block")
        sent = np.asarray(given, given.dtype.newbyteorder("="), order="C")
        received = np.empty((*more_axes, *sent.shape), sent.dtype)
        if sent.size:  # these pointers keep their arrays alive, also for a call that is left behind
            buffers = (each.ctypes.data_as(c_void_p) for each in (sent, received))
            self._call(name, timeout, *buffers, sent.size, DATA_TYPES[sent.dtype.name], *options, self._handle, None)
        return received

    def _call(self, name: str, timeout: Duration | None, *arguments: object) -> None:
        limit = self._timeout if timeout is None else time_limit(self._group, timeout)
        self._thread.call(name, lambda: call_library(name, *arguments), limit)


class UniqueId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 4096),)


_ARGUMENTS = {
    "GetUniqueId": (POINTER(UniqueId),),
    "CommInitRank": (POINTER(c_void_p), c_size_t, UniqueId, c_int),
    "CommUserRank": (c_void_p, POINTER(c_int)),
    "CommCount": (c_void_p, POINTER(c_int)),
    "CommDestroy": (c_void_p,),
    "AllReduce": (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "Broadcast": (c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p),
    "AllGather": (c_void_p, c_void_p, c_size_t, c_int, c_void_p, c_void_p),
}


@cache
def load_library() -> ctypes.CDLL:
    """Its wheels put it where the loader does not look."""
    folder = Path(sys.prefix, "lib")
    try:
        if (folder / _API).exists():
            os.environ.setdefault("FI_PROVIDER_PATH", str(folder / "libfabric"))
            for name in _FILES:
                ctypes.CDLL(str(folder / name), ctypes.RTLD_GLOBAL)
        library = ctypes.CDLL(_API, ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise not_installed("oneCCL", "oneccl", f"it could not be loaded ({error})") from None
    for name, arguments in _ARGUMENTS.items():
        getattr(library, f"oneccl{name}").argtypes = arguments
    library.onecclGetErrorString.restype = ctypes.c_char_p
    return library


def call_library(name: str, *arguments: object) -> None:
    library = load_library()
    if code := getattr(library, f"oneccl{name}")(*arguments):
        raise RuntimeError(f"oneccl{name} failed: {library.onecclGetErrorString(code).decode(errors='replace')}")
