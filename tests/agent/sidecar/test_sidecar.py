"""`rdzv sidecar` and its wrapper, as the two containers of a pod. tests/deploy has them in real namespaces."""

import json
import os
import shutil
import signal
import socket
import urllib.error
import urllib.request
from itertools import count
from types import SimpleNamespace

import psutil
import pytest

import rdzv
import rdzv.aio
from rdzv.host import free_port
from rendezvous.agent.plan.agent import JoinOptions
from rendezvous.agent.sidecar import pod as pod_agent
from rendezvous.agent.watch import probe
from tests.agent.scripts import scripts
from tests.support.gangs import cause, finish, reduced
from tests.support.pods import UNTIL_FINISH, WRAPPER_NEEDS, Pod
from tests.support.processes import BIN, is_gone, python
from tests.support.waiting import in_background, join_all_aio, parked, peek, wait_until


def ask(url, method="GET"):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        reply = opener.open(urllib.request.Request(url, method=method))
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, json.load(reply) if "json" in reply.headers["Content-Type"] else reply.read()


@pytest.fixture
def pods(server, processes):
    indexes = count()
    return lambda number, *options, **settings: [
        Pod(processes, next(indexes), *options, **settings) for _ in range(number)
    ]


def running(gang, generation=1):
    """Each pod's command, once it runs with the pod's index for a rank."""
    return [psutil.Process(reduced(pod.main, generation, rank, len(gang))) for rank, pod in enumerate(gang)]


def started(gang, *arguments, **options):
    for pod in gang:
        pod.start_main(*arguments, **options)
    return running(gang)


def wait_for_spare(server):
    wait_until(lambda: peek(server, lambda core: len(core.jobs.by_name["job"].membership.queue)))


def succeed(processes, gang):
    return finish(processes, [pod.main for pod in gang])


@pytest.mark.parametrize(
    "image",
    [
        {},
        {"programs": WRAPPER_NEEDS},
        pytest.param({"shell": ("bash", "--posix")}, marks=pytest.mark.long),
        pytest.param({"shell": ("busybox", "sh")}, marks=pytest.mark.long),
    ],
    ids=["dash", "no setsid", "bash", "busybox"],
)
def test_a_failure_restarts_every_command_and_a_stopped_pod_spends_no_restart(pods, processes, image):
    gang = pods(2, "--nnodes", 2, "--max-restarts", 1)
    first = started(gang, **image)
    (processes.folder / "fail-1-1").touch()
    running(gang, 2)
    assert all(map(is_gone, first))
    assert cause(gang[0].sidecar, 1).endswith(
        "host node8 ('pod-1', node rank 1) failed: its command exited with code 7; "
        "the last line on its stderr: ValueError: bad batch"
    )
    assert "ValueError: bad batch" in gang[1].main.stderr

    gang[0].main.signal(signal.SIGTERM)
    assert gang[0].main.wait() == 143
    assert "node9 ('pod-0', node rank 0) left" in cause(gang[1].sidecar, 2)
    gang[0].says("stays out of the job until it is back")
    assert not (gang[0].volume / "ranks.json").exists()
    gang[0].start_main(**image)
    running(gang, 3)
    assert gang[0].ranks()["restarts"] == 1
    assert succeed(processes, gang)


def test_the_command_gets_its_variables_as_text_and_the_volume_no_token(processes):
    secret = {"RDZV_TOKEN": "the-secret"}
    job = "a 'b' \"c\" $(echo d) `echo e` \\ é"
    endpoint = processes.server(env=secret).endpoint
    pod = Pod(processes, 0, "--job", job, "--endpoint", endpoint, "--nproc-per-node", 2, env=secret)
    output = pod.start_main([shutil.which("env")], OMP_NUM_THREADS="8").succeeds()
    variables = dict(line.split("=", 1) for line in output.splitlines())
    expected = {
        "RDZV_JOB": job,
        "RDZV_DIR": str(pod.volume),
        "RDZV_ENDPOINT": endpoint,
        "RDZV_SIDECAR_URL": pod.url,
        "WORLD_SIZE": "2",
        "MASTER_PORT": str(pod.ranks()["master_port"]),
        "OMP_NUM_THREADS": "8",
        "PYTHONUNBUFFERED": "1",
    }
    assert expected.items() <= variables.items()
    assert "RDZV_HOST" not in variables
    assert (pod.ranks()["job"], pod.ranks()["worker_ranks"]) == (job, [0, 1])
    assert not [path for path in pod.volume.rglob("*") if path.is_file() and "the-secret" in path.read_text()]


