"""Real trainings under seeded kills end with the weights of an undisturbed run."""

import pytest

from tests.support.snapshots import Gang

pytestmark = pytest.mark.timeout(600)

FAULTS = ("worker", "host", "worker")
SET_UPS = {
    "DDP on three hosts": (3, 1, ["--kind=ddp", "--ballast=8"], []),
    "FSDP2": (2, 1, ["--kind=fsdp2"], []),
    "FSDP2, warm, two ranks a host": (2, 2, ["--kind=fsdp2"], ["--warm"]),
    "DDP that rebuilds its buckets": (3, 1, ["--kind=plain ddp"], []),
}


@pytest.mark.cases(quick=0, long=["FSDP2-0"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", SET_UPS)
def test_a_lost_worker_costs_one_step_and_a_lost_host_two(server, processes, name, seed):
    hosts, slots, arguments, flags = SET_UPS[name]
    arguments, size = [*arguments, "--steps=70", "--every=1"], hosts * slots
    gang = Gang(processes, hosts, *arguments, "--pause=0.03", flags=[*flags, "--nproc-per-node", slots]).add(hosts)
    costs = gang.suffer(seed, FAULTS, size, 0.2)
    assert all(0 <= cost <= (1 if fault == "worker" else 2) for fault, cost in zip(FAULTS, costs, strict=True)), costs
    found = gang.ending(size)
    expected = (
        Gang(processes, 1, *arguments, "--pause=0", flags=["--nproc-per-node", size], job="other").add().ending(size)
    )
    if "buckets" in name:  # Its first step after any restart adds the gradients up in another order.
        found, expected = ([float(each.split()[-1]) for each in endings] for endings in (found, expected))
        expected = pytest.approx(expected, abs=1e-4)
    assert found == expected
