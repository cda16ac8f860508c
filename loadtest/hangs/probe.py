"""What the probe costs a worker, and how soon a hang of real gloo workers is named."""

from __future__ import annotations

import compileall
import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from loadtest.figures import Figures, at_most, spread, table
from loadtest.hangs.watching import agent_command, wait_for_hang
from loadtest.processes import processes, read_line
from loadtest.server_process import server_process
from rendezvous.agent.watch import probe

_STARTS, _WARNING_SECONDS = 40, 5
# The steps are as short as they can be, and all in Python, so every turn of the probe's thread delays one.
_STEPPING = """
import os, time, timeit, torch, torch.distributed as dist
def early_threads_seconds():
    return sum(int(open(f"/proc/self/task/{each}/schedstat").read().split()[0]) for each in early_threads) / 1e9
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 32))
optimizer, batch = torch.optim.Adam(model.parameters(), 0.01), torch.ones(8, 32)
for steps in (500, 4000):
    began, cpu = time.perf_counter(), early_threads_seconds()
    for _ in range(steps):
        model(batch).mean().backward()
        optimizer.step()
seconds = time.perf_counter() - began
share = (early_threads_seconds() - cpu) / seconds
from torch.optim.optimizer import _global_optimizer_post_hooks as hooks
hook_seconds = sum(timeit.timeit(lambda: hook(optimizer, (), {}), number=10**5) for hook in hooks.values()) / 10**5
os.write(1, b"%f %f %.9f\\n" % (seconds / steps, share, hook_seconds))
time.sleep(60)
"""
_PROBE_THREAD = "import os; early_threads = set(os.listdir('/proc/self/task')) - {str(os.getpid())}"
_HANGING = """
import ctypes, os, signal, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
if dist.get_rank() == 1:
    os.write(1, b"%f\\n" % time.time())
    {}
dist.all_reduce(torch.ones(1))
"""
_HANGS = {
    "asleep": "time.sleep(60)",
    "holding the GIL": "ctypes.PyDLL(None).sleep(60)",
    "stopped": "os.kill(os.getpid(), signal.SIGSTOP)",
}


def benchmark(runs: int) -> Figures:
    with server_process() as server:
        plain, probed = zip(
            *([_steps(server.endpoint, *f) for f in (["--no-probe"], [])] for _ in range(runs)), strict=True
        )
        delays = {name: [_naming_delay(server.endpoint, code) for _ in range(runs)] for name, code in _HANGS.items()}
    starts = _start_milliseconds()
    shares = [100 * (share + hook / seconds) for seconds, share, hook in probed]
    rows = [
        ("A step without the probe, µs", spread([1e6 * seconds for seconds, *_ in plain], 0)),
        ("A step with it, µs", spread([1e6 * seconds for seconds, *_ in probed], 0)),
        ("Its hook in a step, µs", spread([1e6 * hook for *_, hook in probed], 1)),
        ("CPU of its thread and its hook, % of the time", spread(shares)),
        ("What it adds to the start of a Python, ms", spread(starts, 1)),
        *((f"Named after --hang-warning, {name}, s", spread(samples)) for name, samples in delays.items()),
    ]
    verdicts = at_most("the percentage of the time that the probe takes", median(shares), 1)
    verdicts |= at_most("what the probe adds to a start, in ms,", median(starts), 20)
    for name, samples in delays.items():
        verdicts |= at_most(f"the delay in naming a rank that is {name}", max(samples), 3)
    return table(("Two gloo workers", "Result"), rows), verdicts


def _steps(endpoint: str, *options: str) -> list[float]:
    """The seconds of a step, the share of the time in which the probe's thread ran, and the seconds of its hook."""
    _, command = agent_command(
        endpoint, "--nproc-per-node=2", *options, sys.executable, "-c", _PROBE_THREAD + _STEPPING
    )
    with processes(command) as (agent,):
        return list(map(float, read_line(agent).split()[-3:]))


def _naming_delay(endpoint: str, code: str) -> float:
    options = "--nproc-per-node=2", f"--hang-warning={_WARNING_SECONDS}"
    job, command = agent_command(endpoint, *options, sys.executable, "-c", _HANGING.format(code))
    with processes(command) as (agent,):
        began = float(read_line(agent).split()[-1])
        wait_for_hang(endpoint, job, suspect=1)
        return time.time() - began - _WARNING_SECONDS


def _start_milliseconds() -> list[float]:
    compileall.compile_dir(probe.SITE_FOLDER, quiet=1)  # as pip does
    with TemporaryDirectory() as folder:
        variables = probe.variables(Path(folder)) | probe.path_variables(None) | {"RDZV_PROBE_FILE": f"{folder}/exit"}
        return [1000 * (_start_seconds(variables) - _start_seconds({})) for _ in range(_STARTS)]


def _start_seconds(variables: dict[str, str]) -> float:
    began = time.perf_counter()
    subprocess.run([sys.executable, "-c", "pass"], env=os.environ | variables, check=True)
    return time.perf_counter() - began
