"""The files under `--log-dir`."""


def logs(folder):
    return {path.parts[-3:]: path.read_text() for path in folder.rglob("std*.log")}


def test_each_attempt_has_its_files_and_the_jobs_name_is_no_path(processes, tmp_path):
    worker = "echo out $RDZV_GENERATION; echo err >&2; [ $RDZV_GENERATION = 2 ]"
    agent = processes.agent("--job", "../up", "--log-dir", "logs/new", "--redirects", 3, worker=worker)
    assert agent.succeeds() == ""
    [folder] = tmp_path.glob("logs/new/%2E.%2Fup_*")
    assert logs(folder) == {
        (f"attempt_{attempt}", "0", f"{stream}.log"): text
        for attempt in (0, 1)
        for stream, text in [("stdout", f"out {attempt + 1}\n"), ("stderr", "err\n")]
    }


def test_a_log_folder_alone_gets_the_record_and_leaves_the_output_on_the_console(processes, tmp_path):
    agent = processes.plain_agent("--log-dir", "logs", worker="echo out")
    assert (agent.succeeds(), logs(tmp_path), "--tee 3 adds the output" in agent.stderr) == ("out\n", {}, True)
    assert "job local: finished" in next(tmp_path.glob("logs/*/record.txt")).read_text()


def test_output_that_cannot_be_logged_is_not_lost(processes):
    worker = 'ln -s /dev/full "${TORCHELASTIC_ERROR_FILE%/*}/stdout.log"; echo precious'
    agent = processes.plain_agent("--log-dir", ".", "--redirects", 1, worker=worker)
    assert (agent.succeeds(), "No space left" in agent.stderr) == ("precious\n", True)


def test_runs_under_one_name_get_folders_of_their_own(processes, tmp_path):
    for word in ("first", "second"):
        processes.agent("--job", "job", "--log-dir", ".", "--redirects", 1, worker=f"echo {word}").succeeds()
    assert sorted(path.read_text() for path in tmp_path.glob("job_*/attempt_0/0/stdout.log")) == ["first\n", "second\n"]
