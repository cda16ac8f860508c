import json
import socket

from click.testing import CliRunner

import rdzv
import rendezvous
from rdzv.host import free_port
from rdzv.protocol.tokens import job_token
from rendezvous.cli.doctor import doctor
from tests.support.certificates import Certificates
from tests.support.processes import BIN


def troubles(*arguments, **variables):
    """The exit code, and each check that is not ok with what it says."""
    unset = dict.fromkeys(rdzv.tls.VARIABLES)  # so that the runner puts them back
    result = CliRunner().invoke(doctor, ["--json", *arguments], env=unset | variables, catch_exceptions=False)
    found = [each for each in json.loads(result.output) if each["verdict"] != "ok"]
    assert all(each["mend"] for each in found)
    return result.exit_code, {each["check"]: f"{each['text']}; {each['mend']}" for each in found}


def only(check, code, *arguments, **variables):
    exit_code, found = troubles(*arguments, **variables)
    assert (exit_code, list(found)) == (code, [check])
    return found[check]


def test_a_sound_setting_passes_every_check(server, command):
    lines = [line.split()[:2] for line in command("doctor", "--size=100").succeeds().splitlines()]
    checks = ["endpoint", "DNS", "connection", "TLS", "token", "version", "address", "descriptors", "backlog"]
    assert lines == [["ok", check] for check in checks]


def test_the_way_to_the_server(server, monkeypatch):
    closed = f"127.0.0.1:{free_port()}"
    assert "RDZV_ENDPOINT" in only("endpoint", 2, "--endpoint=host:port")
    assert "RDZV_TTL" in only("settings", 2, RDZV_TTL="abc")
    assert "not UTF-8" in only("settings", 2, RDZV_TOKEN="\udcff")
    assert "start rdzv-server there" in only("connection", 4, f"--endpoint={closed}")
    assert only("connection", 0, f"--endpoint={closed},{server.endpoint}")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        assert "was silent" in only("server", 4, f"--endpoint=127.0.0.1:{mute.getsockname()[1]}", "--timeout=0.1")

    def no_such_name(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", no_such_name)
    assert "the look-up of head.invalid failed" in only("DNS", 4, "--endpoint=head.invalid")


def test_tls_and_the_token(tmp_path, monkeypatch):
    files = Certificates(tmp_path)
    with rendezvous.serve(token="s3cret", tls_cert=files.server) as server:
        monkeypatch.setenv("RDZV_ENDPOINT", server.endpoint)
        trusted, token = f"--tls-ca={files.ca}", job_token("s3cret", "job")
        assert "the server needs TLS" in only("TLS", 6)
        assert "not trusted" in only("TLS", 6, "--tls")
        assert "cannot read" in only("TLS", 2, RDZV_TLS_CA=str(tmp_path / "absent"))
        assert "has another token" in only("token", 6, trusted)
        assert "pass --job" in only("token", 6, trusted, RDZV_TOKEN=token)
        assert troubles(trusted, "--job=job", RDZV_TOKEN=token) == (0, {})


def test_the_version_and_the_address(server, monkeypatch):
    assert "is no address of this host" in only("address", 0, "--address=192.0.2.1")
    monkeypatch.setattr(rdzv, "__version__", "9.9")
    assert only("version", 0).startswith("9.9 here, 0.")


def test_the_limits_for_a_size(processes):
    limited = ("sh", "-c", 'ulimit -n 200 && exec "$@"', "sh", BIN / "rdzv-server")
    daemon = processes.server("--backlog=16", "--max-job-members=300", command=limited)
    code, found = troubles(f"--endpoint={daemon.endpoint}", "--size=500")
    assert (code, list(found)) == (5, ["descriptors", "backlog", "size"])
    assert "raise its hard limit to 564" in found["descriptors"]
    assert "net.core.somaxconn=500" in found["backlog"]
    assert list(troubles(f"--endpoint={daemon.endpoint}", "--size=136")[1]) == ["backlog"]
