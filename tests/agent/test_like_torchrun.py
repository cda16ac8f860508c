"""A worker's streams, terminal, signals and leftovers, and a job's files and outcome, under both launchers.

Each test observes one launch of each, and the two must agree. test_torchrun_lines.py does that for flags and variables.
"""

import fcntl
import json
import os
import pty
import re
import signal
import struct
import termios
import textwrap
import time
from contextlib import suppress

import pytest

from tests.support.processes import BIN, Processes
from tests.support.service import unassignable_port
from tests.support.waiting import in_background, on_each, wait_until

pytestmark = pytest.mark.needs_torch("2.10")

LAUNCHERS = {"torchrun": f"{BIN}/torchrun", "rdzv": f"{BIN}/rdzv run"}
long = pytest.mark.long


class Launch:
    def __init__(self, processes, launcher):
        self._processes, self._launcher, self.folder = processes, launcher, processes.folder

    def start(self, line, **options):
        """A shell line in which LAUNCH stands for the launcher."""
        env = {"PYTHONUNBUFFERED": "", "PATH": f"{BIN}:{os.environ['PATH']}"}
        return self._processes.start("bash", "-c", line.replace("LAUNCH", self._launcher), env=env, **options)

    def read(self, name):
        return wait_until(lambda: (self.folder / name).exists() and (self.folder / name).read_bytes())

    def write(self, name, text=""):
        (self.folder / name).parent.mkdir(exist_ok=True)
        (self.folder / name).write_text(textwrap.dedent(text))


@pytest.fixture
def on_both(tmp_path, monkeypatch):
    """Returns what `observe` has seen, which must be the same."""
    monkeypatch.delenv("PYTHONPATH", raising=False)

    def on_both(script, observe):
        def under(name):
            (tmp_path / name).mkdir()
            with Processes(tmp_path / name) as processes:
                (launch := Launch(processes, LAUNCHERS[name])).write("train.py", script)
                return observe(launch)

        theirs, ours = on_each(LAUNCHERS, under)
        assert ours == theirs
        return ours

    return on_both


def test_its_bytes_arrive_as_they_are_and_a_file_stays_a_file(on_both):
    script = r"""
        import os, sys, zipfile
        os.write(2, b"<" + bytes(range(256)) * 999 + b"\r\n>")
        with zipfile.ZipFile(sys.stdout.buffer, "w") as archive:  # It seeks, where it can.
            archive.writestr(zipfile.ZipInfo("stdin"), sys.stdin.buffer.read())
        os.fsync(1)
    """

    def observe(launch):
        launch.start(r"printf 'a\0b' | LAUNCH train.py >out 2>err").succeeds()
        return launch.read("out"), b"<" + bytes(range(256)) * 999 + b"\r\n>" in launch.read("err")

    out, has_stderr = on_both(script, observe)
    assert (b"a\0b" in out, has_stderr) == (True, True)


@long
def test_ranks_that_print_in_turn_keep_their_order_and_so_do_a_workers_two_streams(on_both):
    script = """
        import os, sys, torch.distributed as dist
        dist.init_process_group("gloo")
        for turn in range(400):
            if turn % dist.get_world_size() == dist.get_rank():
                os.write(1 + (turn % 3 == 0 and sys.argv[1] == "both"), f"turn {turn}\\n".encode())
            dist.barrier()
    """

    def observe(launch):
        launch.start("LAUNCH --nproc-per-node 2 train.py stdout >apart").succeeds()
        launch.start("LAUNCH train.py both >together 2>&1").succeeds()
        return [list(map(int, re.findall(rb"turn (\d+)", launch.read(name)))) for name in ("apart", "together")]

    assert on_both(script, observe) == [list(range(400))] * 2


@long
@pytest.mark.parametrize("redirection", ["", "2>&1"])
def test_a_reader_that_goes_away_ends_the_job(on_both, redirection):
    def observe(launch):
        return launch.start(f"LAUNCH train.py {redirection} | head -n 99 >/dev/null; exit $PIPESTATUS").wait() != 0

    assert on_both("while True: print('step')", observe)


