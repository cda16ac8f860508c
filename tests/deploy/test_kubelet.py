"""The chart's servers and the Jobs' three pods, with the commands, variables and probes of their manifests."""

import re
import signal

import pytest
import yaml

from loadtest.etcd import VARIABLES
from rdzv.protocol.tokens import job_token
from tests.deploy import kubeflow
from tests.deploy.kubelet import Cluster, signal_container
from tests.deploy.manifests import NAMESPACE, chart, job
from tests.support.certificates import Certificates
from tests.support.gangs import GLOO_WORKER, reduced
from tests.support.manual import shown
from tests.support.network import SUBNET, bridged_hosts, inside
from tests.support.processes import BIN
from tests.support.programs import compiled, need
from tests.support.waiting import wait_until

pytestmark = pytest.mark.long


@pytest.fixture
def network():
    with bridged_hosts(6) as namespaces:
        yield namespaces


def server_token(cluster):
    return cluster.data("Secret", "rdzv-server")["token"]


def install(processes, network, values, secrets=None):
    cluster = Cluster(processes, network, chart(values))
    for name, files in (secrets or {}).items():
        cluster.add_secret(name, files)
    for name in ("train", "train-torchrun"):
        cluster.add_secret(f"{name}-rdzv", {"token": job_token(server_token(cluster), name) + "\n"})
    (cluster.workdir / "train.py").write_text(GLOO_WORKER[-1])
    servers = cluster.start_servers()
    wait_until(lambda: all(ready(server) for server in servers))
    return cluster, servers


def install_with_tls(processes, network, values, **tls):
    """The certificate has the names that the docs ask for."""
    names = (f"rdzv-server.{NAMESPACE}.svc", f"*.rdzv-server-pods.{NAMESPACE}.svc")
    files = Certificates(processes.folder / "certificates", names)
    secrets = {
        "rdzv-tls": dict.fromkeys(("tls.crt", "tls.key"), files.server.read_text()),
        "rdzv-client": dict.fromkeys(("tls.crt", "tls.key"), files.client.read_text()),
        "clients": {"ca.crt": files.ca.read_text()},
    }
    tls |= {"secret": "rdzv-tls", "ca": files.ca.read_text()}
    return install(processes, network, values | {"tls": tls}, secrets)


def start_etcd(processes, network):
    """Returns the chart's values for it."""
    need("etcd")
    url = f"http://{SUBNET}.1:2379"
    urls = (f"--listen-client-urls={url}", f"--advertise-client-urls={url}")
    processes.start(*inside(network[0]), "etcd", *urls, env=VARIABLES)
    return {"etcd": {"endpoints": [url]}}


def ready(server):
    return server.passes(server.main_spec, "readinessProbe") and server.passes(server.main_spec, "livenessProbe")


def training(pods, generation):
    for index, pod in enumerate(pods):
        reduced(pod.main, generation, index, 3)


def ended(pod, generation):
    return pod.sidecar.expect(rf"generation {generation} of job 'train' ended: (.*)\n", "stderr")[1]


def complete(cluster, pods):
    (cluster.workdir / "finish").touch()
    for pod in pods:
        pod.main.succeeds()


@pytest.mark.parametrize("name", ["job-sidecar.yaml", "job-torchrun.yaml", "kubeflow"])
def test_a_pod_is_given_only_its_jobs_token(name):
    manifest = kubeflow.job_of(*kubeflow.manifests()) if name == "kubeflow" else job(name)
    secrets = set(re.findall(r"'secret\w*': (?:\{'name': )?'([\w-]+)", repr(manifest)))
    assert secrets == {manifest["metadata"]["name"].removesuffix("-node-0") + "-rdzv"}


