"""`--warm`: a worker that was a standby sees what a cold one does, or the start is cold and the agent says why."""

import json
import os
import re
import signal
import sys

import pytest

from rendezvous.agent.workers.warm.import_list import ImportList
from rendezvous.agent.workers.warm.standbys import parse_python
from tests.support.gangs import RDZV_ON_A_SLOW_DISK
from tests.support.processes import is_gone, python
from tests.support.programs import need
from tests.support.waiting import wait_until

READY = "ready for a warm start"
# It tells all that it can see of itself, and then acts on a file that names its generation.
PROGRAM = """
import json, os, signal, sys, time
was_imported = [name for name in ("library", "lazy", "own") if name in sys.modules]
{before}
import library, own
def work():
    import lazy
work()
opened = [os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd")]
signal.signal(signal.SIGUSR1, lambda *_: print("got USR1"))
facts = dict(
    name=__name__, file=globals().get("__file__"), argv=sys.argv, path=sys.path, flags=str(sys.flags), cwd=os.getcwd(),
    frames=sys._getframe().f_back and sys._getframe().f_back.f_code.co_name,
    variables=dict(os.environ), environ=str(type(os.environ)), finders=list(map(str, map(type, sys.meta_path))),
    handlers=[str(signal.getsignal(each))[:20] for each in signal.valid_signals()],
    mask=list(signal.pthread_sigmask(0, [])),
    streams=[(each.seekable(), each.isatty(), each.line_buffering) for each in (sys.stdin, sys.stdout, sys.stderr)],
    descriptors=sorted(each.split("/")[-1][:4] for each in opened if "/rdzv-" not in each and "/fd" not in each),
    scheduler=os.sched_getscheduler(0), nice=os.nice(0),
    oom=open("/proc/self/oom_score_adj").read(), leads_session=os.getsid(0) == os.getpid(),
    seen=getattr(library, "seen", None),
)
generation = os.environ["RDZV_GENERATION"]
print("generation", generation, json.dumps([was_imported, own.VERSION, os.getpid(), facts]))
while not os.path.exists("finish"):
    if os.path.exists("raise-" + generation):
        raise ValueError("bad batch")
    time.sleep(0.01)
"""
PER_GENERATION = re.compile(r"RDZV_(PROBE_.*|GENERATION)|MASTER_PORT|TORCHELASTIC_(ERROR_FILE|RESTART_COUNT)")


@pytest.fixture
def project(tmp_path, monkeypatch):
    def write(library="", before=""):
        (installed := tmp_path / "site-packages").mkdir(exist_ok=True)
        (installed / "library.py").write_text(f"import os, sys\n{library}\n")
        (installed / "lazy.py").write_text("")
        (tmp_path / "own.py").write_text("VERSION = 1")
        (tmp_path / "train.py").write_text(PROGRAM.replace("{before}", before))
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(installed), *os.environ.get("PYTHONPATH", "").split()]))
        monkeypatch.setenv(
            "PYTHONDONTWRITEBYTECODE", "1"
        )  # A new __pycache__ would look like a newly installed package.

    return write


def report(agent, generation, rank=0):
    return json.loads(agent.expect(rf"^\[{rank}\] generation {generation} (.*)\n")[1])


def fail(processes, generation):
    (processes.folder / f"raise-{generation}").touch()


@pytest.mark.parametrize(
    "command", [["train.py"], [sys.executable, "-uX", "utf8", "-m", "train"]], ids=["script", "-m"]
)
@pytest.mark.cases(quick=1)
def test_a_warm_worker_sees_what_a_cold_one_does(processes, project, command):
    project("print('the library speaks', file=sys.stderr); seen = os.environ['LOCAL_RANK']")
    agent = processes.agent("--warm", "--nproc-per-node", 2, worker=[*command, "--lr", "0.1", "a b"])
    agent.expect(f"{READY}, with 2 workers of [1-9]", "stderr")
    fail(processes, 1)
    for rank in range(2):
        cold, warm = (report(agent, generation, rank) for generation in (1, 2))
        assert (cold[:2], warm[:2]) == ([[], 1], [["library", "lazy"], 1])
        variables = [each[3].pop("variables") for each in (cold, warm)]
        differing = {name for name, _ in variables[0].items() ^ variables[1].items()}
        assert variables[0].keys() == variables[1].keys()
        assert all(map(PER_GENERATION.fullmatch, differing))
        assert (variables[1]["TORCHELASTIC_RESTART_COUNT"], warm[3]) == ("1", cold[3])
    assert agent.stderr.count("[1] the library speaks") == 2

    agent.signal(signal.SIGUSR1)
    wait_until(lambda: agent.stdout.count("got USR1") == 2)
    fail(processes, 2)
    agent.expect("generation 2 .* ended: .* exited with code 1: ValueError: bad batch$", "stderr")
    assert not re.search(r"sitecustomize|_rdzv_", agent.stderr)
    (processes.folder / "finish").touch()
    assert agent.wait() == 0


