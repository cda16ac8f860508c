"""Hangs on PyTorch's NCCL backends, by each way in which a program communicates. One gang runs several in turn."""

import os
import re
import sys
from pathlib import Path

import pytest

from tests.support import hangs
from tests.support.hangs import hang, release, suspects, waiting, watch_status
from tests.support.programs import need_stand_in
from tests.support.versions import torch_is_before

pytestmark = pytest.mark.gpu

WORKER = Path(__file__).with_name("patterns.py")
HELD = [(2, "node", hangs.place("held", "hold", WORKER))]
OPERATIONS = "plain after_a_batch batch chain_of_sends coalesced receive_posted_ahead functional_collective all_to_all"
WAYS_TO_WAIT = "a_waiter_saves a_waiter_holds_the_gil first_use_of_a_group gather barrier polling another_thread"
TRAINING = "through_gloo_and_a_subgroup replayed_graph ddp fsdp2 tensor_parallel pipeline"
HEALTHY = "healthy_evaluation healthy_sends healthy_replays healthy_pause healthy_long_kernel healthy_far_ahead"
BLOCKING = {"TORCH_NCCL_BLOCKING_WAIT": 1}
wide = pytest.mark.wide


@pytest.fixture
def start(server, processes, nccl):
    def start(patterns, *options, backend="nccl", **variables):
        if backend == "nccl-lazy" and torch_is_before("2.15"):
            pytest.skip("it needs a newer PyTorch")
        os.mkfifo(processes.folder / "release")
        options = "--job=job", "--nproc-per-node=3", "--host=node", "--max-restarts=0", *options
        return processes.agent(*options, worker=[sys.executable, WORKER, backend, *patterns.split()], env=variables)

    return start


def case(patterns, name, *marks, **options):
    return pytest.param(patterns, options, id=name, marks=marks)


@pytest.mark.parametrize(
    ("patterns", "options"),
    [
        case(OPERATIONS, "operations"),
        case(WAYS_TO_WAIT, "ways to wait"),
        case(TRAINING, "training"),
        case("plain after_a_batch batch receive_posted_ahead", "blocking waits", **BLOCKING),
        case("plain after_a_batch", "nccl-lazy", backend="nccl-lazy"),
        case(f"{OPERATIONS} {TRAINING}".replace("replayed_graph", ""), "more on nccl-lazy", wide, backend="nccl-lazy"),
        case(OPERATIONS, "beside gloo", wide, backend="cpu:gloo,cuda:nccl"),
    ],
)
def test_the_rank_that_stops_is_named_and_no_other(start, processes, patterns, options):
    agent = start(patterns, "--hang-warning=1", **options)
    for pattern in patterns.split():
        agent.expect(f"holding in {pattern}\n", patience=hangs.PATIENCE)
        print(pattern, hang(lambda found: suspects(found) == HELD)["waiting"])
        release(processes)
        watch_status(lambda job: not job["hang"] or suspects(job["hang"]) != HELD or agent.stdout.endswith("done\n"))
    agent.succeeds()
    assert "wait for each other" not in agent.stderr
    assert "cannot read" not in agent.stderr


@pytest.mark.parametrize(
    ("patterns", "options"),
    [
        case(HEALTHY, "by default"),
        case("healthy_sends healthy_evaluation", "blocking waits", wide, **BLOCKING),
        case(HEALTHY, "nccl-lazy", wide, backend="nccl-lazy"),
    ],
)
def test_a_healthy_job_is_not_called_hung_and_a_straggler_is_slow(start, server, processes, patterns, options):
    agent = start(f"straggler {patterns}", "--hang-warning=2", **options)
    (slow,) = watch_status(lambda job: job["slow"])
    assert slow["rank"] == 2
    watch_status(lambda job: [(each["rank"], each["share"] > 0.5) for each in job["slow"]] == [(2, True)])
    (processes.folder / "straggler").touch()
    for pattern in patterns.split():
        agent.expect(f"healthy in {pattern}\n")
        print(pattern)
        watch_status(lambda job: job["hang"] is None)
        hangs.stays_healthy(server, seconds=4)
        (processes.folder / pattern).touch()
    agent.succeeds()


@pytest.mark.parametrize(
    ("pattern", "verdict", "waits"),
    [
        ("opposite_orders", "deadlock", [[[2, 2]], [[0, 1]]]),
        ("stuck_network", "unclear", [[[0, 2]]]),
        pytest.param("culprit_holds_the_gil", "unclear", [[[0, 1]]], marks=wide),
    ],
)
def test_where_no_rank_is_sure_to_be_the_cause_none_is_named(start, pattern, verdict, waits):
    start(pattern, "--hang-warning=2")
    hang(lambda found: (found["verdict"], [ranks for ranks, _ in waiting(found)]) == (verdict, waits))


@wide
def test_a_rank_whose_own_gpu_is_stuck_is_named(start):
    start("stuck_gpu", "--hang-warning=2")
    hang(lambda found: [(each["rank"], each["note"]) for each in found["suspects"]] == [(2, "waits for its GPU")])


@pytest.mark.parametrize(
    ("pattern", "variables"),
    [
        pytest.param("plain", {}, marks=wide),
        # With these, `nccl2` lets the waiters run on for two seconds.
        ("plain", {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 2000, "TORCH_NCCL_ASYNC_ERROR_HANDLING": 1}),
        pytest.param("a_waiter_saves", {}, marks=wide),
        pytest.param("batch", {}, marks=wide),
        pytest.param("plain", {"STAND_IN_NOTICES_DEATHS": 1}, marks=wide),
    ],
)
def test_when_the_backend_times_out_first_a_rank_that_waited_is_not_blamed(start, pattern, variables):
    agent = start(pattern, BACKEND_TIMEOUT=5, **{"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 250} | variables)
    assert agent.wait(hangs.PATIENCE) == 1
    (hung,) = hangs.status()["generations"]
    assert (hung["cause"]["kind"], hung["hang"] and suspects(hung["hang"])) == ("hung", HELD), agent.stderr


def test_no_look_touches_cuda_during_a_capture(start):
    need_stand_in()
    agent = start("healthy_capture", "--hang-warning=1")
    agent.succeeds()


def test_on_rocm_no_recorder_is_read_and_sends_still_count(start, server, processes):
    need_stand_in()
    if not torch_is_before("2.15"):
        pytest.skip("only the older backend's recorder asks RCCL")
    agent = start("healthy_sends plain", "--hang-warning=2", AS_ON_ROCM=1)
    agent.expect("healthy in healthy_sends")
    watch_status(lambda job: job["hang"] is None)
    hangs.stays_healthy(server, seconds=4)
    (processes.folder / "healthy_sends").touch()
    hang(lambda found: suspects(found) == HELD)


def test_a_backend_whose_recorder_has_changed_is_named_once_and_its_job_is_not_ended(start, processes):
    agent = start("plain", "--hang-warning=1", "--hang-timeout=2", WITH_ANOTHER_RECORDER=1)
    hang(lambda found: suspects(found) == HELD and found["seconds"] > 4)
    release(processes)
    agent.succeeds()
    assert len(re.findall("the probe cannot read all moves of the backend nccl", agent.stderr)) == 1
