"""`rdzv-server --config`, and its log."""

import json

import pytest
from click.testing import CliRunner

import rdzv
from rendezvous.cli.server import main
from tests.support.processes import BIN
from tests.support.waiting import join_all, on_each

CONFIG = """\
port = 0
Token-File = "token"
state_dir = "state"
max-key-bytes = "1 KiB"
max-value-bytes = 10
max-request-keys = 1
"""


def test_a_file_from_windows_works_and_yields_to_variables_and_flags(processes, tmp_path):
    (folder := tmp_path / "etc").mkdir()
    (folder / "rdzv.toml").write_bytes(CONFIG.replace("\n", "\r\n").encode("utf-8-sig"))
    (folder / "token").write_text("s3cret\n")
    variables = {"RDZV_SERVER_MAX_VALUE_BYTES": 20, "RDZV_SERVER_MAX_REQUEST_KEYS": 2}
    links = dict.fromkeys(("RDZV_SERVER_PORT", "RDZV_SERVER_HTTP_PORT"), "tcp://10.0.0.1:1234")  # from Kubernetes
    daemon = processes.start(
        BIN / "rdzv-server", "--config=etc/rdzv.toml", "--max-request-keys=3", env=variables | links
    )
    with rdzv.Store("job", endpoint=daemon.expect(r"listening on (\S+)\n")[1], token="s3cret") as store:
        for limit, items in [(1024, {"k" * 1025: ""}), (20, {"k": bytes(21)}), (3, dict.fromkeys("abcd", ""))]:
            with pytest.raises(rdzv.LimitError, match=f"limit of {limit} "):
                store.multi_set(items)
    with pytest.raises(rdzv.AuthError):
        rdzv.Store("job", endpoint=daemon.expect(r"listening on (\S+)\n")[1]).keys()
    assert (folder / "state/state.db").exists()


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("http-prot = 1", "rdzv.toml has the unknown key 'http-prot': did you mean http-port?"),
        ("[server]\nport = 1", "unknown key 'server': all keys go at the top"),
        ("token = 's3cret'", "unknown key 'token': did you mean token-file?"),
        ("port = 'http'", "rdzv.toml: port: Input should be a valid integer"),
        ("http-port = true", "http-port is no switch"),
        ("state-dir = 5", "state-dir must be a path"),
        ("etcd = ['a', 'ftp://b']", "rdzv.toml: etcd: 'ftp://b' is not"),
        ("http-port = 1\nhttp_port = 2", "twice"),
        ("\nhost = localhost", "is not TOML: Invalid value (at line 2"),
    ],
)
def test_a_mistake_in_the_file_is_named(tmp_path, text, told):
    (tmp_path / "rdzv.toml").write_text(text)
    result = CliRunner().invoke(main, [f"--config={tmp_path}/rdzv.toml"], catch_exceptions=False)
    assert (result.exit_code, told in result.output, "s3cret" in result.output) == (2, True, False), result.output


@pytest.mark.parametrize("log_format", ["plain", " JSON"])
def test_the_log_has_one_line_for_each_event_whatever_its_text(processes, log_format):
    daemon = processes.server(f"--log-format={log_format}")
    groups = join_all(50, 'a "job"', endpoint=daemon.endpoint)
    groups[0].abort("forged\n2026-01-01 INFO line\x1b[2J", final=True)
    on_each(groups, rdzv.Group.leave)
    daemon.expect("failed: ", "stderr")
    lines = [line for line in daemon.stderr.splitlines() if "held up" not in line]
    assert (len(lines), "\x1b" in daemon.stderr) == (4, False)
    if log_format != "plain":
        events = [(line["event"], line.get("job"), line["level"]) for line in map(json.loads, lines)]
        assert events == [
            ("serving", None, "info"),
            ("generation_sealed", 'a "job"', "info"),
            ("generation_ended", 'a "job"', "warning"),
            ("job_failed", 'a "job"', "warning"),
        ]
