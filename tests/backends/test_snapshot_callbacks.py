"""The trainers' callbacks resume at the right batch, and end with the weights of an undisturbed run."""

import pytest

from tests.backends.test_frameworks import no_hub_and_no_saved_settings  # noqa: F401
from tests.support.manual import shown
from tests.support.processes import BIN, ROOT
from tests.support.snapshots import Gang

pytestmark = pytest.mark.timeout(900)
on_both = pytest.mark.parametrize("framework", ["Trainer", "Lightning"])

SCRIPT, STEPS_AN_EPOCH = ROOT / "tests/backends/snapshot_trainers.py", 6


def on_one_host(processes, framework, *extras, job="job"):
    return Gang(processes, 1, framework, 0, *extras, script=SCRIPT, flags=["--nproc-per-node=2"], job=job).add()


@pytest.mark.parametrize("seed", [0, *(pytest.param(each, marks=pytest.mark.wide) for each in (1, 2))])
@on_both
def test_seeded_kills_of_a_worker_and_a_host(server, processes, framework, seed):
    gang = Gang(processes, 2, framework, 0.1, script=SCRIPT).add(2)
    worker, host = gang.suffer(seed, ["worker", "host"], 2, 0.8)
    assert (0 <= worker <= 1, 0 <= host <= 2) == (True, True), (worker, host)
    assert gang.ending(2) == on_one_host(processes, framework, job="other").ending(2)


@pytest.mark.wide
@on_both
def test_failures_at_an_epochs_first_second_and_last_step_and_beside_checkpoints(server, processes, framework):
    steps = [STEPS_AN_EPOCH + 1, 2 * STEPS_AN_EPOCH, 3 * STEPS_AN_EPOCH + 2, 21, 25]
    for generation, step in enumerate(steps, 1):
        (processes.folder / f"fail-{generation}-{step}").touch()
    found = (gang := on_one_host(processes, framework, "checkpoints")).ending(2)
    assert [gang.restored(generation, 2) + 1 for generation in range(2, len(steps) + 2)] == steps
    assert gang.log.count("resume from the snapshot") == len(steps)
    for each in processes.folder.glob("fail-*"):
        each.unlink()
    assert found == on_one_host(processes, framework, job="other").ending(2)


@pytest.mark.wide
@on_both
def test_a_newer_checkpoint_wins_and_a_planned_stop_loses_no_step(server, processes, framework):
    (processes.folder / "fail-1-10").touch()
    gang = Gang(
        processes, 1, framework, 0.1, "checkpoints", "seldom", script=SCRIPT, flags=["--nproc-per-node=2"]
    ).add()
    assert gang.restored(2, 2) == 8
    assert gang.has_said("that of step 1 is older than the checkpoint, of step 8")
    gang.wait_for("did step 12", 2)
    processes.start(BIN / "rdzv", "restart", "job").succeeds()
    assert f"the workers stopped at step {gang.restored(3, 2)}\n" in gang.log
    gang.ending(2)


def test_the_manuals_line_for_the_trainer_is_the_one_that_is_tested():
    first, _, last = shown("snapshots.md", "add_callback").text.splitlines()
    assert first in SCRIPT.read_text()
    assert f"{last[:-2]}, every=" in SCRIPT.read_text()
