"""The part of the probe that lists what a worker imports, for the standbys of `--warm`.

It appends lines to the file that RDZV_PROBE_IMPORTS names, in the order in which things happened:

    NAME FILE    a module of Python's library or of an installed package, once it is imported; a submodule has no FILE
    !NAME        a top-level module of the user's own
    $NAME        a variable that the user's own code has changed
    ?NAME        the same, where that is news and the imports of this worker's standby had read it
    @CRC FILE    a file of the user's own, as it was
    .cut TEXT    no library follows, since the program has done something that a standby could not do first
"""

import os
import sys
from binascii import crc32

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable  # noqa: UP035

_PYTHONS_LIBRARY = os.path.dirname(os.__file__) + os.sep
# The last is a module that PyTorch writes to a temporary folder as it is imported.
_UNLISTED = ("__main__", "__mp_main__", "_rdzv_", "sitecustomize", "usercustomize", "_remote_module_")
_PASSING_ON = ("os", "collections.abc", "_collections_abc")  # the modules between a program and `putenv`


def is_library(file: str) -> bool:
    return "/site-packages/" in file or "/dist-packages/" in file or file.startswith(_PYTHONS_LIBRARY)


def is_own(file: str) -> bool:
    """rdzv's code is not the user's, even in an editable install."""
    ours = (__file__, getattr(sys.modules.get("rdzv"), "__file__", None) or __file__)
    is_ours = file.startswith(tuple(os.path.dirname(each) + os.sep for each in ours))
    return file.endswith(".py") and not is_library(file) and not is_ours


def checksum(file: str) -> int:
    try:
        with open(file, "rb") as source:
            return crc32(source.read())
    except OSError:
        return 0


def caller_of_environ() -> "dict[str, Any]":
    """The globals of the code that has used `os.environ`, for a function that this has called."""
    frame = sys._getframe(2)
    while frame.f_back is not None and frame.f_globals.get("__name__") in _PASSING_ON:
        frame = frame.f_back
    return frame.f_globals


class ImportLog:
    def __init__(self, path: str, standby: "Any") -> None:
        """`standby` is what this worker has been, if it is warm."""
        self._standby = standby
        self._effects = __import__("_rdzv_effects")
        self._is_cut = False
        self._path = path
        self._pid = os.getpid()
        self._seen: set[str] = set()
        self._complete_at = 0  # the number of modules when all of them were last seen
        os.putenv, os.unsetenv = self._noting(os.putenv), self._noting(os.unsetenv)
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Python calls this before each import."""
        if self._is_cut or name.partition(".")[0] in getattr(sys, "stdlib_module_names", ()):
            return
        frame = sys._getframe(1)
        while frame.f_back is not None and "importlib" in frame.f_code.co_filename:
            frame = frame.f_back
        place = is_own(frame.f_code.co_filename) and self._effects.first_before(frame, is_own)
        if place:
            self.write(f".cut {place}, which may change what a later library does as it is imported")
            self._is_cut = True

    def write(self, *then: str) -> None:
        if os.getpid() != self._pid:
            return
        lines = [*(self._new_lines() if len(sys.modules) != self._complete_at else ()), *then]
        if lines:
            try:
                with open(self._path, "a", encoding="utf-8") as file:
                    file.write("".join(line + "\n" for line in lines))
            except (OSError, ValueError):  # The standbys then have less to import.
                pass

    def _new_lines(self) -> "list[str]":
        modules, lines = sys.modules.copy(), []
        self._complete_at = len(modules)
        for name in [name for name in modules if name not in self._seen]:
            try:  # Any other way to an attribute would load a lazy module.
                attributes = object.__getattribute__(modules[name], "__dict__")
            except AttributeError:
                attributes = {}
            spec, file = attributes.get("__spec__"), attributes.get("__file__")
            if isinstance(file, str) and is_own(file):
                lines.append(f"@{checksum(file)} {os.path.abspath(file)}")
            if isinstance(file, str) and getattr(spec, "name", None) == name and not name.startswith(_UNLISTED):
                if not is_library(file):
                    lines.append("!" + name.partition(".")[0])
                elif getattr(spec, "_initializing", False):
                    self._complete_at = 0
                    continue
                elif not self._is_cut:
                    lines.append(name if "." in name else f"{name} {file}")
            if name != "__main__" or file:  # Python names the script only when it begins to run it.
                self._seen.add(name)
        return lines

    def _noting(self, change: "Callable[..., None]") -> "Any":
        def note_and_change(name: "Any", *value: "Any") -> None:
            key, caller = os.fsdecode(name), caller_of_environ()
            file, module = str(caller.get("__file__")), str(caller.get("__name__"))
            is_users = not (is_library(file) or module == "sitecustomize") or module.startswith("dotenv")
            is_new = os.environ.get(key) != (os.fsdecode(value[0]) if value else None)
            if is_users and is_new and "$" + key not in self._seen:
                self._seen.add("$" + key)
                is_too_late = self._standby is not None and self._standby.is_too_late_for(key)
                self.write(("?" if is_too_late else "$") + key)
                if is_too_late and os.getpid() == self._pid:
                    self._standby.begin_again_if_early()
            change(name, *value)

        return note_and_change
