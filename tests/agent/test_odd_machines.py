"""Machines and shells that are set up in unusual ways."""

import os
import signal
import socket
import sys

import pytest

import rendezvous
from tests.support.processes import python


def test_python_runs_the_command_as_a_module(processes):
    assert processes.start(sys.executable, "-m", "rdzv", "run", "echo", "trained").succeeds() == "trained\n"
    assert processes.start(sys.executable, "-m", "rdzv", "--help").succeeds().startswith("Usage: rdzv ")


@pytest.mark.parametrize("name", ["INT", "QUIT", "HUP", "USR1"])
def test_a_signal_that_was_ignored_at_the_start_stays_ignored(processes, name):
    number = signal.Signals[f"SIG{name}"]
    worker = python(f"import signal; print(signal.getsignal({number.value}).name); input(); print('done')")
    agent = processes.plain_agent(worker=worker, before=("sh", "-c", f'trap "" {name}; exec "$@"', "sh"))
    agent.expect("SIG_IGN")
    agent.signal(number)
    agent.tell()
    assert agent.succeeds() == "SIG_IGN\ndone\n"


@pytest.mark.parametrize(
    ("flags", "code", "told"),
    [(["--log-dir=logs"], 1, "exited with code 1: ZeroDivisionError"), ([], 2, "set TMPDIR, or pass --log-dir")],
)
def test_with_no_temporary_folder_the_log_folder_serves(processes, flags, code, told):
    launcher = python("""
        import tempfile
        from rendezvous.cli.main import main
        tempfile._candidate_tempdir_list = lambda: ["/proc"]
        main()
    """)
    agent = processes.start(*launcher, "run", *flags, "--check=true", *python("1 / 0"))
    assert (agent.wait(), told in agent.stderr, "tempfile.py" in agent.stderr) == (code, True, False)


def test_a_name_that_has_one_address_in_two_forms_is_bound_once(monkeypatch):
    look_up = socket.getaddrinfo
    forms = ("127.0.0.1", "::ffff:127.0.0.1")
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda _, *rest, **more: [each for form in forms for each in look_up(form, *rest, **more)],
    )
    with rendezvous.serve(host="localhost") as server:
        assert server.endpoint.startswith("127.0.0.1:")


def test_an_agent_runs_with_all_of_its_streams_closed(processes):
    agent = processes.plain_agent(
        worker="echo out; echo err >&2; touch ran", before=("sh", "-c", 'exec "$@" <&- >&- 2>&-', "sh")
    )
    assert (agent.wait(), os.path.exists(processes.folder / "ran")) == (0, True)
