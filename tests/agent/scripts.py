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
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    print("ready", os.getpid(), helper.pid)
    while not got:
        time.sleep(0.01)
    time.sleep(0.7)  # A signal that should not come gets the time to.
    print("saved after", *got, "with its helper" if helper.poll() is None else "alone")
    if got == ["SIGUSR1"]:  # Nobody is ending the worker, and tee would wait for the helper.
        helper.kill()
""")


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
    }
    if name != "TERM":
        del cases["out of a pipe"]
    return [pytest.param(script, id=title) for title, script in cases.items()]