def test_each_container_can_use_the_others_files_whatever_their_umasks(pods):
    umask = os.umask(0o077)
    try:
        (pod,) = pods(1)
        pod.start_main("exit 0").succeeds()
    finally:
        os.umask(umask)
    for_others = {path.name: path.stat().st_mode & 0o7 for path in pod.volume.rglob("*")}
    modules = [path.name for path in probe.SITE_FOLDER.glob("*.py")]
    readable = dict.fromkeys(("env", "ranks.json", "order", "lease", "report", "stderr", "request", *modules), 4) | {
        "probes": 7
    }
    writable = dict.fromkeys(("bell", "lifeline", "probe.json", "snapshots"), 6)
    assert for_others == {"run": 5, "probe": 5, "control": 7, "token": 0, **writable, **readable}


def test_a_topology_outranks_the_index(pods):
    gang = [pods(1, "--nnodes", 2, "--join-at-once", env={"RDZV_TOPOLOGY": rack})[0] for rack in ("rack10", "rack9")]
    assert [pod.ranks()["rank"] for pod in gang] == [1, 0]


def test_a_finished_command_waits_for_its_peers_and_runs_again_if_they_fail(pods, processes):
    early, late = gang = pods(2, "--nnodes", 2)
    early.start_main('echo "done in $RDZV_GENERATION"')
    reduced(late.start_main(), 1, 1, 2)
    early.main.expect("done in 1")
    (processes.folder / "fail-1-1").touch()
    early.main.expect("done in 2")
    assert succeed(processes, gang)


@pytest.mark.parametrize("code", [0, 1])
def test_spares_and_latecomers_exit_with_the_outcome(server, pods, processes, code):
    options = ("--nnodes", 1, "--max-restarts", 0, "--once")
    (member,) = pods(1, *options)
    started([member])
    (spare,) = pods(1, *options)
    spare.start_main()
    wait_for_spare(server)
    (processes.folder / ("fail-1-0" if code else "finish")).touch()
    assert (member.main.wait(), spare.main.wait()) == (code, code)
    (latecomer,) = pods(1, *options)
    assert latecomer.start_main().wait() == code
    assert spare.main.stdout == latecomer.main.stdout == ""
    if code:
        latecomer.says("has already failed: .*bad batch")


async def test_a_job_that_closes_just_before_a_latecomer_joins_still_gives_its_outcome(server, monkeypatch):
    monkeypatch.setattr(pod_agent, "_RECHECK_SECONDS", 1)  # well after the abort, which waits for a better cause
    members = await join_all_aio(2)

    async def join():
        await members[0].abort("bad data", final=True)
        return await rdzv.aio.join("job", size=2)

    agent = object.__new__(pod_agent.PodAgent)
    agent.session = SimpleNamespace(join=join)
    agent.join_options = JoinOptions(job="job", size=(2, 2), command=(), agree_on="-")
    with pytest.raises(rdzv.JobClosed, match=r"has already failed: .*bad data"):
        await agent._join_unless_closed()


@pytest.mark.parametrize("killed", [False, True], ids=["stopped", "killed"])
def test_a_spare_takes_a_lost_rank_and_the_pod_that_returns_is_the_spare(server, pods, processes, killed):
    (member,) = pods(1, "--rejoin-timeout", 0.5)
    started([member])
    (spare,) = pods(1)
    spare.start_main()
    wait_for_spare(server)
    if killed:
        member.main.end()
    else:
        member.main.signal(signal.SIGTERM)
    reduced(spare.main, 2, 0, 1)
    member.main.wait()
    member.start_main()
    wait_for_spare(server)
    assert succeed(processes, [member, spare])


