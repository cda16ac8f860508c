"""The files under `--log-dir`."""

import rendezvous
from tests.support.waiting import wait_until


def logs(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("rank-*.stdout")}


def test_log_dir_gets_a_file_for_each_rank_and_generation_and_the_jobs_name_is_no_path(processes, tmp_path):
    worker = "echo out $RDZV_GENERATION; echo err >&2; [ $RDZV_GENERATION = 2 ]"
    agent = processes.agent("--job", "../up", "--log-dir", "logs/new", worker=worker)
    assert agent.succeeds() == ""
    files = {str(path.relative_to(tmp_path)): path.read_text() for path in tmp_path.rglob("rank-*")}
    assert files == {
        f"logs/new/%2E.%2Fup/generation-{generation}/rank-0.{stream}": text
        for generation in (1, 2)
        for stream, text in [("stdout", f"out {generation}\n"), ("stderr", "err\n")]
    }


def test_output_that_cannot_be_logged_is_not_lost(processes, tmp_path):
    (tmp_path / "local/generation-1").mkdir(parents=True)
    (tmp_path / "local/generation-1/rank-0.stdout").symlink_to("/dev/full")
    agent = processes.agent("--log-dir", ".", worker="echo precious")
    assert (agent.succeeds(), "No space left" in agent.stderr) == ("[0] precious\n", True)


def test_runs_that_follow_each_other_get_folders_of_their_own(processes, tmp_path):
    processes.agent("--log-dir", ".", worker="echo first").succeeds()
    second = processes.agent("--log-dir", ".", worker="echo second; [ $RDZV_GENERATION = 2 ]")
    second.succeeds()
    assert second.stderr.count("so these go to local/run-2\n") == 1
    assert logs(tmp_path / "local") == {
        "generation-1/rank-0.stdout": "first\n",
        "run-2/generation-1/rank-0.stdout": "second\n",
        "run-2/generation-2/rank-0.stdout": "second\n",
    }


def test_runs_side_by_side_keep_to_their_folders(processes, tmp_path):
    worker = "echo $WORD; until [ -e go ]; do sleep 0.01; done; [ $RDZV_GENERATION = 2 ]"
    agents = [processes.agent("--log-dir", ".", worker=worker, env={"WORD": word}) for word in "ab"]
    wait_until(lambda: len(logs(tmp_path)) == 2)
    (tmp_path / "go").touch()
    assert [agent.wait() for agent in agents] == [0, 0]
    files = logs(tmp_path / "local")
    runs = [[files.pop(f"{run}generation-{number}/rank-0.stdout") for number in (1, 2)] for run in ("", "run-2/")]
    assert (sorted(runs), files) == ([["a\n", "a\n"], ["b\n", "b\n"]], {})


def test_hosts_share_a_runs_folder_when_generation_numbers_repeat(processes, tmp_path):
    (old := tmp_path / "job/generation-1").mkdir(parents=True)
    (old / "rank-0.stdout").write_text("with no mark\n")
    with rendezvous.serve() as server:
        options = ("--job", "job", "--endpoint", server.endpoint, "--nnodes", "1:2", "--last-call", 0, "--log-dir", ".")
        worker = "echo $WORLD_SIZE; [ $WORLD_SIZE = 2 ] || exec sleep 600"
        first = processes.agent(*options, worker=worker)
        wait_until(lambda: "1\n" in logs(tmp_path).values())
        assert (processes.agent(*options, worker=worker).wait(), first.wait()) == (0, 0)
    with rendezvous.serve() as server:
        options = ("--job", "job", "--endpoint", server.endpoint, "--nnodes", 2, "--log-dir", ".")
        assert [agent.wait() for agent in [processes.agent(*options, worker="echo last") for _ in "ab"]] == [0, 0]
    assert logs(tmp_path / "job") == {
        "generation-1/rank-0.stdout": "with no mark\n",
        "run-2/generation-1/rank-0.stdout": "1\n",
        "run-2/generation-2/rank-0.stdout": "2\n",
        "run-2/generation-2/rank-1.stdout": "2\n",
        "run-3/generation-1/rank-0.stdout": "last\n",
        "run-3/generation-1/rank-1.stdout": "last\n",
    }
