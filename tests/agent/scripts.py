"""A program that saves when it is signalled, and the shell scripts that people put around one."""

import shlex

import pytest

from tests.support.processes import python

# It needs its helper and its stdout for the save, and counts the signals that it gets.
SAVER = python("""
    import os, signal, subprocess, sys, time
    got = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, lambda number, _: got.append(signal.Signals(number).name))
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], stdout=subprocess.DEVNULL)
    print("ready", os.getpid(), helper.pid)
    while not got:
        time.sleep(0.01)
    time.sleep(0.7)  # A signal that should not come gets the time to.
    print("saved after", *got, "with its helper" if helper.poll() is None else "alone")
    if got == ["SIGUSR1"]:  # Nobody is ending the worker, and tee would wait for the helper.
        helper.kill()
""")


_READ_OUTPUT = f"[print(line, end='') for line in subprocess.Popen({SAVER!r}, stdout=-1, text=True).stdout]"


def _wrapper(call):
    """It outlives TERM, and does not pass it on."""
    return shlex.join(python(f"import os, signal, subprocess; signal.signal(15, lambda *_: None); {call}"))


def scripts(name):
    """Each runs `SAVER`, and some have a trap for the signal of that name."""
    saver = shlex.join(SAVER)
    cases = {
        "exec": f"exec {saver}",
        "no exec": f"{saver}; exit",
        "nested": f"/bin/sh -c {shlex.quote(f'{saver}; exit')}; exit",
        "into tee": f"{saver} | tee /dev/null",
        "out of a pipe": f"sleep 600 | {saver}",
        "a trap that forwards": f"trap 'kill -{name} $!; wait' {name}; {saver} & wait; exit 0",
        "a trap that forwards and exits": f"trap 'kill -{name} $!' {name}; {saver} & wait; sleep 1.5",
        "a trap that does not forward": f"trap : {name}; {saver}; exit",
        "a Python that waits for it": f"exec {_wrapper(f'subprocess.call({SAVER!r})')}",
        "a Python that calls a shell": f"exec {_wrapper(f'os.system({saver!r})')}",
        "a Python that reads its output": f"exec {_wrapper(_READ_OUTPUT)}",
    }
    if name != "TERM":
        cases = {title: script for title, script in cases.items() if not title.startswith(("out of", "a Python"))}
    return [pytest.param(script, id=title) for title, script in cases.items()]
