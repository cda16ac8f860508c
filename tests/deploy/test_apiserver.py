"""The manifests and the chart on a real kube-apiserver, in a namespace that enforces restricted Pod Security."""

import json
import os
import re
import subprocess
from base64 import b64decode

import pytest
import trustme
import yaml

import rdzv
from rdzv.host import free_port
from rdzv.protocol.tokens import job_token
from tests.deploy import kubeflow
from tests.deploy.manifests import CHART, DEPLOY, JOBS, NAMESPACE, chart, helm_template, job, objects_in, of_kind
from tests.support.certificates import Certificates
from tests.support.etcd import Etcd
from tests.support.manual import shown
from tests.support.processes import BIN, Processes
from tests.support.programs import need
from tests.support.waiting import wait_until

CA = trustme.CA()
CA_TEXT = CA.cert_pem.bytes().decode()
MODES = {
    "one server": {},
    "a pair": {"etcd": {"endpoints": ["http://e1:2379", "http://e2:2379"]}},
    "every option": {
        "image": {"repository": "registry.example/rdzv", "tag": 7, "pullSecrets": [{"name": "pull"}]},
        "token": {"existingSecret": "mine"},
        "tls": {"secret": "certificate", "ca": CA_TEXT, "clientCaSecret": "clients"},
        "etcd": {"endpoints": ["https://e1:2379"], "prefix": "/p", "tlsSecret": "etcd", "authSecret": "login"},
        "server": {"host": "::", "extraArgs": ["--max-job-members=5000"]},
        "priorityClassName": "system-cluster-critical",
        "nodeSelector": {"pool": "cpu"},
        "tolerations": [{"key": "dedicated", "operator": "Exists"}],
        "networkPolicy": {"clients": [], "monitors": []},
    },
    "no policies": {
        "storage": {"className": "fast"},
        "networkPolicy": {"enabled": False},
        "disruptionBudget": {"enabled": False},
    },
}