def test_after_the_outcome_a_sidecar_stays_and_a_restarted_one_does_not_join(pods):
    (pod,) = pods(1)
    assert pod.start_main("echo ran").succeeds() == "ran\n"
    assert ask(f"{pod.url}/healthz")[0] == 200
    pod.sidecar.end()
    pod.start_sidecar()
    pod.says("already over")
    assert pod.start_main("echo ran").succeeds() == ""
    pod.sidecar.signal(signal.SIGTERM)
    assert pod.sidecar.wait() == 0

    (another,) = pods(1)  # without --once, the name is free for a new job
    assert another.start_main("echo $RDZV_GENERATION").succeeds() == "2\n"


def test_a_killed_main_container_is_a_death_and_its_successor_gets_new_ranks(pods, processes):
    gang = pods(2, "--nnodes", 2)
    started(gang)
    gang[1].main.end()
    assert "node8 ('pod-1', node rank 1) failed: its main container was killed" in cause(gang[0].sidecar, 1)
    gang[1].says("stays out of the job")
    gang[1].start_main()
    running(gang, 2)
    assert "generation 1" not in gang[1].main.stdout
    assert succeed(processes, gang)


def test_a_pod_with_no_main_container_takes_no_seat(server, pods, processes):
    late, killed, *others = pods(4, "--nnodes", 2)
    late.says("joins once its main container has started")
    killed.start_main()
    wait_until(lambda: parked(server) == 1)
    killed.main.end()
    killed.says("stays out of the job")
    wait_until(lambda: not parked(server))
    started(others[::-1])  # with no index below the size, their nodes order them
    assert succeed(processes, others)


def test_a_main_container_that_is_replaced_unseen_is_a_death_too(pods, processes):
    (pod,) = pods(1)
    started([pod])
    pod.sidecar.signal(signal.SIGSTOP)
    pod.main.end()
    pod.start_main()
    wait_until(lambda: "idle" in (pod.volume / "control/report").read_text())
    pod.sidecar.signal(signal.SIGCONT)
    running([pod], 2)
    assert "its main container was killed" in cause(pod.sidecar, 1)
    assert "generation 1" not in pod.main.stdout


def test_a_restarted_sidecar_kills_a_stubborn_command_and_its_children_before_it_joins(pods, processes):
    (pod,) = pods(1, "--stop-timeout", 0.2)
    (command,) = started([pod], f"trap '' TERM; sleep 600 & {UNTIL_FINISH}")
    family = [command, *command.children()]
    pod.sidecar.end()
    pod.start_sidecar()
    pod.says(r"killing what is left[\s\S]*generation 2")
    assert all(map(is_gone, family))
    running([pod], 2)
    assert succeed(processes, [pod])


def test_the_commands_children_get_their_time_to_stop(pods):
    (pod,) = pods(1)
    child = f"trap 'sleep 0.2; echo saved; exit' TERM; {UNTIL_FINISH}"
    started([pod], ["/bin/sh", "-c", '/bin/sh -c "$0"; exit', child])
    pod.main.signal(signal.SIGTERM)
    assert pod.main.wait() == 143
    assert "saved" in pod.main.stdout


SHELLS = [
    ("dash",),
    *(pytest.param(shell, marks=pytest.mark.long) for shell in [("bash", "--posix"), ("busybox", "sh")]),
]


@pytest.mark.parametrize("shell", SHELLS, ids=lambda shell: shell[0])
@pytest.mark.parametrize("script", scripts("TERM"))
@pytest.mark.cases(quick=3, long=9)
def test_a_program_gets_term_once_and_its_helpers_end_after_it(pods, script, shell):
    (pod,) = pods(1, "--stop-timeout", "inf")
    main = pod.start_main(script, shell, PYTHONUNBUFFERED=1)
    family = [psutil.Process(int(pid)) for pid in main.expect(r"ready (\d+) (\d+)\n").groups()]
    main.signal(signal.SIGTERM)
    assert (main.wait(), main.stdout.splitlines()[1:]) == (143, ["saved after SIGTERM with its helper"])
    assert wait_until(lambda: all(map(is_gone, family)))