def test_a_spare_learns_from_the_others_and_starts_warm(node, processes, project):
    project()
    first = node(0, 1, "--warm", worker=["train.py"])
    report(first, 1)
    (spare := node(1, 1, "--warm", worker=["train.py"])).expect(READY, "stderr")
    first.signal(signal.SIGTERM)
    assert report(spare, 2)[0] == ["library", "lazy"]


@pytest.mark.parametrize(
    ("library", "before", "reason"),
    [
        ("seen = os.getenv('RANK')", "", "library reads RANK as it is imported, which differs for each worker"),
        ("seen = os.getenv('ROLE_NAME')", "", "library reads ROLE_NAME as it is imported"),
        (
            "seen = os.getenv('HOME_OF')",
            "os.environ['HOME_OF'] = 'x'",
            "library reads HOME_OF as it is imported, and your",
        ),
        ("seen = os.environ.copy().get('RANK')", "", "library reads RANK as it is imported"),
        ("kept = dict(os.environ.items()); seen = 1", "", "library reads RANK as it is imported"),
        ("seen = [int(v) for k, v in os.environ.items() if k == 'RANK']", "", "library reads RANK as it is imported"),
        ("seen = str(os.environb.get(b'RANK'))", "", "library reads RANK as it is imported"),
        ("import own", "", "a library imports your own module own"),
        (
            "assert sys.modules['__main__'].os",
            "",
            "the import of library fails before the program has begun: AttributeError",
        ),
    ],
    ids=[
        *("the rank", "another variable", "the program's variable", "a copy", "kept items", "a used item", "as bytes"),
        *("the user's module", "an error"),
    ],
)
@pytest.mark.cases(quick=2)
def test_a_library_that_would_be_wrong_makes_it_cold(processes, project, library, before, reason):
    project(library, before)
    agent = processes.agent("--warm", worker=["train.py"])
    agent.expect(f"{READY}|every start is cold", "stderr")
    for generation in (1, 2):
        fail(processes, generation)
        later, first = report(agent, generation + 1), report(agent, 1)
        assert (later[0], later[3]["seen"], later[3]["scheduler"]) == ([], first[3]["seen"], os.SCHED_OTHER)
    assert agent.stderr.count("cold") == 1
    assert f"every start is cold in spite of --warm, as {reason}" in agent.stderr


def test_a_variable_that_the_program_sets_after_the_import_does_no_harm(processes, project):
    project("seen = os.getenv('HOME_OF')", "import library; os.environ['HOME_OF'] = 'x'")
    (agent := processes.agent("--warm", worker=["train.py"])).expect(READY, "stderr")
    fail(processes, 1)
    assert report(agent, 2)[0] == ["library", "lazy"]


def test_a_variable_that_only_another_rank_sets_counts_too(processes, project):
    project("seen = os.getenv('QUIET')", "os.environ['RANK'] == '1' and os.environ.update(QUIET='1')")
    agent = processes.agent("--warm", "--nproc-per-node", 2, worker=["train.py"])
    agent.expect("every start is cold in spite of --warm, as library reads QUIET", "stderr")


def test_a_library_that_picks_its_own_variables_out_of_all_stays_warm(processes, project):
    """As tqdm does."""
    project("seen = {k: v for k, v in os.environ.items() if k.startswith('LIBRARY_')}")
    (agent := processes.agent("--warm", worker=["train.py"], env={"LIBRARY_X": 1})).expect(READY, "stderr")
    fail(processes, 1)
    assert (report(agent, 2)[0], report(agent, 2)[3]["seen"]) == (["library", "lazy"], {"LIBRARY_X": "1"})