class Cluster:
    def __init__(self, processes):
        need("kube-apiserver", "kubectl", "helm")
        folder, token, authority = processes.folder, os.urandom(16).hex(), trustme.CA()
        url = f"https://127.0.0.1:{(port := free_port())}"
        authority.cert_pem.write_to_path(folder / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := folder / "server.pem")
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        flags = {
            "etcd-servers": Etcd(processes, 1).urls[0],
            **dict.fromkeys(("bind-address", "advertise-address"), "127.0.0.1"),
            "secure-port": port,
            "endpoint-reconciler-type": "none",
            **dict.fromkeys(("tls-cert-file", "tls-private-key-file"), pem),
            **dict.fromkeys(("service-account-key-file", "service-account-signing-key-file"), pem),
            "service-account-issuer": url,
            "service-cluster-ip-range": "10.0.0.0/24",
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
        }
        server = processes.start("kube-apiserver", *(f"--{flag}={value}" for flag, value in flags.items()))
        config = {
            "clusters": [{"name": "test", "cluster": {"server": url, "certificate-authority": "ca.pem"}}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test", "namespace": NAMESPACE}}],
            "current-context": "test",
        }
        (folder / "kubeconfig").write_text(yaml.safe_dump(config))
        self._variables = {"PATH": os.environ["PATH"], "HOME": folder, "KUBECONFIG": folder / "kubeconfig"}

        def is_ready():
            assert server.process.poll() is None, server.stderr
            return self.run("kubectl", "get", "--raw", "/readyz").returncode == 0

        wait_until(is_ready)
        self.must("kubectl", "create", "namespace", NAMESPACE)
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        self.must("kubectl", "label", "namespace", NAMESPACE, *levels)
        self.must("kubectl", "create", "serviceaccount", "default")

    def run(self, *command, given=""):
        return subprocess.run(command, input=given, env=self._variables, capture_output=True, text=True)

    def must(self, *command, given=""):
        result = self.run(*command, given=given)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def dry_run(self, objects):
        flags = ("--dry-run=server", "--validate=strict", "--warnings-as-errors", "--output=json", "--filename=-")
        return self.run("kubectl", "apply", *flags, given=yaml.safe_dump_all(objects))

    def accepts(self, objects):
        """A workload only earns a warning, so its pod is tried too."""
        result = self.dry_run([*objects, *map(pod_of, of_kind(objects, "Job") + of_kind(objects, "StatefulSet"))])
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["items"]


def pod_of(workload):
    spec = workload["spec"]["template"]["spec"]
    claims = [claim["metadata"]["name"] for claim in workload["spec"].get("volumeClaimTemplates", ())]
    volumes = [{"name": name, "persistentVolumeClaim": {"claimName": name}} for name in claims]
    spec = spec | {"volumes": spec.get("volumes", []) + volumes}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": workload["metadata"]["name"]}, "spec": spec}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("cluster")) as processes:
        yield Cluster(processes)


@pytest.mark.long
@pytest.mark.parametrize("path", JOBS, ids=lambda path: path.name)
def test_a_job_is_accepted_and_has_the_labels_that_it_reads(cluster, path):
    accepted, _ = cluster.accepts([job(path.name)])
    read = set(re.findall(r"metadata\.labels\['(.*?)'\]", path.read_text()))
    assert read
    assert read <= accepted["spec"]["template"]["metadata"]["labels"].keys()


@pytest.mark.long
def test_the_job_of_the_kubeflow_runtime_is_accepted_and_has_the_labels_that_it_reads(cluster):
    made = kubeflow.job_of(*kubeflow.manifests())
    accepted, _ = cluster.accepts([made])
    read = set(re.findall(r"metadata\.labels\['(.*?)'\]", json.dumps(made)))
    assert read
    assert read <= accepted["spec"]["template"]["metadata"]["labels"].keys()


@pytest.mark.long
def test_only_its_own_pods_may_reach_the_pods_of_the_sidecar_job(cluster):
    accepted, policy, _ = cluster.accepts(objects_in("job-sidecar.yaml"))
    own = {"batch.kubernetes.io/job-name": accepted["metadata"]["name"]}
    assert own.items() <= accepted["spec"]["template"]["metadata"]["labels"].items()
    assert policy["spec"]["podSelector"] == {"matchLabels": own}
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": {"matchLabels": own}}]}]


def test_kubeflows_own_models_know_every_field_of_its_manifests():
    from kubeflow_trainer_api import models

    for manifest in kubeflow.manifests():
        model = getattr(models, f"TrainerV1alpha1{manifest['kind']}")
        assert model.from_dict(manifest).to_dict() == manifest  # It drops a field that it does not know.


@pytest.mark.long
@pytest.mark.parametrize("mode", MODES)
def test_the_chart_is_accepted(cluster, mode):
    assert of_kind(cluster.accepts(chart(MODES[mode])), "Pod")
    cluster.must("helm", "lint", "--strict", CHART, "--values=-", given=yaml.safe_dump(MODES[mode]))


@pytest.mark.long
def test_a_lax_pod_and_a_misspelt_field_are_refused(cluster):
    lax, misspelt = job("job-sidecar.yaml"), job("job-sidecar.yaml")
    del lax["spec"]["template"]["spec"]["initContainers"][0]["securityContext"]
    misspelt["spec"]["paralelism"] = 3
    refusals = [(lax, "would violate PodSecurity"), (pod_of(lax), "violates PodSecurity"), (misspelt, "paralelism")]
    for manifest, complaint in refusals:
        result = cluster.dry_run([manifest])
        assert result.returncode != 0
        assert complaint in result.stderr


@pytest.mark.long
def test_an_upgrade_keeps_the_token(cluster):
    def token(release):
        cluster.must("helm", "upgrade", "--install", release, CHART)
        return json.loads(cluster.must("kubectl", "get", "secret", f"{release}-server", "--output=json"))["data"]

    assert token("first") == token("first") != token("second")


@pytest.mark.long
def test_the_documented_commands_install_the_chart_and_a_job(cluster, tmp_path):
    def run(snippet):
        cluster.must("bash", "-c", f"cd {tmp_path} && {snippet.text}")

    def get(kind, name):
        return cluster.must("kubectl", "get", kind, name, "--output=json")

    (tmp_path / "deploy").symlink_to(DEPLOY)
    run(shown("kubernetes.md", "--set image.repository").replacing({"REGISTRY": "registry.example"}))
    assert f"registry.example/rdzv:{rdzv.__version__}" in get("statefulset", "rdzv-server")
    run(shown("kubernetes.md", "rdzv token train").replacing({"rdzv token": f"{BIN}/rdzv token"}))
    secret, token = (
        b64decode(json.loads(get("secret", each))["data"]["token"]) for each in ("rdzv-server", "train-rdzv")
    )
    assert token.decode().strip() == job_token(secret.decode(), "train")
    run(shown("kubernetes.md", "job-sidecar.yaml"))
    name = job("job-sidecar.yaml")["metadata"]["name"]
    assert "/rdzv/run" in get("job", name)
    cluster.must("kubectl", "delete", "job", name)
    cluster.must("helm", "uninstall", "rdzv")

    certificate = CA.issue_cert(f"rdzv-server.{NAMESPACE}.svc")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "server.crt")
    certificate.private_key_pem.write_to_path(tmp_path / "server.key")
    (tmp_path / "ca.crt").write_text(CA_TEXT)
    run(shown("kubernetes.md", "create secret tls"))
    run(shown("kubernetes.md", "--set tls.secret"))
    assert '"secretName": "rdzv-tls"' in get("statefulset", "rdzv-server")
    assert "tls.crt" in get("secret", "rdzv-tls")
    cluster.must("helm", "uninstall", "rdzv")


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ({"etcd": {"endpoint": ["e1"]}}, "'endpoint'"),
        ({"etcd": {"tlsSecret": "etcd"}}, "needs etcd.endpoints"),
        ({"etcd": {"authSecret": "login"}}, "etcd.authSecret needs etcd.endpoints"),
        ({"etcd": {"endpoints": ["e1"], "tlsSecret": "a", "caSecret": "b"}}, "choose one"),
        ({"tls": {"secret": "certificate"}}, "--set-file tls.ca="),
        ({"tls": {"secret": "certificate", "ca": "ca.crt"}}, "--set-file tls.ca="),
        ({"tls": {"secret": "certificate", "ca": CA_TEXT + CA.private_key_pem.bytes().decode()}}, "no private key"),
        ({"tls": {"ca": CA_TEXT}}, "tls.ca needs tls.secret"),
        ({"tls": {"clientCaSecret": "clients"}}, "tls.clientCaSecret needs tls.secret"),
    ],
)
def test_the_chart_names_a_mistake(values, complaint):
    assert complaint in helm_template(values).stderr


