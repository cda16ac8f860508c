"""oneCCL's C API. It has no Python bindings, and its wheels put it where the loader does not look."""

from __future__ import annotations

import ctypes
import os
import sys
from ctypes import POINTER, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path

from rdzv.handoff.checks import not_installed

# In load order: each depends on some of the earlier ones.
_FILES = ("libfabric.so.1", "libccl.so.2", "libccl.so.1", "libccl_legacy_cpu.so")
_API = "libccl.so.2"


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