def test_it_has_the_terminal_with_its_size_and_its_keyboard(on_both):
    script = """
        import json, os, time
        if os.environ["RANK"] == "0":
            facts = [[os.isatty(each), *os.get_terminal_size(each)] for each in range(3)]
            facts.append(input("Pick one: "))
            while os.get_terminal_size(2).columns != 50:
                time.sleep(0.01)
            print("<one\\ntwo>")
            json.dump(facts, open("facts", "w"))
    """

    def observe(launch):
        (keyboard, terminal), shown = pty.openpty(), bytearray()

        def resize(columns):
            fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 33, columns, 0, 0))

        def watch():
            with suppress(OSError):
                while data := os.read(keyboard, 4096):
                    shown.extend(data)

        resize(111)
        watching, name = in_background(watch), os.ttyname(terminal)
        job = launch.start(f"exec LAUNCH --nproc-per-node 2 train.py <{name} >{name} 2>&1")
        wait_until(lambda: b"Pick one: " in shown)
        os.write(keyboard, b"3\n")
        resize(50)
        job.succeeds()
        os.close(terminal)
        watching.result(60)
        os.close(keyboard)
        return json.loads(launch.read("facts")), b"<one\r\ntwo>" in shown

    assert on_both(script, observe) == ([*[[True, 111, 33]] * 3, "3"], True)


@long
@pytest.mark.parametrize("command", ["train.py", "--no-python sh run.sh"])
def test_its_process_is_set_up_alike_and_imports_the_same(on_both, command):
    script = """
        import colorsys, json, os, resource, signal, sys, threading
        facts = dict(
            path=[each.replace(os.getcwd(), ".") for each in sys.path], flags=str(sys.flags), argv=sys.argv,
            variables=[os.environ.get(each) for each in ("PYTHONPATH", "PYTHONUNBUFFERED")],
            copy=getattr(colorsys, "COPY", None), buffering=sys.stdout.write_through,
            limit=resource.getrlimit(resource.RLIMIT_NOFILE), umask=os.umask(0), nice=os.nice(0),
            leads=[os.getsid(0) == os.getpid(), os.getpgrp() == os.getpid()], threads=threading.active_count(),
            handlers=[str(signal.getsignal(each))[:40] for each in range(1, 32)],
            mask=list(signal.pthread_sigmask(0, [])), has_extra_descriptor=os.path.exists("/proc/self/fd/77"),
        )
        json.dump(facts, open("facts", "w"))
    """

    def observe(launch):
        launch.write("run.sh", "PYTHONPATH=${PYTHONPATH:-src} python train.py")
        launch.write("src/colorsys.py", "COPY = 'checkout'")
        setting = "export PYTHONFAULTHANDLER=1; ulimit -Sn 500; umask 027; trap '' USR1"
        launch.start(f"{setting}; nice -n 3 LAUNCH {command} 77</dev/null").succeeds()
        return json.loads(launch.read("facts"))

    assert on_both(script, observe)["copy"] == (None if command == "train.py" else "checkout")


@pytest.mark.parametrize(
    ("flags", "file"),
    [(">log 2>&1", "log"), pytest.param("--log-dir . --tee 3", "*/attempt_0/0/stderr.log", marks=long)],
    ids=["the console", "a log file"],
)
def test_what_it_leaves_running_after_success_finishes_and_can_still_write(on_both, flags, file):
    script = """
        import subprocess
        subprocess.Popen(["sh", "-ec", "until [ -e go ]; do sleep 0.01; done; echo uploaded >&2; echo model >bucket"])
    """

    def observe(launch):
        try:
            launch.start(f"LAUNCH {flags} train.py").succeeds()
        finally:
            launch.write("go")
        wait_until(lambda: b"uploaded" in next(launch.folder.glob(file)).read_bytes())
        return launch.read("bucket")

    assert on_both(script, observe) == b"model\n"


def test_a_killed_worker_leaves_its_checkpoint(on_both):
    script = """
        import os
        for step in range(1, 10):
            if step == 9 or (step == 2 and os.path.exists("was killed")):
                open("was killed", "w").close()
                os.kill(os.getpid(), 9)
            with open("checkpoint", "w") as file:
                file.write(str(step))
    """
    assert on_both(script, lambda launch: (launch.start("LAUNCH train.py").wait(), launch.read("checkpoint"))) == (
        1,
        b"8",
    )


