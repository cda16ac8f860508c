"""The secret that a user has with no set-up."""

import os
import stat
from pathlib import Path

import pytest

import rdzv
import rendezvous
from rdzv.own_secret import own_secret_file
from rdzv.protocol.tokens import job_token
from rdzv.session.credentials import choose_token
from tests.support.processes import BIN
from tests.support.users import NOBODY, WITH_PYTHON, home_of_nobody


@pytest.fixture
def secret(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return tmp_path / "config/rdzv/token"


def test_64_hosts_that_start_at_once_make_one_private_secret(processes, secret):
    script = processes.python("""
        import os
        from rdzv.session.credentials import default_token
        os.umask(0)
        gate, opener = os.pipe()
        for _ in range(64):
            if not os.fork():
                os.close(opener)
                os.read(gate, 1)
                os.write(1, default_token("job").text.encode() + b"\\n")
                os._exit(0)
        os.close(opener)
        assert [os.wait()[1] for _ in range(64)] == [0] * 64
    """)
    assert script.succeeds() == secret.read_text() * 64
    assert (os.listdir(secret.parent), len(secret.read_text())) == (["token"], 65)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (secret, secret.parent)] == [0o600, 0o700]


def test_it_is_in_the_home_by_default(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", "relative")
    assert own_secret_file() == str(tmp_path / ".config/rdzv/token")


def test_one_that_others_can_read_is_refused(secret):
    own_secret_file()
    secret.chmod(0o644)
    secret.parent.chmod(0o755)
    with pytest.raises(ValueError, match=f"other users can read or change the secret in {secret}"):
        rdzv.Store("job")


@pytest.mark.parametrize("content", [bytes(65), b"", b"two\nlines\n"])
def test_one_that_is_damaged_is_refused_with_the_remedy(secret, content):
    Path(own_secret_file()).write_bytes(content)
    with pytest.raises(ValueError, match="delete it, and a new secret is made"):
        rdzv.Store("job")


def test_root_in_a_users_home_leaves_it_to_that_user(public, monkeypatch):
    for name, value in home_of_nobody(public).items():
        monkeypatch.setenv(name, str(value))
    assert own_secret_file() == str(public / "nobody/.config/rdzv/token")
    assert {each.stat().st_uid for each in (public / "nobody").rglob("*")} == {NOBODY}


def test_one_that_another_user_has_put_there_is_not_used(public, monkeypatch):
    monkeypatch.setattr("rdzv.own_secret._places", lambda: [(str(public), "planted"), (str(public), "next")])
    (public / "planted").mkdir()
    (public / "planted/token").write_text("known")
    for each in (public / "planted", public / "planted/token"):
        os.chown(each, NOBODY, NOBODY)
    assert own_secret_file() == str(public / "next/token")


@pytest.mark.parametrize("place", ["in /tmp", "nowhere"])
def test_with_no_usable_home_one_host_still_runs(processes, public, place):
    """It has a /tmp of its own."""
    mount = f'mount -t tmpfs -o mode={"1777" if place == "in /tmp" else "755"} none /var/tmp && exec "$@"'
    prelude = "import rdzv.own_secret as its, sys; places = its._places; "
    prelude += "its._places = lambda: [(base.replace('/tmp', '/var/tmp'), name) for base, name in places()]; "
    agent = (BIN / "python", "-c", prelude + "from rendezvous.cli.main import main; main()", "run")
    worker = ("sh", "-c", f"{BIN}/python -c 'import rdzv; rdzv.join().close()' && ls /var/tmp | wc -l")
    variables = {"HOME": "/nonexistent", "XDG_CONFIG_HOME": ""}
    child = processes.start("unshare", "-m", "sh", "-c", mount, "-", *WITH_PYTHON, *agent, *worker, env=variables)
    assert child.succeeds() == ("1\n" if place == "in /tmp" else "0\n")
    assert not Path("/nonexistent").exists()


def test_a_server_on_loopback_is_closed_to_another_user_until_they_have_a_token(processes, daemon, public):
    def as_nobody(*words, **variables):
        return processes.start(*WITH_PYTHON, BIN / "rdzv", *words, env=home_of_nobody(public) | variables)

    with rdzv.Store("job") as store:
        store.set("key", "value")
        for flags in ((), ("--insecure",)):
            refused = as_nobody("kv", "get", "key", "--job=job", *flags)
            assert (refused.wait(), refused.stdout) == (6, "")
            assert "the same RDZV_TOKEN, or pass --insecure" in refused.stderr
        token = processes.start(BIN / "rdzv", "token", "job").succeeds()
        assert as_nobody("kv", "get", "key", "--job=job", RDZV_TOKEN=token).succeeds().strip() == "value"
        assert as_nobody("kv", "keys", "--job=other", RDZV_TOKEN=token).wait() == 6


def test_a_worker_with_its_users_secret_can_still_open_that_users_other_jobs(server, monkeypatch):
    monkeypatch.setenv("RDZV_JOB", "job")
    monkeypatch.setenv("RDZV_TOKEN", job_token(Path(own_secret_file()).read_text().strip(), "job"))
    assert [rdzv.Store(job).keys() for job in ("job", "other")] == [[], []]


def test_an_open_server_needs_the_clients_consent(monkeypatch):
    with rendezvous.serve(insecure=True) as server:
        with pytest.raises(rdzv.AuthError, match="is open to anyone"):
            rdzv.Store("job", endpoint=server.endpoint).keys()
        assert rdzv.Store("job", endpoint=server.endpoint, insecure=True).keys() == []
        monkeypatch.setenv("RDZV_INSECURE", " True ")
        assert rdzv.Store("job", endpoint=server.endpoint).keys() == []


@pytest.mark.parametrize(
    ("variables", "token", "told"),
    [
        ({"RDZV_INSECURE": "maybe"}, None, "RDZV_INSECURE must be 1 or 0"),
        ({"RDZV_INSECURE": "1", "RDZV_TOKEN": "secret"}, None, "unset one"),
        ({}, "secret", "drop one"),
    ],
)
def test_settings_that_contradict_each_other_are_named(monkeypatch, variables, token, told):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=told):
        choose_token("job", token, insecure=token is not None)
