"""Starts one of rdzv's modules as a program, to serve a library that may hold the GIL while it waits."""

from __future__ import annotations

import pickle
import socket
import subprocess
import sys
from pathlib import Path

import rdzv

# The helper gets this process's `sys.path`. `-m` would put the current folder first, where a file could hide a module.
_RUN_MODULE = "import sys; sys.path[:] = sys.argv[2:]; import runpy; runpy.run_module(sys.argv[1], run_name='__main__')"

_running: list[subprocess.Popen[bytes]] = []  # kept so that they are reaped; one may outlive the interpreter


def start_helper(module: str, group: rdzv.Group, *arguments: object) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Returns the process and one end of a socket pair.

    Its stdin has a pickle of the session's options, the generation, `arguments` and the descriptor of the other end.
    """
    _running[:] = [helper for helper in _running if helper.poll() is None]
    own_end, helpers_end = socket.socketpair()
    options = group._config.options._replace(on_wait=None)
    search_path = [*map(str, sys.path), str(Path(rdzv.__file__).parents[1])]
    with helpers_end:
        helper = subprocess.Popen(
            [sys.executable, "-c", _RUN_MODULE, module, *search_path],
            stdin=subprocess.PIPE,  # the options hold the token
            stdout=subprocess.DEVNULL,
            pass_fds=[helpers_end.fileno()],
            start_new_session=True,
        )
        _running.append(helper)
        assert helper.stdin is not None
        with helper.stdin:
            pickle.dump((options, group.generation, *arguments, helpers_end.fileno()), helper.stdin)
    return helper, own_end
