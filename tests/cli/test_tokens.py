import json
import time

import pytest

import rdzv
from tests.support.processes import BIN
from tests.support.waiting import wait_until

SECRET = "s3cret-of-the-server"


def derive(processes, *arguments, token=SECRET):
    return processes.start(BIN / "rdzv", "token", *arguments, env={"RDZV_TOKEN": token})


def test_a_jobs_token_runs_its_gang_and_shows_nowhere(processes, tmp_path):
    (tmp_path / "secret").write_text(f"{SECRET}\r\n")
    server = processes.server("--token-file=secret", "--state-dir=state")
    printed = derive(processes, "job", "--token-file=secret", "--expires", " 1.5 H", token="").succeeds()
    (tmp_path / "token").write_text(printed)
    worker = [BIN / "python", "-c", "import os, rdzv, signal; g = rdzv.join(); print(os.getpid()); signal.pause()"]
    options = (f"--endpoint={server.endpoint}", "--token-file=token")
    agent = processes.agent("--job=job", *options, worker=worker)
    agent.expect(r"\[0\] \d+")
    shown = [" ".join(process.cmdline()) for child in (server, agent) for process in child.tree()]

    other = processes.agent("--job=other", *options, worker="true")
    assert other.wait() == 6
    for wrong in (SECRET + "x", printed.strip()[:-1] + "x"):
        with pytest.raises(rdzv.AuthError) as refused:
            rdzv.Store("job", endpoint=server.endpoint, token=wrong).keys()
        shown.append(repr(refused.value))
    shown += [child.stdout + child.stderr for child in (server, agent, other)]
    shown += [path.read_text("latin-1") for path in (tmp_path / "state").iterdir()]
    assert "may be for another job than 'other'" in other.stderr
    assert not [text for text in shown if SECRET in text or printed.strip()[-40:-1] in text]


def test_the_expiry_is_on_the_wall_clock(processes):
    server = processes.server(env={"RDZV_TOKEN": SECRET})
    made = json.loads(derive(processes, "job", "--expires=0.1s", "--json").succeeds())
    wait_until(lambda: time.time() > made["expiry"])
    with pytest.raises(rdzv.AuthError, match="the token for job 'job' expired"):
        rdzv.Store("job", endpoint=server.endpoint, token=made["token"]).keys()


def test_mistakes_are_told(processes):
    of_a_job = derive(processes, "job").succeeds().strip()
    mistakes = {
        "was given a job's": derive(processes, "other", token=of_a_job),
        "such as 90, 90s": derive(processes, "job", "--expires=soon"),
        "JOB must be": derive(processes, " "),
        "that is a job's token": processes.start(BIN / "rdzv-server", "--port=0", env={"RDZV_TOKEN": of_a_job}),
    }
    for told, child in mistakes.items():
        assert (child.wait(), told in child.stderr, of_a_job in child.stderr) == (2, True, False)
