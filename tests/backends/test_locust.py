"""Importing locust patches the socket module, so it runs in processes of its own."""

import json

import pytest

from rdzv.host import free_port
from tests.support.manual import shown
from tests.support.processes import BIN, ROOT

LOCUST = (BIN / "locust", "-f", ROOT / "loadtest/locustfile.py")
RUN = ("--headless", "--users=6", "--spawn-rate=100", "--run-time=50s", "--rounds=2", "--json")


def counts(run):
    return {row["name"]: row["num_requests"] for row in json.loads(run.succeeds())}


@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        ("StartUpStorm", {"join": 12, "close": 12}),
        ("SteadyBarriers", {"join": 6, "barrier": 12}),
        ("StoreTraffic", {"set": 12, "get": 12, "add": 12}),
        ("ManySmallJobs", {"join": 12, "all_gather": 12}),
        ("Churn", {"join": 8, "recovery": 10}),
    ],
)
def test_each_scenario_runs_its_rounds_and_ends(server, processes, scenario, expected):
    assert counts(processes.start(*LOCUST, *RUN, scenario)) == expected | {"done": 6}


def test_the_documented_command_passes_its_barriers(server, processes):
    smaller = {"HOST:29400": server.endpoint, "-u 200": "-u 3"}
    command = shown("testing.md", "locust -f").replacing(smaller).adding("--json")
    assert counts(command.start(processes, cwd=ROOT)) == {"join": 3, "barrier": 30, "done": 3}


def test_one_job_may_span_several_workers(server, processes):
    port = free_port()
    master = processes.start(
        *LOCUST,
        *RUN,
        "--master",
        "--master-bind-host=127.0.0.1",
        f"--master-bind-port={port}",
        "--expect-workers=2",
        "Churn",
    )
    for _ in range(2):
        processes.start(*LOCUST, "--worker", "--master-host=127.0.0.1", f"--master-port={port}")
    assert counts(master) == {"join": 8, "recovery": 10, "done": 6}


def test_an_error_fails_the_run(processes):
    run = processes.start(*LOCUST, *RUN, f"--host=127.0.0.1:{free_port()}", "--call-timeout=0.2", "SteadyBarriers")
    assert run.wait() == 1
    assert "refused the connection" in run.stderr
