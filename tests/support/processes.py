"""Child processes that a test starts, and that end with it."""

import os
import re
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.leaks import end_clients_of
from tests.support.waiting import PATIENCE, wait_until

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


def is_gone(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def freeze(process):
    """SIGSTOP reaches one thread, and the others run on until that one has had its turn."""

    def is_still(thread):
        return is_gone(thread) or thread.status() not in (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING)

    def is_frozen():
        with suppress(psutil.NoSuchProcess):
            return all(is_still(psutil.Process(thread.id)) for thread in process.threads())
        return is_gone(process)

    process.suspend()
    wait_until(is_frozen)


def python(source):
    return [sys.executable, "-c", textwrap.dedent(source)]


class Child:
    port = None  # of a server

    def __init__(self, command, stem, env, **options):
        self._stdout, self._stderr = stem.with_suffix(".out"), stem.with_suffix(".err")
        environment = os.environ | {"PYTHONUNBUFFERED": "1"} | {k: str(v) for k, v in (env or {}).items()}
        with self._stdout.open("wb") as stdout, self._stderr.open("wb") as stderr:
            self.process = subprocess.Popen(
                [str(part) for part in command],
                env=environment,
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                **options,
            )
        self.pid = self.process.pid

    @property
    def stdout(self):
        text = self._stdout.read_text(errors="replace")
        return re.sub(r"(\[\d+\] )?\[Gloo\] Rank \d+ is connected to .*\n", "", text)  # Some gloo builds print this.

    @property
    def stderr(self):
        """Without the time in an agent's lines."""
        return re.sub(r"(?<=rdzv: )\d{4}-\d\d-\d\d \d\d:\d\d:\d\d ", "", self.raw_stderr)

    @property
    def raw_stderr(self):
        return self._stderr.read_text(errors="replace")

    def expect(self, pattern, stream="stdout", patience=PATIENCE):
        def look():
            exited = self.process.poll() is not None
            match = re.search(pattern, getattr(self, stream), re.MULTILINE)
            assert match or not exited, f"it exited without {pattern!r}:\n{self.stdout}\n{self.stderr}"
            return match

        return wait_until(look, patience)

    def tree(self):
        """This process and its descendants."""
        return [psutil.Process(self.pid), *psutil.Process(self.pid).children(recursive=True)]

    def signal_tree(self, number):
        """What befalls a whole machine. Nobody gets to react to another's death."""
        tree = self.tree()
        for process in tree:
            with suppress(psutil.NoSuchProcess):
                freeze(process)
        for process in tree:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def tell(self, line=""):
        self.process.stdin.write(f"{line}\n".encode())
        self.process.stdin.flush()

    def signal(self, number):
        if number == signal.SIGSTOP:
            freeze(psutil.Process(self.pid))
        else:
            self.process.send_signal(number)

    def wait(self, patience=PATIENCE):
        with suppress(subprocess.TimeoutExpired):
            return self.process.wait(patience)
        raise AssertionError(f"it still runs after {patience} s:\n{self.stdout}\n{self.stderr}")

    def succeeds(self, patience=PATIENCE):
        assert self.wait(patience) == 0, f"{self.stdout}\n{self.stderr}"
        return self.stdout

    def end(self):
        if self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                self.signal_tree(signal.SIGKILL)
            self.process.wait()
        with suppress(BrokenPipeError):
            self.process.stdin.close()


class Processes:
    def __init__(self, folder):
        self.folder = folder
        self._children = []

    def __enter__(self):
        return self

    def __exit__(self, *exc_info):
        for child in self._children:
            child.end()
            end_clients_of(child.port)

    def start(self, *command, env=None, **options):
        options.setdefault("cwd", self.folder)
        child = Child(command, self.folder / f"child{len(self._children)}", env, **options)
        self._children.append(child)
        return child

    def python(self, source, *arguments, **options):
        return self.start(*python(source), *arguments, **options)

    def agent(self, *options, worker, **settings):
        """As most tests want it: it restarts, and each line tells its rank. A later flag outranks an earlier one."""
        return self.plain_agent("--prefix", "--max-restarts=3", *options, worker=worker, **settings)

    def plain_agent(self, *options, worker, before=(), **settings):
        """`rdzv run` with `worker`: a list is the command, and a string is a shell script."""
        command = ["sh", "-c", worker] if isinstance(worker, str) else worker
        command = [str(each).replace("$$", "$$$$") for each in command]  # A launcher reads two as one.
        return self.start(*before, BIN / "rdzv", "run", *options, "--", *command, **settings)

    def server(self, *arguments, command=(BIN / "rdzv-server",), port=0, **options):
        child = self.start(*command, "--port", port, *arguments, **options)
        child.endpoint = child.expect(r"^listening on (\S+)\n")[1]
        child.port = int(child.endpoint.rpartition(":")[2])
        return child