@pytest.mark.parametrize(("values", "total"), [({}, "500MiB"), ({"etcd": {"endpoints": ["e1"]}}, "256MiB")])
def test_on_etcd_the_charts_total_fits_the_quota(values, total):
    (servers,) = of_kind(chart(values), "StatefulSet")
    assert f"--max-total-bytes={total}" in servers["spec"]["template"]["spec"]["containers"][0]["args"]


def test_the_charts_server_logs_in_to_etcd_with_what_its_secrets_hold(processes, tmp_path):
    files = Certificates(tmp_path)
    etcd = Etcd(processes, 1, tls=files, needs_certificate=False)
    etcd.add_user("me", "s3cret", f"/rdzv/{NAMESPACE}/rdzv")
    etcd.enable_auth()
    secrets = {
        "login": {"username": "me", "password": "s3cret"},
        "ca": {"ca.crt": files.ca.read_text()},
        "token": {"token": "t0ken"},
    }
    values = {
        "etcd": {"endpoints": etcd.urls, "caSecret": "ca", "authSecret": "login"},
        "token": {"existingSecret": "token"},
        "server": {"host": "127.0.0.1", "extraArgs": ["--http-port=0", "--port=0"]},
    }
    (servers,) = of_kind(chart(values), "StatefulSet")
    pod = servers["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    volumes = {volume["name"]: secrets[volume["secret"]["secretName"]] for volume in pod["volumes"]}
    arguments = container["args"]
    for mount in container["volumeMounts"]:
        for key, text in volumes[mount["name"]].items():
            (path := tmp_path / key).write_text(text)
            arguments = [each.replace(f"={mount['mountPath']}/{key}", f"={path}") for each in arguments]
    sources = {each["name"]: each["valueFrom"]["secretKeyRef"] for each in container["env"]}
    variables = {name: secrets[source["name"]][source["key"]] for name, source in sources.items()}
    processes.server(*arguments, env=variables).expect("active, with 0 jobs", "stderr")


def test_the_policy_admits_the_jobs_and_an_empty_list_admits_nobody():
    (policy,) = of_kind(chart({"networkPolicy": {"monitors": []}}), "NetworkPolicy")
    ((peer,),) = (rule["from"] for rule in policy["spec"]["ingress"])
    for manifest in [*(job(path.name) for path in JOBS), kubeflow.job_of(*kubeflow.manifests())]:
        labels = manifest["spec"]["template"]["metadata"]["labels"]
        assert peer["podSelector"]["matchLabels"].items() <= labels.items()


def test_the_images_are_of_this_version():
    (servers,) = of_kind(chart({}), "StatefulSet")
    (server,) = servers["spec"]["template"]["spec"]["containers"]
    (sidecar,) = job("job-sidecar.yaml")["spec"]["template"]["spec"]["initContainers"]
    assert server["image"] == sidecar["image"] == f"rdzv:{rdzv.__version__}"
