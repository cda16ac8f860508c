"""Train on three agents, kill the one with rank 0 midway, and compare the result with an undisturbed run."""

import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import rendezvous

SCRIPT = str(Path(__file__).with_name("elastic_ddp.py"))


def start_agent(checkpoint: Path, *options: str) -> subprocess.Popen[str]:
    command = [
        sys.executable,
        "-m",
        "rdzv",
        "run",
        "--max-restarts=3",
        "--prefix",
        *options,
        "--",
        SCRIPT,
        str(checkpoint),
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def final_weights(agent: subprocess.Popen[str], size: int) -> str:
    output = agent.communicate()[0]
    print(output, end="")
    if agent.returncode or f"of {size} starts" not in output:
        sys.exit(f"An agent did not finish in a gang of {size}.")
    return str(re.findall(r"weights (.*)", output)[-1])


with TemporaryDirectory() as folder, rendezvous.serve() as server:
    checkpoint, job = Path(folder, "gang.pt"), ("--endpoint", server.endpoint, "--job")
    victim, *survivors = [
        start_agent(checkpoint, *job, "gang", "--nnodes", "2:3", "--host", f"node{index}") for index in range(3)
    ]
    while not checkpoint.exists() and victim.poll() is None:
        time.sleep(0.01)
    print("Killing node0.", flush=True)
    victim.kill()
    victim.communicate()
    results = {final_weights(agent, 2) for agent in survivors}
    undisturbed = final_weights(start_agent(Path(folder, "alone.pt"), *job, "alone"), 1)

if results != {undisturbed}:
    sys.exit("The results differ.")
print("The gang lost a node, and ended with the same weights as an undisturbed run.")
