"""Commands with no endpoint find the user's jobs."""

import getpass
import json
import os
import re
import signal
import time

import pytest

from rdzv.host import free_port
from rendezvous import saved_jobs
from tests.support.service import Service
from tests.support.waiting import wait_until

WAITS = "echo ready; read line"


def listed(command, **options):
    return json.loads(command("status", "--json", **options).succeeds())["items"]


def entries(count, state="running"):
    def found():
        return len(each := [each for each in saved_jobs.entries() if each.job["state"] == state]) == count and each

    return wait_until(found, pause=0.05)


def test_running_and_ended_jobs_are_listed_and_found_by_a_prefix(processes, command, tmp_path):
    assert command("status").succeeds() == "no jobs\n"
    assert processes.plain_agent("--job=bert-small", worker="echo out of data >&2; exit 3").wait() == 1
    agent = processes.agent("--job=bert-large", "--log-dir=logs", worker=WAITS)
    entries(1)
    rows = [line.split()[:2] for line in command("status").succeeds().splitlines()[1:]]
    assert rows == [["bert-large", "running"], ["bert-small", "failed"]]

    told = command("status", "bert-l").succeeds()
    assert f"script: sh -c '{WAITS}'\nowner: {getpass.getuser()}\nfolder: {tmp_path}\nlogs: " in told
    assert re.search(r"^reason: .*code 3.*: out of data", command("status", "bert-s").succeeds(), re.MULTILINE)
    assert "ready" in command("stacks", "bert-l").succeeds()
    assert command("abort", "bert-small").wait() == 7

    aborting = command("abort", "bert", "--reason=enough")  # Only one of them runs.
    assert (aborting.wait(), agent.wait()) == (0, 1)
    assert "'bert' is job 'bert-large'" in aborting.stderr
    ambiguous = command("status", "bert")
    assert (ambiguous.wait(), "any of these jobs: bert-large, bert-small" in ambiguous.stderr) == (2, True)


@pytest.mark.parametrize(("allowed", "code", "restarts"), [(0, 1, 0), (1, 1, 1), (3, 0, 2)])
@pytest.mark.parametrize("place", ["in the agent", "apart"])
def test_a_job_that_has_ended_keeps_the_count_of_its_restarts(
    request, processes, command, place, allowed, code, restarts
):
    flags = [f"--endpoint={request.getfixturevalue('server').endpoint}"] if place == "apart" else []
    worker = "[ $TORCHELASTIC_RESTART_COUNT = 2 ]"
    assert processes.plain_agent("--job=job", f"--max-restarts={allowed}", *flags, worker=worker).wait() == code
    assert [each["restarts"] for each in listed(command)] == [restarts]


def test_an_unknown_name_is_refused_with_no_wait_for_a_server(command):
    unknown = command("status", "bert", "--timeout=inf")
    assert (unknown.wait(), "`rdzv status` lists your jobs" in unknown.stderr) == (7, True)


def test_a_folder_with_no_record_is_called_that(command, tmp_path):
    empty = command("status", tmp_path)
    assert (empty.wait(), "has no record of a job" in empty.stderr) == (7, True)


def test_two_running_jobs_of_one_name_are_told_apart(processes, command):
    agents = [processes.plain_agent("--job=job", worker=f"echo {word}; read line") for word in ("one", "two")]
    entries(2)
    refused = command("abort", "job")
    assert refused.wait() == 2
    (name,) = re.findall(r"(job@\w+) \(sh -c 'echo two", refused.stderr)
    assert name in command("status").succeeds()
    command("abort", name).succeeds()
    assert (agents[1].wait(), agents[0].process.poll()) == (1, None)


def test_a_job_that_died_without_a_word_is_never_running(processes, command, tmp_path):
    agent = processes.plain_agent("--job=job", "--log-dir=logs", worker=WAITS)
    entries(1)
    (record,) = wait_until(lambda: list(tmp_path.glob("logs/*/record.txt")))
    agent.end()
    assert "running" not in record.read_text()
    assert json.loads(record.with_suffix(".json").read_text())["state"] == "unfinished"
    for typed in ("job", "logs", record.parent, record):
        told = command("status", typed).succeeds()
        assert told.startswith("job job: lost")
        assert "has gone without a word" in told
    assert [each["state"] for each in listed(command)] == ["lost"]


def test_the_entry_of_another_machine_is_lost_once_it_is_overdue(processes):
    processes.plain_agent("--job=job", worker=WAITS)
    (entry,) = entries(1)
    content = json.loads((entry.folder / "entry.json").read_text())
    (other := processes.folder / "entry").mkdir()

    def state_after(seconds):
        content["written"] |= {"machine": "another", "at": time.time() - seconds}
        (other / "entry.json").write_text(json.dumps(content))
        return saved_jobs.read_entry(other).job["state"]

    assert [state_after(20), state_after(200)] == ["running", "lost"]


