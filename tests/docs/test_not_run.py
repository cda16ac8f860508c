"""The commands that no test can run as they are printed. Each test gives the reason, and checks the nearest thing."""

import json
import re
import shlex
from importlib.metadata import metadata

import pytest
import yaml

import rdzv
from tests.deploy import kubeflow
from tests.support.manual import shown
from tests.support.processes import ROOT
from tests.support.programs import need

UNIT = ROOT / "deploy/systemd/rdzv-server.service"


@pytest.mark.parametrize(
    ("command", "step"),
    [
        (shown("README.md", "make demo"), "examples/demo.py"),
        (shown("README.md", "make test"), "-m pytest"),
        (shown("testing.md", "make test-all"), "tests/backends/intel"),
        (shown("testing.md", "make test-wide"), "-m 'wide and not gpu'"),
        (shown("testing.md", "make lint"), "mypy"),
        (shown("testing.md", "make simulate"), "tests.proof.simulator 0:2000"),
        (shown("testing.md", "make walk"), "tests.proof.restore 0:20000"),
        (shown("testing.md", "make chaos"), "tests.chaos 0:300"),
        (shown("testing.md", "make fuzz"), "tests.proof.fuzz"),
        (shown("nccl.md", "make test-gpu"), "-m gpu tests/gpu"),
        (shown("nccl.md", "make test-nccl"), "-m 'gpu and not wide' tests/gpu"),
        (shown("nccl.md", "BACKEND=gloo"), "-m long tests/gpu"),
        (shown("nccl.md", "make wheels"), "--python-version 3.12"),
        (shown("versions.md", "make test-versions"), "for each in 3.10-2.4.0 3.14-2.10.0 3.13-2.14.1;"),
        (shown("versions.md", "VERSIONS="), "for each in 3.12-2.6.0;"),
        (shown("versions.md", "make test-versions-short"), "for each in 3.10-2.4.0 3.14-2.10.0;"),
        (shown("versions.md", "make test-torch"), "torch==2.16.0"),
    ],
    ids=lambda value: getattr(value, "text", ""),
)
def test_make_would_take_the_step(processes, command, step):
    """These targets download an environment, and most of them run the tests themselves."""
    need("make")
    assert step in command.adding("--dry-run").run(processes, cwd=ROOT, env={"MAKEFLAGS": ""})


@pytest.mark.long
@pytest.mark.parametrize(
    "command",
    [
        shown("README.md", "pip install"),
        shown("deploy.md", "pip install").replacing({"python3 -m venv /opt/rdzv && /opt/rdzv/bin/": ""}),
    ],
    ids=["README", "systemd"],
)
def test_pip_would_install_the_clone(processes, command):
    """The dependencies need the network. tests/test_packaging.py installs the package itself into a new venv."""
    offline = command.adding("--dry-run --no-index --no-deps --no-build-isolation --disable-pip-version-check")
    assert f"Would install rdzv-{rdzv.__version__}" in offline.run(processes, cwd=ROOT)


@pytest.mark.parametrize(
    "command",
    [
        shown("launch.md", "pip install"),
        shown("backends.md", "pip install"),
        shown("dask.md", "pip install"),
        shown("testing.md", "pip install"),
        shown("frameworks.md", "pip install transformers"),
        shown("frameworks.md", "pip install lightning"),
        shown("frameworks.md", "pip install accelerate"),
    ],
    ids=lambda command: command.text,
)
def test_pip_is_given_an_extra_or_a_package_that_the_tests_use(command):
    """These download large libraries. `make test-backends` installs the same ones."""
    package = metadata("rdzv")
    extras = {f".[{name}]" for name in package.get_all("Provides-Extra")}
    tested = {each.partition(";")[0] for each in package.get_all("Requires-Dist") if "dev-backends" in each}
    assert set(shlex.split(command.text)[2:]) <= extras | tested


def test_docker_is_given_the_images_file_ports_and_folder():
    """It needs a Docker daemon and a registry. tests/deploy/test_hosts.py runs the image's command."""
    build, publish = shown("deploy.md", "docker build").text, shown("kubernetes.md", "docker build").text
    (path,) = set(re.findall(r"--file (\S+)", f"{build} {publish}"))
    assert re.findall(r"REGISTRY/\S+", publish) == [f"REGISTRY/rdzv:{rdzv.__version__}"] * 2

    dockerfile, run = (ROOT / path).read_text(), shown("deploy.md", "docker run").text
    ports = re.search(r"^EXPOSE (.*)", dockerfile, re.MULTILINE)[1].replace(" ", "-")
    assert run.endswith(f"--publish {ports}:{ports} {re.search(r'--tag ([a-z]+)', build)[1]}")
    folder = re.search(r"--volume \w+:(\S+)", run)[1]
    assert f"--state-dir={folder}" in json.loads(re.search(r"^CMD (.*)", dockerfile, re.MULTILINE)[1])


def test_systemctl_is_given_a_unit_that_can_be_enabled():
    """It would change this machine's services. tests/deploy/test_hosts.py verifies the unit and runs its command."""
    assert shown("deploy.md", "systemctl").text.endswith(f" {UNIT.stem}")
    assert "[Install]\nWantedBy=" in UNIT.read_text()


def test_kubectl_is_given_the_kubeflow_manifests_that_are_tested():
    """It needs Kubeflow's resource definitions. tests/deploy checks these files against Kubeflow's own models."""
    commands = shown("kubernetes.md", "runtime.yaml"), shown("kubernetes.md", "trainjob.yaml")
    paths = [ROOT / each.text.removeprefix("kubectl apply --filename ") for each in commands]
    assert tuple(yaml.safe_load(path.read_text()) for path in paths) == kubeflow.manifests()
