"""A stand-in for the controllers of Kubeflow Trainer and JobSet, after their source. Neither is run here."""

from tests.deploy.manifests import job

INDEX = "metadata.annotations['batch.kubernetes.io/job-completion-index']"
PORT = 29500


def manifests():
    return job("kubeflow/runtime.yaml"), job("kubeflow/trainjob.yaml")


def job_of(runtime, train_job):
    """The Job that they would make."""
    assert train_job["spec"]["runtimeRef"] == {"name": runtime["metadata"]["name"]}
    assert "torch" in runtime["spec"]["mlPolicy"]
    (replicated,) = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    assert replicated["template"]["metadata"]["labels"]["trainer.kubeflow.org/trainjob-ancestor-step"] == "trainer"
    name, trainer, spec = train_job["metadata"]["name"], train_job["spec"]["trainer"], replicated["template"]["spec"]
    (container,) = spec["template"]["spec"]["containers"]
    assert container["name"] == "node"

    container |= {field: trainer[field] for field in ("image", "command", "args") if field in trainer}
    container["ports"] = [{"containerPort": PORT}]
    container["env"] += [
        *trainer.get("env", ()),
        {"name": "PET_NNODES", "value": str(trainer["numNodes"])},
        {"name": "PET_NPROC_PER_NODE", "value": str(trainer["numProcPerNode"])},
        {"name": "PET_NODE_RANK", "valueFrom": {"fieldRef": {"fieldPath": INDEX}}},
        {"name": "PET_MASTER_ADDR", "value": f"{name}-node-0-0.{name}"},
        {"name": "PET_MASTER_PORT", "value": str(PORT)},
    ]
    spec |= {"completionMode": "Indexed", "completions": trainer["numNodes"], "parallelism": trainer["numNodes"]}
    spec["template"]["spec"]["subdomain"] = name
    spec["template"]["metadata"]["labels"]["jobset.sigs.k8s.io/jobset-name"] = name
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": f"{name}-{replicated['name']}-0"},
        "spec": spec,
    }
