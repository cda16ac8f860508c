"""Steps, as the probe counts them in scripts that know nothing of it."""

import json
import re
import textwrap

import pytest

from tests.support import hangs
from tests.support.processes import BIN, python

TRAINING = """
import os, sys, time, torch
weight = torch.nn.Parameter(torch.ones(2))
def train(optimizer, steps):
    for _ in range(steps):
        weight.grad = torch.ones(2)
        optimizer.step()
is_first = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
"""


def run(processes, source, *options):
    agent = processes.agent("--job=job", *options, worker=python(TRAINING + textwrap.dedent(source)))
    agent.succeeds()
    job = hangs.status()
    return agent, job, [(each["first_step"], each["last_step"]) for each in reversed(job["generations"])]


@pytest.mark.parametrize("options", [(), ("--warm",)], ids=["cold", "warm"])
@pytest.mark.long
@pytest.mark.cases(long=["warm"])
def test_a_script_that_resumes_has_its_redone_steps_counted(server, processes, options):
    source = """
        optimizer = torch.optim.AdamW([weight])
        if is_first:
            train(optimizer, 30)
            torch.save(optimizer.state_dict(), "saved")
            train(optimizer, 12)
            raise ValueError
        optimizer.load_state_dict(torch.load("saved"))
        train(optimizer, 20)
    """
    agent, job, spans = run(processes, source, *options)
    assert (spans, job["step"], job["steps_redone"]) == ([(1, 42), (31, 50)], 50, 12)
    assert (job["lost"]["start_up"] > 0, 0 <= job["useful_share"] < 1, "resume" in agent.stderr) == (True, True, False)
    text = processes.start(BIN / "rdzv", "status", "job").succeeds()
    assert re.search(r"\nstep 50 at .* s a step\n.* lost, with 1 failure; [\d.]+% of the time was useful\n", text)
    assert ", steps 31 to 50\n" in text


@pytest.mark.long
def test_every_agent_says_that_a_script_does_not_resume(server, processes):
    source = """
        import torch.distributed as dist
        dist.init_process_group("gloo")
        train(torch.optim.Adam([weight]), 25)
        dist.barrier()
        while not (is_first and dist.get_rank() or os.path.exists("finish")):
            time.sleep(0.05)
        dist.destroy_process_group()
        sys.exit(is_first)
    """
    worker = python(TRAINING + textwrap.dedent(source))
    agents = [processes.agent("--job=job", "--nnodes=2", worker=worker) for _ in range(2)]
    for agent in agents:
        agent.expect("generation 2 began at step 1, though the job had reached step 25: the script probably", "stderr")
    (processes.folder / "finish").touch()
    assert ([agent.wait() for agent in agents], hangs.status()["steps_redone"]) == ([0, 0], 25)


def test_the_step_of_should_stop_is_used_and_outlives_a_kill(server, processes):
    worker = python("""
        import os, time, rdzv
        group, is_first = rdzv.join(), os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"
        for step in range(100, 106) if is_first else range(104, 110):
            group.should_stop(step)
            time.sleep(0.11)
        while is_first and not os.path.exists("kill"):
            time.sleep(0.01)
        os.kill(os.getpid(), 9) if is_first else group.close()
    """)
    agent = processes.agent("--job=job", "--hang-warning=3", worker=worker)
    hangs.watch_status(lambda job: job["step"] == 105 and job["step_seconds"] > 0.1)
    (processes.folder / "kill").touch()
    agent.succeeds()
    job = json.loads(processes.start(BIN / "rdzv", "status", "job", "--json").succeeds())
    assert (job["step"], job["steps_redone"], job["generations"][1]["last_step"]) == (109, 2, 105)


@pytest.mark.parametrize(
    ("source", "span"),
    [
        ("train(torch.optim.SGD([weight], 0.1), 7)", (1, 7)),
        (
            "a, b = (torch.optim.Adam([weight]) for _ in 'ab')\n[(train(a, 1), train(b, 3)) for _ in 'abc']",
            (1, 9),
        ),
        ("train(torch.optim.AdamW([weight], fused=True), 2500)", (1, 2500)),
        (
            """
            optimizer = torch.optim.Adam([weight])
            train(optimizer, 3)  # to warm up
            state = optimizer.state_dict()
            state["state"][0]["step"] = torch.tensor(500.0)
            optimizer.load_state_dict(state)
            train(optimizer, 5)
            """,
            (501, 505),
        ),
        (
            """
            from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
            optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters(), 0.1, momentum=0.9)
            get_optimizer_state_dict(model, optimizer)
            train(optimizer, 4)
            """,
            (1, 4),
        ),
        (
            """
            class Odd(torch.optim.Optimizer):
                def step(self): self.state[weight] = "no mapping"
            train(Odd([weight], {}), 3)
            """,
            (1, 3),
        ),
        (
            """
            class Clipped(torch.optim.SGD):
                def step(self): super().step()
            torch.optim.SGD([weight], 0.1), train(Clipped([weight], 0.1), 5)
            """,
            (1, 5),
        ),
        (
            """
            (seldom := torch.nn.Parameter(torch.ones(1))).grad = torch.ones(1)
            plain, old, new = torch.optim.SGD([weight], 0.1), *(torch.optim.Adam([seldom, weight]) for _ in "ab")
            old.step.__wrapped__(old)
            seldom.grad, weight.grad = None, torch.ones(2)
            [old.step.__wrapped__(old) for _ in range(20)]
            new.load_state_dict(old.state_dict())
            [(train(plain, 1), train(new, 1)) for _ in range(5)]
            """,
            (21, 25),
        ),
        (
            """
            import gc, weakref
            train(optimizer := torch.optim.Adam([weight]), 2)
            kept = weakref.ref(optimizer.state[weight]["exp_avg"])
            del optimizer
            gc.collect()
            assert kept() is None
            """,
            (1, 2),
        ),
    ],
    ids=[
        *("SGD", "two optimizers", "fused", "a late load", "a checkpoint's empty step", "an odd state", "a subclass"),
        *("a seldom used parameter beside SGD", "a freed one"),
    ],
)
@pytest.mark.cases(quick=1, long=["two optimizers", "a late load"])
def test_the_steps_of(server, processes, source, span):
    assert run(processes, source, "--max-restarts=0")[2] == [span]


@pytest.mark.long
def test_a_compiled_step_is_counted_and_never_compiled_again(server, processes):
    source = """
        optimizer, graphs = torch.optim.Adam([weight]), []
        optimizer.step = torch.compile(optimizer.step, backend=lambda graph, _: graphs.append(graph) or graph)
        train(optimizer, 3)
        with torch._dynamo.config.patch(error_on_recompile=True):
            for _ in range(10):
                train(optimizer, 3)
                time.sleep(0.1)
        class Plain(torch.optim.Optimizer):
            def step(self): weight.data.sub_(weight.grad)
        torch.compile(Plain([weight], {}).step, fullgraph=True, backend="eager")()
        print(len(graphs))
    """
    agent, _, spans = run(processes, source, "--max-restarts=0")
    without = processes.agent("--job=plain", "--no-probe", worker=python(TRAINING + textwrap.dedent(source)))
    assert (spans, agent.stdout) == ([(1, 33)], without.succeeds())
