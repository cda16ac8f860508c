"""What an agent writes, in a folder that everyone can write to."""

import os
import subprocess

import pytest

from rdzv.protocol.tokens import job_token
from rdzv.session.masking import hide, masked
from rendezvous.agent.private_files import PrivatePath
from rendezvous.agent.workers.sinks import LogFile, Sink
from tests.support.manual import shown
from tests.support.processes import BIN, python
from tests.support.users import AS_NOBODY, readable_by_nobody
from tests.support.waiting import wait_until

FAILS_ONCE = python("""
    import os, sys
    print("secret")
    open(os.environ["TORCHELASTIC_ERROR_FILE"], "w").write("secret")
    print("ready", file=sys.stderr)
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        input()
    raise OSError("secret")
""")


def start(processes, *flags, **options):
    agent = processes.plain_agent("--job=bert", "--max-restarts=1", *flags, worker=FAILS_ONCE, **{"umask": 0} | options)
    agent.expect("ready", "stderr")
    return agent


def end(agent):
    agent.tell()
    assert agent.wait() == 1


def files_in(folder):
    return sorted(path.name for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("flags", [["--log-dir=.", "--tee=3"], ["--tee=3"], ["--warm"]], ids=" ".join)
def test_no_other_user_can_read_it_whatever_the_umask(processes, public, flags):
    public.chmod(0o1777)
    agent = start(processes, *flags, cwd=public, env={"TMPDIR": public, "TORCHELASTIC_ERROR_FILE": public / "error"})
    assert (bool(files_in(public)), readable_by_nobody(public)) == (True, [])
    end(agent)
    assert ("error" in files_in(public), readable_by_nobody(public)) == (True, [])


def test_a_folder_that_another_user_puts_in_its_place_gets_nothing(processes, public):
    agent = start(processes, f"--log-dir={public}", "--tee=3", env={"TMPDIR": public})
    (folder,) = public.iterdir()
    swap = f"mv {folder} {public}/moved && mkdir -p {folder}/attempt_1/0 && ln -s {public}/target {folder}/record.txt"
    subprocess.run([*AS_NOBODY, "sh", "-c", swap], check=True)
    end(agent)
    assert set(files_in(folder)) <= {"error.json"}  # The worker writes that one itself, as under torchrun.
    assert not (public / "target").exists()
    assert "secret" in (public / "moved/attempt_1/0/stdout.log").read_text()
    assert "secret" in (public / "moved/record.txt").read_text()


@pytest.mark.parametrize("plant", ["ln -s target error", "umask 0; touch error"])
def test_an_error_file_that_another_user_has_planted_gets_nothing(processes, public, plant):
    subprocess.run([*AS_NOBODY, "sh", "-c", plant], check=True, cwd=public)
    agent = processes.plain_agent(worker="exit 1", env={"TORCHELASTIC_ERROR_FILE": public / "error"})
    assert (agent.wait(), "cannot write TORCHELASTIC_ERROR_FILE" in agent.stderr) == (1, True)
    assert not [path for path in public.iterdir() if path.exists() and path.read_text()]


def test_a_team_can_be_let_in_while_the_job_runs(processes, public):
    agent = start(processes, "--log-dir=logs", "--tee=3", cwd=public, umask=0o077)
    (public / "logs").chmod(0o755)
    shown("security.md", "chgrp").replacing({"team": 65534}).run(processes, cwd=public)
    end(agent)
    assert readable_by_nobody(public) == files_in(public)
    assert readable_by_nobody(public).count("stdout.log") == 2


def test_a_sidecars_own_folder_is_private_and_so_is_the_token_in_a_volume(server, processes, public):
    (public / "mounted").mkdir()
    for name in ("made", "mounted"):
        flags = f"--job={name}", f"--dir={public / name}", "--http-port=0", "--join-at-once"
        processes.start(BIN / "rdzv", "sidecar", *flags)
        wait_until((public / name / "ranks.json").exists)
    assert readable_by_nobody(public / "made") == []
    assert set(files_in(public / "mounted")) - set(readable_by_nobody(public / "mounted")) == {"token"}


def test_a_token_is_kept_out_of_a_log_wherever_the_stream_is_cut(tmp_path):
    hide(secret := "a1b2c3" * 5)
    text = f"A={secret} \udcff B={job_token(secret, 'job')}".encode(errors="surrogateescape")
    folder = PrivatePath.new_folder("", tmp_path)
    for cut in range(len(text)):
        log = LogFile(folder / str(cut), None, Sink())
        log.write(text[:cut])
        log.write(text[cut:])
        log.close()
    os.close(folder.descriptor)
    assert {path.read_bytes() for path in folder.root.iterdir()} == {b"A=[token] \xff B=[token]"}


def test_a_part_of_a_token_is_masked_and_ordinary_text_is_not():
    hide("1234")
    hide(token := job_token("another secret", "job"))
    ordinary = f"step 1234 in job.48213.20260301 at {'ab' * 32}"
    assert masked(ordinary) == ordinary
    assert masked(f"RDZV_TOKEN=1234 \x1b[0m{token[6:46]}\n{token[46:]}") == "RDZV_TOKEN=[token] \x1b[0m[token]\n[token]"