def test_native_code_that_may_read_the_rank_makes_it_cold(processes, project, tmp_path):
    need("gcc")
    (tmp_path / "rank.c").write_text('#include <stdlib.h>\nchar *rank(void) { return getenv("RANK"); }')
    processes.start("gcc", "-shared", "-fPIC", "-o", "librank.so", "rank.c").succeeds()
    project("import ctypes; native = ctypes.CDLL('./librank.so')")
    processes.agent("--warm", worker=["train.py"]).expect(
        "cold in spite of --warm, as librank.so may read RANK", "stderr"
    )


@pytest.mark.parametrize("patch", ["json.tag = 'patched'", "setattr(json, 'tag', 'patched')", "import patches"])
@pytest.mark.cases(quick=1)
def test_a_library_that_comes_after_the_programs_own_changes_is_left_to_the_worker(processes, project, tmp_path, patch):
    project("import json; seen = getattr(json, 'tag', None)", f"import lazy\n{patch}")
    (tmp_path / "patches.py").write_text("import json\njson.tag = 'patched'")
    (agent := processes.agent("--warm", worker=["train.py"])).expect(READY, "stderr")
    fail(processes, 1)
    assert (report(agent, 2)[0], report(agent, 2)[3]["seen"]) == (["lazy"], "patched")
    assert re.search(r"a warm start has only the imports that come before \S+\.py:\d", agent.stderr)


@pytest.mark.parametrize("file", ["train.py", "own.py"])
@pytest.mark.cases(quick=1)
def test_an_edit_makes_one_start_cold(processes, project, tmp_path, file):
    project()
    (agent := processes.agent("--warm", worker=["train.py"])).expect(READY, "stderr")
    (tmp_path / file).write_text((tmp_path / file).read_text() + "\n# edited")
    fail(processes, 1)
    assert report(agent, 2)[0] == []
    agent.expect("this start is cold after all, as your code has changed", "stderr")
    wait_until(lambda: any(each.pid != report(agent, 2)[2] for each in standbys_of(agent)))


def test_a_worker_that_sets_a_variable_too_late_begins_again_cold(processes, project, tmp_path):
    project("seen = os.getenv('NEW')", "os.path.exists('resume') and os.environ.update(NEW='1')")
    (agent := processes.agent("--warm", worker=["train.py"])).expect(READY, "stderr")
    (tmp_path / "resume").touch()
    fail(processes, 1)
    assert (report(agent, 2)[0], report(agent, 2)[3]["seen"]) == ([], "1")
    agent.expect("a warm worker has set NEW, which its libraries had read before", "stderr")


@pytest.mark.parametrize(
    ("file", "before", "reason"),
    [
        (
            "vendor/site-packages/lazy.py",
            "sys.path.insert(0, 'vendor/site-packages')",
            "the workers have another copy of lazy",
        ),
        ("selectors.py", "import selectors", "a library imports your own module selectors"),
    ],
)
def test_a_module_that_the_program_finds_elsewhere_makes_it_cold(processes, project, tmp_path, file, before, reason):
    project(before=before)
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    processes.agent("--warm", worker=["train.py"]).expect(f"cold in spite of --warm, as {reason}", "stderr")


def test_no_standby_starts_cuda(processes, project, tmp_path):
    """This stands in for a CUDA build of PyTorch, which makes its context in that function."""
    project("import torch._C; torch._C._cuda_init()")
    (package := tmp_path / "site-packages/torch").mkdir()
    (package / "__init__.py").write_text("")
    (package / "_C.py").write_text("def _cuda_init(): print('context', file=open('contexts', 'a'))")
    agent = processes.agent("--warm", worker=["train.py"])
    agent.expect("every start is cold in spite of --warm, as a library uses the GPU as it is imported", "stderr")
    assert (tmp_path / "contexts").read_text() == "context\n"


def test_a_package_that_is_installed_meanwhile_makes_one_start_cold(processes, project, tmp_path):
    project()
    (agent := processes.agent("--warm", worker=["train.py"])).expect(READY, "stderr")
    (tmp_path / "site-packages/new.py").touch()
    fail(processes, 1)
    assert report(agent, 2)[0] == []
    agent.expect("this start is cold after all, as the installed packages have changed", "stderr")