def test_a_sidecar_job_that_is_made_again_runs_again_and_a_late_pod_does_not(network, processes):
    cluster, _ = install(processes, network, {})
    (cluster.workdir / "train.py").write_text("print('ran')")
    manifest = job("job-sidecar.yaml")
    manifest["spec"]["parallelism"] = 1
    manifest["spec"]["template"]["spec"]["initContainers"][0]["args"] += ["--nnodes=1", "--host=node"]
    (first,) = cluster.start_job(manifest)
    assert (first.main.succeeds(), first.delete()) == ("ran\n", 0)
    assert cluster.replace(first).main.succeeds() == ""
    assert [each.main.succeeds() for each in cluster.start_job(manifest)] == ["ran\n"]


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
    culprit = f"host node-{pods[1].address} ('train-1', node rank 1)"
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
    cluster, servers = install(processes, network, start_etcd(processes, network))
    pods = cluster.start_job(job("job-torchrun.yaml"))
    training(pods, 1)

    standby, active = sorted(servers, key=lambda server: server.status(29401, "/readyz") == 200)
    assert standby.status(29401, "/readyz") == 503
    assert active.delete() == 0
    wait_until(lambda: standby.status(29401, "/readyz") == 200)

    (fault := cluster.workdir / "raise-1-1").touch()
    pods[1].main.expect("ValueError: bad batch", "stderr")
    fault.unlink()
    for index, pod in enumerate(pods):
        pod.main.expect(rf"(rank {index} of 3[\s\S]*){{2}}")
    complete(cluster, pods)


def test_with_tls_the_sidecar_job_trusts_the_charts_ca_and_passes_it_to_its_command(network, processes):
    cluster, _ = install_with_tls(processes, network, {})
    (cluster.workdir / "train.py").write_text("import rdzv\nwith rdzv.join() as group: print(group.all_gather(1))")
    manifest = job("job-sidecar.yaml")
    assert [each.main.succeeds() for each in cluster.start_job(manifest)] == ["[1, 1, 1]\n"] * 3


def test_a_pair_that_demands_client_certificates_passes_its_probes_and_admits_a_job_with_one(network, processes):
    cluster, _ = install_with_tls(processes, network, start_etcd(processes, network), clientCaSecret="clients")
    (cluster.workdir / "train.py").write_text("print('ran')")
    manifest = job("job-torchrun.yaml")
    manifest["spec"]["parallelism"] = 1
    (refused,) = cluster.start_job(manifest)
    assert refused.main.wait() == 1
    assert "check the client's certificate" in refused.main.stderr.splitlines()[-1]

    manifest["spec"]["parallelism"] = 3
    pod = manifest["spec"]["template"]["spec"]
    additions = yaml.safe_load(shown("kubernetes.md", "volumeMounts").text)
    pod["volumes"] += additions.pop("volumes")
    for field, more in additions.items():
        pod["containers"][0][field] += more
    assert [each.main.succeeds() for each in cluster.start_job(manifest)] == ["ran\n"] * 3


def test_the_sidecar_job_runs_mpi_in_pods_of_one_node(network, processes):
    """With the wheel's MPICH: over TCP, Debian's 4.0 can deadlock in MPI_Finalize, under its own mpirun too."""
    need("gcc")
    cluster, _ = install(processes, network, {})
    compiled(BIN / "mpicc", cluster.workdir)
    manifest = job("job-sidecar.yaml")
    pod = manifest["spec"]["template"]["spec"]
    pod["initContainers"][0]["args"] += ["--mpi", "--host=node", "--max-restarts=0"]
    pod["containers"][0]["args"] = ["./allreduce"]
    sums = [f"rank {rank} of 3: the sum is 6\n" for rank in range(3)]
    assert [each.main.succeeds() for each in cluster.start_job(manifest)] == sums


@pytest.mark.parametrize("installed", ["a token", "the chart"])
@pytest.mark.cases(long=1)
def test_the_kubeflow_job_outlasts_a_failure_and_the_loss_of_node_0(network, processes, installed):
    has_chart = installed == "the chart"
    cluster = install_with_tls(processes, network, {})[0] if has_chart else Cluster(processes, network, [])
    if installed == "a token":
        cluster.add_secret("train-rdzv", {"token": "the-secret"})
    (cluster.workdir / "train.py").write_text(GLOO_WORKER[-1])
    pods = cluster.start_job(kubeflow.job_of(*kubeflow.manifests()))
    training(pods, 1)
    assert ("runs the job's server at train-node-0-0.train:29500" in pods[0].main.stderr) != has_chart
    assert ("for those with RDZV_TOKEN" in pods[0].main.stderr) == (installed == "a token")

    (cluster.workdir / "raise-1-1").touch()
    training(pods, 2)
    pods[2].main.expect(r"of job 'train' ended: .* rank 1 .*ValueError: bad batch", "stderr")
    (cluster.workdir / "raise-1-1").unlink()

    signal_container(pods[0].main, signal.SIGKILL)
    pods[0].main.wait()
    pods[0] = cluster.replace(pods[0])
    generation = pods[0].main.expect(r"generation (\d+): rank 0 of 3")[1]
    training(pods, generation)
    complete(cluster, pods)
