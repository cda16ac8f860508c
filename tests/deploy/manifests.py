"""The objects of deploy/, as a cluster would get them."""

import subprocess

import yaml

from tests.support.processes import ROOT
from tests.support.programs import need

DEPLOY = ROOT / "deploy"
CHART = DEPLOY / "helm/rdzv"
JOBS = sorted((DEPLOY / "kubernetes").glob("*.yaml"))
NAMESPACE = "training"


def helm_template(values):
    need("helm")
    command = ["helm", "template", "rdzv", CHART, "--namespace", NAMESPACE, "--values", "-"]
    return subprocess.run(command, input=yaml.safe_dump(values), capture_output=True, text=True)


def chart(values):
    rendered = helm_template(values)
    assert rendered.returncode == 0, rendered.stderr
    return [each for each in yaml.safe_load_all(rendered.stdout) if each]


def objects_in(name):
    return list(yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text()))


def job(name):
    return objects_in(name)[0]


def of_kind(objects, kind):
    return [each for each in objects if each["kind"] == kind]
