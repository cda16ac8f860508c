import signal

import pytest

from tests.support.processes import ROOT
from tests.support.programs import import_error, members

START = """
import jax
from jax.experimental.multihost_utils import process_allgather
from rdzv.handoff.jax import initialize
initialize(group, failure_grace=0.5)
"""


@pytest.fixture(autouse=True)
def on_cpus(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")


def test_two_processes_sum(processes):
    agent = processes.agent("--nproc-per-node=2", "--max-restarts=0", worker=[ROOT / "examples/jax_psum.py"])
    lines = sorted(line for line in agent.succeeds().splitlines() if "the sum" in line)
    assert lines == [f"[{rank}] process {rank} of 2: the sum is 3" for rank in range(2)]


def test_a_frozen_peer_ends_the_process_with_the_cause(server, processes):
    source = START + "print('gathered', process_allgather(group.rank).tolist())\nwhile True: process_allgather(1)"
    first, second = members(processes, 2, source, env={"RDZV_TTL": 5})
    for each in (first, second):
        each.expect(r"gathered \[0, 1\]")
    second.signal(signal.SIGSTOP)
    assert first.wait() == 1
    first.expect(r"as JAX cannot go on: .* rank 1 \('m1' on .*\) died", "stderr")


def test_sigterm_still_stops_the_process(server, processes):
    (alone,) = members(processes, 1, START + "print('started')\ninput()")
    alone.expect("started")
    alone.signal(signal.SIGTERM)
    assert alone.wait() == -signal.SIGTERM


def test_it_starts_once_and_is_shut_down_with_the_group(server, processes):
    source = (
        START
        + """
try:
    initialize(group)
except RuntimeError as error:
    print(error)
group.close()
print(jax.distributed.is_initialized())
"""
    )
    (alone,) = members(processes, 1, source)
    assert alone.succeeds().endswith(
        "JAX starts only once in a process: to go on after a failure, use rdzv run\nFalse\n"
    )


def test_without_jax_the_error_says_what_to_install(processes):
    assert "[jax] extra" in import_error(processes, "rdzv.handoff.jax", "jax")
