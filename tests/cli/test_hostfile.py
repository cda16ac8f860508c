import json

import pytest

import rdzv
from tests.support.processes import BIN
from tests.support.waiting import on_each, parked, wait_until


def joined(*places):
    def join(rank):
        host, slots = places[rank]
        return rdzv.join("job", size=len(places), rank=rank, host=host, slots=slots, address=f"10.0.0.{len(host)}")

    return on_each(range(len(places)), join)


def hostfile(processes, *arguments, **options):
    return processes.start(BIN / "rdzv", "hostfile", *arguments, **options)


def test_it_waits_for_the_job_and_lists_each_host_once_in_the_order_of_ranks(server, processes):
    early = hostfile(processes, "job")
    wait_until(lambda: parked(server))
    groups = joined(("node-b", 4), ("a", 1), ("node-b", 2))
    assert early.succeeds() == "node-b slots=6\na slots=1\n"
    mpich = hostfile(processes, "--format=MPICH", "--slots=8", "--addresses", env={"RDZV_JOB": "job"})
    assert mpich.succeeds() == "10.0.0.6:8\n10.0.0.1:8\n"
    assert json.loads(hostfile(processes, "job", "--json").succeeds())[1] == {"host": "a", "slots": 1}
    on_each(groups, rdzv.Group.close)


@pytest.mark.parametrize("host", ["-oProxyCommand=x", "a slots=99"])
def test_a_name_that_mpirun_would_misread_is_refused(server, processes, host):
    (group,) = joined((host, 1))
    with group:
        refused = hostfile(processes, "job")
        assert (refused.wait(), refused.stdout) == (1, "")
        assert "try --addresses" in refused.stderr


def test_a_job_that_never_forms_is_a_timeout_and_no_name_a_usage_error(server, processes):
    late = hostfile(processes, "job", "--timeout=0.5")
    assert late.wait() == 3
    assert late.stderr == "rdzv: timed out after 0.5 s waiting for job 'job' to have a live generation\n"
    assert hostfile(processes).wait() == 2