@pytest.mark.long
@pytest.mark.parametrize("script", scripts("USR1"))
def test_usr1_reaches_the_program_once_and_kills_no_script(pods, script):
    (pod,) = pods(1, "--max-restarts", 0)
    pod.start_main(script).expect("ready")
    pod.main.signal(signal.SIGUSR1)
    assert pod.main.succeeds().splitlines()[1:] == ["saved after SIGUSR1 with its helper"]


def test_a_term_for_the_wrappers_group_and_the_sidecar_does_not_cut_the_time_short(pods, processes):
    (pod,) = pods(1, "--stop-timeout", "inf")
    save = "echo saving; until [ -e go ]; do sleep 0.01; done; echo saved >&2; exit"
    started([pod], f"trap '{save}' TERM; {UNTIL_FINISH}")
    os.killpg(pod.main.pid, signal.SIGTERM)
    pod.main.expect("saving")
    wait_until(lambda: pod.sidecar.signal(signal.SIGTERM) or "got SIGTERM again" in pod.sidecar.stderr)
    (processes.folder / "go").touch()
    assert (pod.main.wait(), pod.main.stderr.endswith("saved\n")) == (143, True)


def test_a_term_for_the_wrappers_group_does_not_end_the_writing_of_its_report(pods, processes):
    (pod,) = pods(1)
    (image := processes.folder / "-".join(WRAPPER_NEEDS)).mkdir()
    (image / "mv").write_text(f'#!/bin/sh\n[ ! -e armed ] || kill -TERM 0\nexec {shutil.which("mv")} "$@"\n')
    (image / "mv").chmod(0o755)
    pod.start_main(UNTIL_FINISH, programs=WRAPPER_NEEDS).expect("rank 0 of 1")
    (processes.folder / "armed").touch()
    pod.main.signal(signal.SIGTERM)
    assert (pod.main.wait(), "cannot write" in pod.main.stderr) == (143, False)


@pytest.mark.parametrize(
    ("options", "at_exit", "told"),
    [
        ((), "os.write, 2, b'noise'", "exited with code 1: ValueError: real"),
        (("--no-probe",), "os.write, 2, b'noise'", "exited with code 1; the last line on its stderr: noise"),
        (
            ("--stop-timeout", 0.1, "--linger-timeout", 1),
            "time.sleep, 600",
            "had not exited 1 s after its main thread ended with ValueError: real",
        ),
    ],
    ids=["probe", "no probe", "it does not exit"],
)
def test_the_cause_is_the_commands_uncaught_exception(pods, options, at_exit, told):
    (pod,) = pods(1, "--max-restarts", 0, *options)
    command = python(f"import atexit, os, time; atexit.register({at_exit}); raise ValueError('real')")
    assert pod.start_main(command).wait() == 1
    assert cause(pod.sidecar, 1).endswith(f"failed: its command {told}")


@pytest.mark.long
def test_torchruns_root_cause_is_the_pods(pods, processes):
    (pod,) = pods(1, "--max-restarts", 0)
    source = "from torch.distributed.elastic.multiprocessing.errors import record; record(lambda: {}['vocabulary'])()"
    assert pod.start_main([BIN / "torchrun", "--no-python", *python(source)], RES_OPTIONS="attempts:0").wait() == 1
    assert cause(pod.sidecar, 1).endswith("its command exited with code 1: KeyError: 'vocabulary'")


def test_the_wait_for_an_absent_server_is_bounded(daemon, processes):
    gang = [Pod(processes, index, "--nnodes", 2, "--finish-timeout", 1) for index in range(2)]
    started(gang)
    daemon.signal(signal.SIGKILL)
    (processes.folder / "finish").touch()
    assert [pod.main.wait() for pod in gang] == [4, 4]
    gang[0].says("workers have succeeded, but the job's outcome is not known")


@pytest.mark.long
def test_the_wrapper_stops_without_its_sidecar(pods):
    (pod,) = pods(1)
    (command,) = started([pod])
    pod.sidecar.end()
    pod.main.signal(signal.SIGTERM)
    assert pod.main.wait() == 143
    assert is_gone(command)


