"""Times, sizes and tokens, as people type them."""

import math

import pytest
from pydantic import ValidationError

import rdzv
import rendezvous
from rdzv.session.arguments import parse_seconds
from rdzv.session.credentials import token_in_file
from rendezvous import Settings
from tests.support.processes import BIN

TIMES = {"90": 90, " 90s\r": 90, "5m": 300, "1.5h": 5400, "7d": 604800, "1h30m": 5400, "10 Min": 600, "'5m'": 300}
TIMES |= {"250ms": 0.25, ".5": 0.5, "1e3": 1000, "INF": math.inf, "never": math.inf}


@pytest.mark.parametrize(("text", "seconds"), TIMES.items())
def test_a_time_means_the_same_to_the_client_and_the_server(text, seconds):
    assert parse_seconds(text) == Settings(idle_job_seconds=text).idle_job_seconds == seconds


@pytest.mark.parametrize("text", ["", "m", "-1", "nan", "1,5h", "1,000", "5x", "1h30", "1:30", "5 m s", "٣"])
def test_what_is_no_time_is_refused_with_examples(text):
    with pytest.raises(ValueError, match="is not a time, such as 90, 90s, 5m"):
        parse_seconds(text)


@pytest.mark.parametrize(
    ("text", "size"),
    {
        "1,000,000,000": 10**9,
        "1_000_000": 10**6,
        "512Mi": 2**29,
        "1.5GiB": 3 * 2**29,
        "2 gb": 2 * 10**9,
        "8k": 8000,
    }.items(),
)
def test_a_size(text, size):
    settings = Settings(max_job_bytes=text, max_frame_bytes=text)
    assert settings.max_job_bytes == settings.max_frame_bytes == size


@pytest.mark.parametrize("text", ["1,5GiB", "1,024MiB", "1,00", "1 000 000", "1e9", "1GiB!", "1.000.000", "big"])
def test_what_could_be_misread_as_a_size_is_refused(text):
    with pytest.raises(ValidationError, match="is no size, such as"):
        Settings(max_job_bytes=text)


def test_the_server_takes_them_in_a_flag_a_variable_and_a_file(processes):
    (processes.folder / "server.toml").write_text('record-seconds = "7d"\nmax-value-bytes = "1Ki"')
    variables = {"RDZV_SERVER_STALL_SECONDS": "5m", "HOME": processes.folder}
    server = processes.server(
        "--config=~/server.toml", "--max-sessions=100,000", "--idle-job-seconds=2h", env=variables
    )
    with rdzv.Store("job", endpoint=server.endpoint) as store, pytest.raises(rdzv.LimitError, match="limit of 1024"):
        store.set("key", bytes(1025))
    refused = processes.start(BIN / "rdzv-server", "--max-job-bytes=1,5GiB")
    assert (refused.wait(), "--max-job-bytes: '1,5GiB' is no size" in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    "text",
    [
        "a=b==",
        '"a=b=="\r\n',
        "\ufeffRDZV_TOKEN=a=b==\n",
        "# for the cluster\n\na=b==\n",
        "RDZV_ENDPOINT=head\nexport RDZV_TOKEN='a=b=='  # rotated in May\n",
        "a=b== # prod",
        "TOKEN=a=b==",
        'RDZV_TOKEN="a=b==";',
    ],
)
def test_a_token_file(tmp_path, text):
    (tmp_path / "token").write_text(text, "utf-8")
    assert token_in_file(tmp_path / "token") == "a=b=="


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("one\ntwo", "several lines"),
        ("RDZV_TOKEN=", "no token"),
        ('""', "no token"),
        ("# put your token here", "no token"),
    ],
)
def test_a_file_without_one_token_is_refused(tmp_path, text, told):
    (tmp_path / "token").write_text(text)
    with pytest.raises(ValueError, match=told):
        token_in_file(tmp_path / "token")


def test_quotes_around_the_variable_are_no_part_of_the_token(monkeypatch):
    monkeypatch.setenv("RDZV_TOKEN", '"secret"')
    with rendezvous.serve(token="secret") as server, rdzv.Store("job", endpoint=server.endpoint) as store:
        assert store.add("n") == 1
