"""A standby of `--warm`: a worker's own command, held in `sitecustomize` while it imports libraries.

When it is told to run, it takes the worker's variables and streams and returns, and Python goes on to the program as
it always does. If the imports could have made a difference, it starts the command afresh instead.

RDZV_STANDBY_LIST names a growing file with the lines that _rdzv_imports.py describes. RDZV_STANDBY_SOCKET is a socket
to the agent, with a JSON array on each line.

    From the agent                                  To the agent
    COMMAND VARIABLES, with the three streams       ready LINES, when it has got through that many of the file's
                                                    cold REASON, when it is of no more use
"""

import json
import mmap
import os
import select
import socket
import sys
import time
import weakref
from array import array
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_imports = __import__("_rdzv_imports")

_POLL_SECONDS, _SLICE_SECONDS = 0.25, 0.02
_PAUSE_FOR_EACH_SECOND = 3
_OOM_SCORE_FILE = "/proc/self/oom_score_adj"
_NO_DRIVER = "PYTORCH_NVML_BASED_CUDA_CHECK"  # With it, torch.cuda.is_available() leaves the driver alone.
_GPU_DEVICES = ("/dev/nvidia-uvm", "/dev/kfd")
# Native code reads these as its library is loaded, which cannot be seen from here.
_NATIVE_VARIABLES = ("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ATEN_", "TORCH_", "PYTORCH_", "TF_", "XLA_")
_NATIVE_LIBRARIES = ("numpy", "torch", "jax", "tensorflow")
_NATIVE_NAMES = (b"\0RANK\0", b"\0WORLD_SIZE\0", b"\0MASTER_PORT\0")


class _Unknown:
    """The value of a variable that is not settled, for a library that goes through all of them to pick out its own."""

    def __init__(self, on_use: "Any") -> None:
        self._on_use = on_use

    def _use(self, *arguments: object) -> "Any":
        self._on_use()
        raise TypeError("a standby does not know this variable")

    __getattr__ = __str__ = __repr__ = __format__ = __eq__ = __hash__ = __len__ = __int__ = __fspath__ = _use