SAVES_WHEN_SIGNALLED = """
    import os, signal, sys, time
    def save(number, _):
        print(signal.Signals(number).name, file=open("saved", "w"))
        sys.exit()
    for name in "SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT":
        signal.signal(signal.Signals[name], save)
    print(os.getppid(), file=open("up", "w"), flush=True)
    time.sleep(600)
"""


@long
@pytest.mark.parametrize("target", ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "its parent"])
def test_it_gets_the_launchers_signal(on_both, target):
    number = signal.Signals.__members__.get(target, signal.SIGTERM)

    def observe(launch):
        job = launch.start("exec LAUNCH train.py")
        parent = int(launch.read("up"))
        os.kill(parent if target == "its parent" else job.pid, number)
        return job.wait() != 0, launch.read("saved").strip()

    assert on_both(SAVES_WHEN_SIGNALLED, observe) == (True, number.name.encode())


@long
@pytest.mark.parametrize("leaver", [0, 1])
def test_a_host_that_is_stopped_ends_the_job_and_nothing_starts_over(on_both, leaver):
    script = """
        import os, time, torch.distributed as dist
        dist.init_process_group("gloo")
        print("start", file=open("starts" + os.environ["RANK"], "a"), flush=True)
        while True:
            dist.barrier()
            time.sleep(0.02)
    """

    def observe(launch):
        line = f"exec LAUNCH --nnodes 2 --master-port {unassignable_port()} --node-rank {{}} train.py"
        hosts = [launch.start(line.format(rank)) for rank in range(2)]
        launch.read("starts0"), launch.read("starts1")
        hosts[leaver].signal(signal.SIGTERM)
        return hosts[1 - leaver].wait(), launch.read("starts0"), launch.read("starts1")

    assert on_both(script, observe) == (1, b"start\n", b"start\n")


@long
def test_a_second_term_cuts_no_save_short_nor_the_upload_that_it_starts(on_both):
    script = """
        import os, signal, subprocess, sys, time
        def save(*_):
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            print("saving", file=open("saving", "w"), flush=True)
            while not os.path.exists("go"):
                time.sleep(0.01)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            subprocess.Popen("sleep 1; echo uploaded >uploaded", shell=True, start_new_session=True)
            sys.exit()
        signal.signal(signal.SIGTERM, save)
        print("up", file=open("up", "w"), flush=True)
        time.sleep(600)
    """

    def observe(launch):
        job = launch.start("exec LAUNCH train.py")
        launch.read("up")
        job.signal(signal.SIGTERM)
        launch.read("saving")
        time.sleep(2.1)  # so that it cannot pass for a duplicate
        job.signal(signal.SIGTERM)
        wait_until(lambda: "SIGTERM again" in job.stderr or job.stderr.count("closing signal SIGTERM") == 2)
        launch.write("go")
        return launch.read("uploaded")

    assert on_both(script, observe) == b"uploaded\n"


@long
def test_curses_gets_its_keys_and_leaves_the_terminal_as_it_was(on_both):
    script = """
        import curses
        def ask(screen):
            screen.addstr("Press a key")
            return screen.getch()
        print(curses.wrapper(ask), file=open("key", "w"))
    """

    def observe(launch):
        keyboard, terminal = pty.openpty()
        before, name = termios.tcgetattr(terminal), os.ttyname(terminal)
        job = launch.start(f"TERM=xterm exec LAUNCH train.py <{name} >{name} 2>&1")
        wait_until(lambda: not termios.tcgetattr(terminal)[3] & termios.ICANON)
        os.write(keyboard, b"q")
        job.succeeds()
        after = termios.tcgetattr(terminal)
        os.close(terminal)
        os.close(keyboard)
        return launch.read("key"), after == before

    assert on_both(script, observe) == (b"113\n", True)


@long
def test_two_dashes_just_after_the_script_are_the_launchers(on_both):
    def observe(launch):
        return launch.start("LAUNCH train.py -- --lr -- x").succeeds()

    assert on_both("import sys; print(sys.argv[1:])", observe) == "['--lr', '--', 'x']\n"