def test_a_log_folder_is_read_with_no_index(processes, command, tmp_path):
    assert processes.plain_agent("--job=job", "--log-dir=logs", worker="true").wait() == 0
    found = json.loads(command("status", "logs", "--json", env={"XDG_STATE_HOME": tmp_path / "other"}).succeeds())
    assert (found["state"], found["generations"][0]["state"]) == ("finished", "finished")


def test_a_host_with_a_home_of_its_own_finds_the_job_too(processes, command, tmp_path):
    flags = "--job=job", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    homes = [{"XDG_STATE_HOME": tmp_path / name} for name in "ab"]
    agents = [processes.plain_agent(*flags, f"--node-rank={n}", worker=WAITS, env=homes[n]) for n in range(2)]
    for home in homes:
        wait_until(lambda home=home: [each["size"] for each in listed(command, env=home)] == [2])
    for agent in agents:
        agent.tell()
    assert [agent.wait() for agent in agents] == [0, 0]
    assert [[each["state"] for each in listed(command, env=home)] for home in homes] == [["finished"]] * 2


def test_a_job_that_never_formed_says_who_came(processes, command):
    flags = "--job=job", "--nnodes=3", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--node-rank=0"
    assert processes.plain_agent(*flags, "--host=early", "--join-timeout=1", worker="true").wait() == 3
    told = command("status", "job").succeeds()
    assert told.startswith("job job: failed")
    assert re.search(r"1 of 3 hosts came: early.*missing node ranks: 1-2", told)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_job_that_a_signal_ended_is_over(processes, command, number):
    agent = processes.plain_agent("--job=job", worker=WAITS)
    agent.expect("ready")
    agent.signal(number)
    assert agent.wait() == 128 + number
    (job,) = listed(command)
    assert job["state"] in ("stopped", "failed")
    assert ("keyboard" if number == signal.SIGINT else number.name) in job["reason"]


def test_old_and_broken_entries_go_or_are_passed_over(processes, command):
    for name in ("old", "broken"):
        assert processes.plain_agent(f"--job={name}", worker="true").wait() == 0
    folders = {each.job["job"]: each.folder for each in saved_jobs.entries()}
    for path in (folders["old"], *folders["old"].iterdir()):
        os.utime(path, (time.time() - 8 * 86400,) * 2)
    (folders["broken"] / "entry.json").write_text("[1")
    assert processes.plain_agent("--job=new", worker="true").wait() == 0
    assert ([each["job"] for each in listed(command)], folders["old"].exists()) == (["new"], False)


def test_the_index_is_private_and_one_that_is_not_is_not_believed(processes, command, tmp_path):
    (tmp_path / "secret").write_text("s3cret-s3cret-s3cret")
    worker = 'echo "$RDZV_TOKEN"'
    token = processes.agent("--job=job", "--token-file=secret", worker=worker).succeeds().split()[1]
    (entry,) = saved_jobs.entries()
    assert {each.stat().st_mode & 0o077 for each in (entry.folder.parent, *entry.folder.iterdir())} == {0}
    assert not [each for each in entry.folder.iterdir() if re.search(f"s3cret|{token}", each.read_text())]
    entry.folder.parents[1].chmod(0o777)
    assert listed(command) == []


def test_a_job_runs_with_no_place_for_its_entry(processes):
    agent = processes.plain_agent(worker="echo done", env={"XDG_STATE_HOME": "/dev/null/state"})
    assert (agent.succeeds(), "Traceback" in agent.stderr) == ("done\n", False)


def test_the_saved_record_goes_on_after_a_restart_of_the_server(processes, command, tmp_path):
    service = Service(processes, "--state-dir", tmp_path / "state")
    agent = processes.agent("--job=job", "--endpoint", service.endpoint, worker="echo ready; read code; exit $code")
    entries(1)
    (old := service.active()).end()
    agent.expect("the server is away", "stderr")
    server = processes.server("--state-dir", tmp_path / "state", port=old.port)
    agent.tell(1)
    agent.expect("(?s)ready.*ready")
    agent.tell(0)
    agent.succeeds()
    server.end()
    found = json.loads(command("status", "job", "--json").succeeds())
    assert (found["failures"], [each["state"] for each in found["generations"]]) == (1, ["finished", "ended"])


def test_a_job_that_has_lost_its_first_host_is_not_running(processes, command):
    flags = "--job=job", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}", "--ttl=2"
    first, second = (processes.agent(*flags, f"--node-rank={n}", f"--host=node{n}", worker=WAITS) for n in range(2))
    entries(1)
    second.expect("ready")
    first.end()
    entries(1, "recovering")
    assert re.search("^reason: .*on node0, is lost", command("status", "job").succeeds(), re.MULTILINE)


def test_a_job_that_is_killed_while_it_forms_is_lost(processes, command):
    agent = processes.agent("--job=job", "--nnodes=2", "--endpoint", processes.server().endpoint, worker="true")
    entries(1, "forming")
    agent.end()
    wait_until(lambda: [each["state"] for each in listed(command)] == ["lost"])