@pytest.mark.parametrize(
    ("worker", "reason"),
    [
        (["sh", "-c", "echo ran; sleep 1"], "sh is not Python itself"),
        (
            [sys.executable, "-I", "-c", "import time; print('ran'); time.sleep(2)"],
            "this Python does not load the probe",
        ),
    ],
)
def test_another_kind_of_program_runs_once_and_cold(processes, worker, reason):
    agent = processes.agent("--warm", worker=worker)
    assert (agent.succeeds(), agent.stderr.count(f"cold in spite of --warm, as {reason}")) == ("[0] ran\n", 1)


def test_too_little_memory_makes_it_cold(processes, project):
    project()
    short = python("""
        from rendezvous.agent.workers.warm import starts
        from rendezvous.cli.main import main
        starts.rooms = lambda rooms=starts.rooms: [next(rooms())._replace(free=7 * 10**8)]
        main(["run", "--prefix", "--max-restarts=1", "--warm", "train.py"])
    """)
    agent = processes.start(*short)
    agent.expect(
        "the next start will be cold, as too little memory is free: 700 MB, and warm workers need 800\n", "stderr"
    )
    fail(processes, 1)
    assert report(agent, 2)[0] == []


def standbys_of(agent):
    return [each for each in agent.tree() if "RDZV_STANDBY_SOCKET" in each.environ()]


def test_a_standby_is_the_first_to_be_killed_and_its_death_is_no_failure(processes, project):
    project()
    (agent := processes.agent("--warm", worker=["train.py"])).expect(READY, "stderr")
    (standby,) = standbys_of(agent)
    with open(f"/proc/{standby.pid}/oom_score_adj") as score:
        assert (score.read(), os.sched_getscheduler(standby.pid)) == ("1000\n", os.SCHED_BATCH)
    standby.kill()
    agent.expect("the next start will be cold, as a warm worker has died", "stderr")
    fail(processes, 1)
    assert report(agent, 2)[0] == []
    agent.expect("generation 1 .* ended: .*bad batch$", "stderr")
    wait_until(lambda: standbys_of(agent))


def test_a_standby_that_dies_just_as_it_becomes_a_worker_is_a_failure(processes, project):
    project()
    agent = processes.start(*RDZV_ON_A_SLOW_DISK, "run", "--warm", "--max-restarts=1", "train.py")
    agent.tell()
    agent.expect(READY, "stderr")
    (standby,) = standbys_of(agent)
    fail(processes, 1)
    agent.expect("(?s)waiting for the disk.*waiting for the disk")
    standby.kill()
    wait_until(lambda: not standby.is_running())
    agent.tell()
    assert agent.wait() == 1
    assert f"rank 0 (pid {standby.pid}) was killed by SIGKILL" in agent.stderr


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM, None], ids=["KILL", "TERM", "the job's end"])
@pytest.mark.cases(quick=1)
def test_no_standby_outlives_its_agent_and_no_file_is_left(processes, project, tmp_path, number):
    project()
    (temporary := tmp_path / "tmp").mkdir()
    (agent := processes.agent("--warm", worker=["train.py"], env={"TMPDIR": temporary})).expect(READY, "stderr")
    fail(processes, 1)
    report(agent, 2)
    wait_until(lambda: len(standbys_of(agent)) == 2)  # The worker still shows the variables that it began with.
    family = agent.tree()
    agent.signal(number) if number else (tmp_path / "finish").touch()
    wait_until(lambda: all(map(is_gone, family)))
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize(
    ("command", "parsed"),
    [
        ("python3.12 -u train.py -m x", (["python3.12", "-u"], None)),
        ("/venv/bin/python -Bmpackage.train", (["/venv/bin/python", "-B"], "package")),
        ("python -W error -c pass", (["python", "-W", "error"], None)),
        *((command, None) for command in ("python", "python -", "python --version", "bash train.py")),
    ],
)
def test_pythons_options_are_told_from_the_program(command, parsed):
    assert parse_python(command.split()) == parsed


def test_a_list_from_the_server_names_only_modules_and_not_the_program():
    imports = ImportList("titan")
    imports.add("torch.nn\npip.__main__\nos; exit()\n\ntitan /a b.py\ntitan.model\ntorch.nn\n$HF_HOME\n!own\n")
    assert imports.text() == "torch.nn\n!titan\n$HF_HOME\n!own\n"