def test_barriers_and_ranks_over_http(pods, processes):
    gang = pods(2, "--nnodes", 2)
    started(gang)
    first, second = (pod.url for pod in gang)
    assert ask(f"{second}/v1/ranks") == (200, gang[1].ranks())
    assert [member["host"] for member in ask(f"{first}/v1/members")[1]] == ["node9", "node8"]

    status, error = ask(f"{first}/v1/barriers/data/ready?timeout=0.05", "POST")
    assert (status, error["missing"], error["absent"][0]["name"]) == (504, [1], "pod-1")
    passed = (200, {"barrier": "data/ready", "generation": 1})
    assert [ask(f"{url}/v1/barriers/data/ready", "POST") for url in (second, first)] == [passed, passed]
    for query in ("timeout=soon", "timeout=-1", "timout=1"):
        assert ask(f"{first}/v1/barriers/b?{query}", "POST")[0] == 400

    def second_call():
        return ask(f"{first}/v1/barriers/b?timeout=0", "POST")[0]

    with socket.create_connection(("127.0.0.1", int(first.rpartition(":")[2]))) as impatient:
        impatient.sendall(b"POST /v1/barriers/b HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n")
        assert ask(f"{first}/healthz")[0] == 200
        assert second_call() == 409
    wait_until(lambda: second_call() == 504)

    calls = [in_background(ask, f"{first}/v1/barriers/c", "POST") for _ in range(2)]
    wait_until(lambda: any(call.done() for call in calls))  # so the other one is waiting
    (processes.folder / "fail-1-1").touch()
    (_, (status, error)) = sorted((call.result() for call in calls), key=lambda answer: answer[0])
    assert status == 410
    assert "bad batch" in error["message"]


def test_probes_need_no_server_and_only_they_are_on_the_pods_address(processes):
    pod = Pod(processes, 0, "--endpoint", f"127.0.0.1:{free_port()}", env={"POD_IP": "127.0.0.2"})
    outside = pod.url.replace("127.0.0.1", "127.0.0.2")
    assert [ask(f"{outside}/{path}")[0] for path in ("healthz", "readyz", "v1/ranks")] == [200, 200, 404]
    assert ask(f"{pod.url}/v1/ranks")[0] == 503
    pod.sidecar.signal(signal.SIGTERM)
    assert pod.sidecar.wait() == 0


def test_the_main_container_exits_with_the_code_of_a_refusal(pods):
    with rdzv.join("job", size=1):
        (pod,) = pods(1, "--nnodes", 2)
        assert pod.start_main().wait() == 5


def test_the_wrapper_explains_mistakes(pods):
    (pod,) = pods(1, "--max-restarts", 0)
    assert (pod.start_main([]).wait(), "give the command" in pod.main.stderr) == (2, True)
    assert (pod.start_main(programs=("mv",)).wait(), "needs the program rm" in pod.main.stderr) == (2, True)
    assert pod.start_main(["pyhton"]).wait() == 1
    pod.says(r"exited with code 127; the last line on its stderr: .*pyhton")


@pytest.mark.parametrize(
    ("options", "env", "message"),
    [
        (("--dir", "/dev/null/rdzv"), {}, "cannot use --dir /dev/null/rdzv"),
        (("--http-port", "TAKEN"), {}, "cannot listen on 127.0.0.1:"),
        (("--nnodes", "1:2", "--node-rank", 0), {}, "fixed size"),
        (("--mpi", "--nproc-per-node", 2), {}, "--nproc-per-node must be 1"),
        ((), {"JOB_COMPLETION_INDEX": "one"}, "JOB_COMPLETION_INDEX must hold a number"),
    ],
)
def test_the_sidecar_explains_mistakes(server, pods, options, env, message):
    (pod,) = pods(1, *(server.port if option == "TAKEN" else option for option in options), env=env)
    assert pod.sidecar.wait() == 2
    assert message in pod.sidecar.stderr
    assert "Traceback" not in pod.sidecar.stderr


def test_a_bare_join_in_the_command_gives_the_workers_group(pods):
    gang = pods(2, "--nnodes", 2)
    script = "import rdzv\nwith rdzv.join() as group: print(group.all_gather(group.rank))"
    mains = [pod.start_main([BIN / "python", "-c", script], PYTHONPATH=os.getenv("PYTHONPATH", "")) for pod in gang]
    assert [main.succeeds() for main in mains] == ["[0, 1]\n"] * 2