class _Standby:
    def __init__(self, variables_at_start: "dict[str, str]", modules_at_start: "set[str]") -> None:
        own = {name: os.environ.pop(name) for name in variables_at_start if name.startswith("RDZV_STANDBY_")}
        self._agent, self._list_path = socket.socket(fileno=int(own["RDZV_STANDBY_SOCKET"])), own["RDZV_STANDBY_LIST"]
        self._agent.set_inheritable(False)
        self._launch_variables = {name: value for name, value in variables_at_start.items() if name not in own}
        self._launch_folder = os.getcwd()
        self._command: list[str] = []
        self._handed_out: list[tuple[weakref.ref[_Unknown], str]] = []  # each with the problem if it is kept
        self._searched_files = _native_files()
        self._modules_at_start = modules_at_start
        self._installed = _times_of_packages()
        self._lines: list[str] = []
        self._done = 0
        self._own_modules: set[str] = set()
        self._unsettled = dict.fromkeys(
            own["RDZV_STANDBY_UNKNOWN"].split(), "which differs for each worker or generation"
        )
        self._readers: dict[str, str] = {}  # of each variable that an import has read
        self._cuda_init: Any = None
        self._has_native_library = False
        self._clocks = time.monotonic(), time.process_time()
        self._problem = ""

    def serve(self) -> None:
        output = [_capture(each, f"{self._list_path}.{os.getpid()}") for each in (1, 2)]
        oom_score = _swap_oom_score("1000")
        _set_batch_priority(True)
        plain_environ: Any = type(os.environ)
        os.environ.setdefault(_NO_DRIVER, "1")
        os.environ.__class__ = os.environb.__class__ = self._traced(plain_environ)
        sys.meta_path.insert(0, self)
        while not self._is_called(0):
            if not self._advance():
                _send(self._agent, *(("cold", self._problem) if self._problem else ("ready", self._done)))
                while not self._is_called(_POLL_SECONDS) and (self._problem or not self._read_list()):
                    pass
        sys.meta_path.remove(self)
        os.environ.__class__ = os.environb.__class__ = plain_environ
        if _NO_DRIVER not in self._launch_variables:
            os.environ.pop(_NO_DRIVER, None)
        if self._cuda_init is not None:
            sys.modules["torch._C"]._cuda_init = self._cuda_init  # type: ignore[attr-defined]
        _set_batch_priority(False)
        _swap_oom_score(oom_score)
        self._become_worker(output)

    # Importing

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """Python calls this before each import."""
        self._give_way()
        if name in self._own_modules:
            self._refuse(f"a library imports your own module {name}")
        elif name == "mpi4py.MPI":
            self._refuse("mpi4py starts MPI as it is imported")
        elif name in _NATIVE_LIBRARIES:
            self._has_native_library = True
            for variable in (each for each in self._unsettled if each.startswith(_NATIVE_VARIABLES)):
                self._refuse(f"{name} may read {variable} as it is imported, {self._unsettled[variable]}")

    def is_too_late_for(self, variable: str) -> bool:
        """Once this is a worker: whether a library may have read a variable that the program was not known to set."""
        is_read = variable in self._readers or (variable.startswith(_NATIVE_VARIABLES) and self._has_native_library)
        return is_read and variable not in self._unsettled

    def begin_again_if_early(self) -> None:
        """Once this is a worker. With a process group, it is past the imports that a variable could be meant for."""
        distributed = sys.modules.get("torch.distributed")
        if not (distributed and distributed.is_available() and distributed.is_initialized()):
            self._start_cold()

    def _start_cold(self) -> None:
        sys.stdout.flush()
        sys.stderr.flush()
        os.chdir(self._launch_folder)
        os.execvpe(self._command[0], self._command, self._launch_variables)

    def _advance(self) -> bool:
        """Does one line of the list. Returns False if there is none to do."""
        if self._problem or (self._done == len(self._lines) and not self._read_list()):
            return False
        line = self._lines[self._done]
        self._done += 1
        if line.startswith("$"):
            self._unsettled.setdefault(line[1:], "and your program sets that first: set it for rdzv run instead")
        elif not line.startswith(("!", "@")):
            name, _, file = line.partition(" ")
            if name not in sys.modules:
                self._import(name)
            if file and name in sys.modules and getattr(sys.modules[name], "__file__", file) != file:
                self._note(f"the workers have another copy of {name} than Python finds by itself, in {file}")
        return True

    def _read_list(self) -> bool:
        """Returns whether it has grown."""
        with open(self._list_path, encoding="utf-8") as file:
            self._lines = file.read().split("\n")[:-1]
        self._own_modules = {line[1:] for line in self._lines if line.startswith("!")}
        for name in self._own_modules.intersection(sys.modules) - self._modules_at_start:
            self._note(f"a library imports your own module {name}")
        return len(self._lines) > self._done

    def _import(self, name: str) -> None:
        try:
            __import__(name)
        except BaseException as error:
            # The program may find a module on a path of its own. Any other failure may leave a package half imported.
            if not (isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")):
                self._note(f"the import of {name} fails before the program has begun: {type(error).__name__}: {error}")
        native = sys.modules.get("torch._C")
        if self._cuda_init is None and hasattr(native, "_cuda_init"):
            self._cuda_init = native._cuda_init  # type: ignore[union-attr]
            native._cuda_init = lambda: self._refuse("a library uses the GPU as it is imported")  # type: ignore[union-attr]
        if "." not in name and _has_gpu_open():
            self._note(f"{name} opens the GPU's driver as it is imported")
        for _, problem in (each for each in self._handed_out if each[0]() is not None):
            self._note(problem)
        self._handed_out.clear()
        if "." not in name:
            self._search_native_code()

    def _search_native_code(self) -> None:
        """Its reads cannot be traced, but it cannot read a variable without holding the name."""
        for path in _native_files() - self._searched_files:
            self._searched_files.add(path)
            with suppress(OSError, ValueError), open(path, "rb") as file:  # noqa: SIM117
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as code:
                    for name in (each for each in _NATIVE_NAMES if code.find(each) >= 0):
                        self._note(f"{os.path.basename(path)} may read {name[1:-1].decode()} as it is loaded")

    def _traced(self, plain_environ: "Any") -> "Any":
        def read(environ: object, key: "Any") -> "Any":
            name = os.fsdecode(key)
            if name in self._unsettled or name not in self._readers:
                self._readers[name] = str(_imports.caller_of_environ().get("__name__"))
                if name in self._unsettled:
                    self._note(f"{self._readers[name]} reads {name} as it is imported, {self._unsettled[name]}")
            return plain_environ.__getitem__(environ, key)

        def keys(environ: "Any") -> "Any":
            unsettled = (environ.decodekey(os.fsencode(name)) for name in self._unsettled)
            return iter(dict.fromkeys([*plain_environ.__iter__(environ), *unsettled]))

        def items(environ: "Any") -> "Any":
            reader, found = str(_imports.caller_of_environ().get("__name__")), []
            for key in keys(environ):
                name = os.fsdecode(key)
                if name in self._unsettled:
                    text = f"{reader} reads {name} as it is imported, {self._unsettled[name]}"
                    value = _Unknown(lambda text=text: self._note(text))
                    self._handed_out.append((weakref.ref(value), text))
                found.append((key, value if name in self._unsettled else plain_environ.__getitem__(environ, key)))
            return found

        return type(plain_environ.__name__, (plain_environ,), {"__getitem__": read, "__iter__": keys, "items": items})

    def _note(self, problem: str) -> None:
        self._problem = self._problem or problem

    def _refuse(self, problem: str) -> None:
        self._note(problem)
        raise ImportError(problem)

    def _give_way(self) -> None:
        """Only root could undo a nice value. So a standby pauses whenever it has had to wait for a CPU or a disk."""
        began_at, cpu_before = self._clocks
        if (cpu := time.process_time() - cpu_before) >= _SLICE_SECONDS:
            if time.monotonic() - began_at > 1.25 * cpu:
                self._is_called(_PAUSE_FOR_EACH_SECOND * cpu)
            self._clocks = time.monotonic(), time.process_time()

    # Becoming a worker

    def _is_called(self, seconds: float) -> bool:
        return bool(select.select([self._agent], [], [], seconds)[0])

    def _become_worker(self, output: "list[int]") -> None:
        self._command, variables, streams = _receive_order(self._agent)
        self._launch_variables.update(variables)
        self._search_native_code()
        for name in variables.keys() & self._readers.keys():
            self._note(f"{self._readers[name]} reads {name} as it is imported, which differs for each generation")
        if self._installed != _times_of_packages():
            self._note("the installed packages have changed")
        own_files = (line[1:].partition(" ") for line in self._lines if line.startswith("@"))
        if any(int(checksum) != _imports.checksum(file) for checksum, _, file in own_files):
            self._note("your code has changed")
        self._unsettled.update((line[1:], "") for line in self._lines if line.startswith("$"))
        sys.stdout.flush()
        sys.stderr.flush()
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
            os.close(stream)
        if self._problem:
            _send(self._agent, "cold", self._problem)
            self._start_cold()
        self._agent.close()
        os.environ.update(variables)
        if hasattr(sys.stdout, "reconfigure") and not getattr(sys.stdout, "write_through", False):
            sys.stdout.reconfigure(line_buffering=sys.stdout.isatty())
        for captured, console in zip(output, (sys.stdout, sys.stderr)):  # noqa: B905
            with open(captured, "rb") as file:  # A cold worker would have shown what the imports wrote.
                file.seek(0)
                console.buffer.write(file.read())
                console.buffer.flush()


def _receive_order(agent: socket.socket) -> "tuple[list[str], dict[str, str], array[int]]":
    streams = array("i")
    data, attachments, _, _ = agent.recvmsg(1, socket.CMSG_LEN(3 * streams.itemsize))
    if not data:
        raise EOFError
    streams.frombytes(attachments[0][2])
    with agent.makefile("rb") as file:
        command, variables = json.loads(file.readline())
    return command, variables, streams


def _send(agent: socket.socket, *message: object) -> None:
    agent.sendall(json.dumps(message).encode() + b"\n")


def _capture(descriptor: int, path: str) -> int:
    file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    os.unlink(path)
    os.dup2(file, descriptor)
    return file


def _times_of_packages() -> "list[int]":
    return [os.stat(each).st_mtime_ns for each in sys.path if each.endswith("-packages") and os.path.isdir(each)]


def _native_files() -> "set[str]":
    """Those that are loaded, but for PyTorch's and its CUDA libraries, which read a rank only when they are used."""
    with suppress(OSError), open("/proc/self/maps") as maps:
        paths = {line[line.index("/") : -1] for line in maps if ".so" in line and "/" in line}
        return {
            path for path in paths if not any(part in path for part in ("/torch/", "/nvidia/", "/libtorch", "/libc10"))
        }
    return set()


def _has_gpu_open() -> bool:
    opened = os.listdir("/proc/self/fd") if any(map(os.path.exists, _GPU_DEVICES)) else ()
    return any(os.path.realpath(f"/proc/self/fd/{each}") in _GPU_DEVICES for each in opened)


def _swap_oom_score(score: str) -> str:
    """The kernel is to end a standby before a worker."""
    with suppress(OSError), open(_OOM_SCORE_FILE, "r+b", buffering=0) as file:
        before = file.read().decode()
        os.pwrite(file.fileno(), score.encode(), 0)
        return before
    return "0"


def _set_batch_priority(is_batch: bool) -> None:
    """A batch process never takes the CPU from a worker that is running. Threads inherit that."""
    if sys.platform == "linux":
        old, new = (os.SCHED_OTHER, os.SCHED_BATCH) if is_batch else (os.SCHED_BATCH, os.SCHED_OTHER)
        for thread in map(int, os.listdir("/proc/self/task")):
            with suppress(OSError):
                if os.sched_getscheduler(thread) == old:
                    os.sched_setscheduler(thread, new, os.sched_param(0))


def serve(variables_at_start: "dict[str, str]", modules_at_start: "set[str]") -> _Standby:
    """Returns only in a process that has become a worker."""
    standby = _Standby(variables_at_start, modules_at_start)
    standby.serve()
    return standby
