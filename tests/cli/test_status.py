"""`rdzv status` and `rdzv abort`."""

import json
import signal

import pytest

import rdzv
import rendezvous
from rdzv.protocol.tokens import job_token
from rendezvous.cli.main import main
from tests.support.waiting import join_all, on_each, peek, wait_until

STEERING = "\x1b[2J\x07\u202e"


def test_it_lists_jobs_and_names_who_is_missing_with_their_text_as_text(server, command):
    assert command("status").succeeds() == "no jobs\n"
    groups = join_all(3, host="node")
    groups[1].abort(f"bad{STEERING}\nbatch", detail=f"first{STEERING}\nsecond")
    groups = on_each(groups, rdzv.Group.rejoin)
    with pytest.raises(rdzv.Timeout):
        groups[0].barrier("step", timeout=0)
    listing, told, as_json = command("status"), command("status", " job "), command("status", "job", "--json")
    assert listing.succeeds().splitlines()[1].split()[:6] == ["job", "running", "2", "3", "0", "1"]
    assert told.succeeds().startswith("job job: running, generation 2, 3 members, 1 restart\n")
    told.expect(
        r"^started [-\d]{10} [:\d]{8}\nat least .* s lost, with 1 failure\n.*\n.*\nranks: 1 arrived, 2 awaited\n"
    )
    told.expect(r"^members:\n  RANKS +NODE RANK +HOST .*\n  0 +0 +node +m0 +arrived\n")
    told.expect(r"barrier 'step', open for .* s: 1 of 3 have arrived; missing ranks 1-2\n.*\n  1 +m1 +node ")
    assert r"aborted: bad\x1b[2J\x07\u202e\nbatch" in told.stdout
    assert "| first\\x1b[2J\\x07\\u202e\n     | second\n" in told.stdout
    assert json.loads(as_json.succeeds())["generations"][1]["cause"]["reason"] == f"bad{STEERING}\nbatch"
    on_each(groups, rdzv.Group.leave)


def test_watch_follows_a_job_from_before_its_start_until_ctrl_c(server, command):
    watching = command("status", "job", "--watch", "--json")
    watching.expect('"state": "unknown"')
    with rdzv.join("job", size=1):
        watching.expect('"state": "running"')
    watching.expect('"state": "finished"')
    watching.signal(signal.SIGINT)
    assert (watching.wait(), watching.stderr) == (130, "")


def test_abort_ends_a_gang_with_no_restart(server, processes, command):
    agent = processes.agent("--job=job", worker="echo running; sleep 170")
    agent.expect("running")
    assert command("abort", "job", "--reason", "wrong data").succeeds() == "the job is aborted\n"
    assert agent.wait() == 1
    assert agent.stderr.endswith("rdzv: job 'job' failed: an operator aborted it: wrong data\n")
    assert "reason: an operator aborted it: wrong data" in command("status", "job").succeeds()


def test_each_mistake_has_its_exit_code_and_no_traceback(command):
    with rendezvous.serve(token="s3cret") as server:
        env = {"RDZV_ENDPOINT": server.endpoint, "RDZV_TOKEN": job_token("s3cret", "job")}
        mistakes = [
            (2, "is not host:port", ["status", "job", "--endpoint=a:b"]),
            (2, "must be a string of 1 to 255", ["status", "a\tb"]),
            (2, "has no name", ["kv", "keys"]),
            (2, "Pass --size", ["barrier", "--job=job"]),
            (3, "waiting for key 'key'", ["kv", "get", "key", "--job=job", "--timeout=0.1"]),
            (5, "nothing to abort: job 'job' is not running", ["abort", "job"]),
            (6, "may be for another job than 'other'", ["abort", "other"]),
            (2, "name the job", ["status"]),
            (7, "does not know job 'job'", ["status", "job"]),
        ]
        for code, told, arguments in mistakes:
            child = command(*arguments, env=env)
            assert (child.wait(), told in child.stderr, "Traceback" in child.stderr) == (code, True, False), (
                child.stderr
            )
    assert command("status", "job", "--timeout=0.1", env=env).wait() == 4


def test_every_command_and_option_has_help(command):
    commands = [main.get_command(None, name) for name in main.list_commands(None)]
    commands += main.get_command(None, "kv").commands.values()
    assert all(each.help for each in commands)
    assert all(option.help for each in commands for option in each.params if option.param_type_name == "option")
    assert command("--version").succeeds() == f"rdzv, version {rdzv.__version__}\n"


def test_watch_outlasts_a_server_that_loses_its_state(daemon, processes, command):
    watching = command("status", "--watch")
    watching.expect("no jobs")
    daemon.end()
    processes.server(port=daemon.port)
    with rdzv.join("job", size=1):
        watching.expect("job +running")


def test_a_full_server_can_be_looked_at_and_freed(command, monkeypatch):
    with rendezvous.serve(max_sessions=1) as server:
        monkeypatch.setenv("RDZV_ENDPOINT", server.endpoint)
        with rdzv.Store("idle") as store:
            store.set("key", "value")
        hog = rdzv.Store("hog")
        wait_until(lambda: peek(server, lambda core: not core.sessions))
        hog.set("key", "value")
        assert command("kv", "keys", "--job=other").wait() == 5
        assert "hog" in command("status").succeeds()
        command("abort", "idle").succeeds()
        command("abort", "hog", "--drop").succeeds()
        with pytest.raises(rdzv.JobClosed, match="an operator dropped it"):
            hog.get("key")
        assert command("kv", "keys", "--job=idle").succeeds() == ""
