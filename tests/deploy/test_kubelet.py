"""The chart's servers and the Jobs' three pods, with the commands, variables and probes of their manifests."""

import signal

import pytest

from loadtest.etcd import VARIABLES
from tests.deploy.kubelet import Cluster, signal_container
from tests.deploy.manifests import chart, job
from tests.support.gangs import GLOO_WORKER, reduced
from tests.support.network import SUBNET, bridged_hosts, inside
from tests.support.programs import need
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long


@pytest.fixture
def network():
    with bridged_hosts(6) as namespaces:
        yield namespaces


def install(processes, network, values):
    cluster = Cluster(processes, network, chart(values))
    (cluster.workdir / "train.py").write_text(GLOO_WORKER[-1])
    servers = cluster.start_servers()
    wait_until(lambda: all(ready(server) for server in servers))
    return cluster, servers


def ready(server):
    return server.passes(server.main_spec, "readinessProbe") and server.passes(server.main_spec, "livenessProbe")


def training(pods, generation):
    for index, pod in enumerate(pods):
        reduced(pod.main, generation, index, 3)


def ended(pod, generation):
    return pod.sidecar.expect(rf"generation {generation} of job 'train-[0-9a-f-]{{36}}' ended: (.*)\n", "stderr")[1]


def complete(cluster, pods):
    (cluster.workdir / "finish").touch()
    for pod in pods:
        pod.main.succeeds()


def test_the_sidecar_job_outlasts_a_failure_a_lost_server_and_an_eviction(network, processes):
    cluster, (server,) = install(processes, network, {})
    pods = cluster.start_job(job("job-sidecar.yaml"))
    training(pods, 1)
    assert pods[0].status(29402, "/v1/ranks") == 404

    signal_container(server.main, signal.SIGKILL)
    server.main.wait()
    assert all(pod.passes(pod.sidecar_spec, "livenessProbe") for pod in pods)
    server.start()
    wait_until(lambda: ready(server))

    (cluster.workdir / "raise-1-1").touch()
    training(pods, 2)
    culprit = f"rank 1 ('train-1' on node-{pods[1].address})"
    assert {ended(pod, 1) for pod in pods} == {
        f"{culprit} failed: its command exited with code 1: ValueError: bad batch"
    }

    assert pods[0].delete() == 143
    assert pods[0].sidecar.wait() == 0
    assert ") left" in ended(pods[1], 2)
    pods[0] = cluster.replace(pods[0])
    training(pods, 3)
    pods[0].sidecar.expect("generation 3 .* after 1 restart\n", "stderr")

    complete(cluster, pods)
    for pod in pods:
        assert pod.passes(pod.sidecar_spec, "livenessProbe")
        assert (pod.delete(), pod.sidecar.wait()) == (0, 0)
    assert server.delete() == 0


def test_the_torchrun_job_outlasts_a_failover_of_the_pair_and_a_failure(network, processes):
    need("etcd")
    url = f"http://{SUBNET}.1:2379"
    urls = (f"--listen-client-urls={url}", f"--advertise-client-urls={url}")
    processes.start(*inside(network[0]), "etcd", *urls, env=VARIABLES)
    cluster, servers = install(processes, network, {"etcd": {"endpoints": [url]}})
    pods = cluster.start_job(job("job-torchrun.yaml"))
    training(pods, r"\?")

    standby, active = sorted(servers, key=lambda server: server.status(29401, "/readyz") == 200)
    assert standby.status(29401, "/readyz") == 503
    assert active.delete() == 0
    wait_until(lambda: standby.status(29401, "/readyz") == 200)

    (fault := cluster.workdir / "raise-?-1").touch()
    pods[1].main.expect("ValueError: bad batch", "stderr")
    fault.unlink()
    for index, pod in enumerate(pods):
        pod.main.expect(rf"(rank {index} of 3[\s\S]*){{2}}")
    complete(cluster, pods)
