"""Starts the probe, or a standby, in a Python that has this folder on its PYTHONPATH, and leaves no trace of that."""

import os
import sys

TYPE_CHECKING = False  # Importing typing would slow the start of every Python.
if TYPE_CHECKING:
    from typing import Any

_FOLDER = os.path.dirname(__file__)


def _restore_variable() -> None:
    """The agent has noted what it would have been: nothing if unset, and else its value after an equals sign."""
    noted = os.environ.pop("RDZV_PROBE_PYTHONPATH", None)
    if noted:
        os.environ["PYTHONPATH"] = noted[1:]
    elif noted is not None:
        del os.environ["PYTHONPATH"]


def _wait_as_standby(variables_at_start: "dict[str, str]") -> "Any":
    """Whatever goes wrong, the program must not run before it has a rank. An empty socket only asks who gets here."""
    if "RDZV_STANDBY_SOCKET" not in os.environ:
        return None
    try:
        if os.environ["RDZV_STANDBY_SOCKET"]:
            modules_at_start = set(sys.modules)
            return __import__("_rdzv_standby").serve(variables_at_start, modules_at_start)
        os.write(1, b"standby %d\n" % os.getpid())
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(1)


def _import_next_sitecustomize() -> None:
    """Python imports only the first on its path, so this one has hidden the user's or the system's."""
    # In a pod where it was unset, a script's `PYTHONPATH=$PYTHONPATH:more` would have had the working directory.
    if os.environ.get("RDZV_PROBE_OWNS_PATH") and os.environ.get("PYTHONPATH") != _FOLDER and _FOLDER in sys.path:
        sys.path.insert(sys.path.index(_FOLDER), os.path.abspath(""))
    sys.path[:] = [entry for entry in sys.path if entry != _FOLDER]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    _variables_at_start = dict(os.environ)
    _restore_variable()
    __import__("_rdzv_probe").start(_wait_as_standby(_variables_at_start))
    _import_next_sitecustomize()
