"""A job with no set-up, as its owner, another user and other hosts see it."""

import asyncio
import re
import shlex
import shutil
import signal

import psutil
import pytest

from rdzv.protocol.endpoints import Endpoint
from rdzv.protocol.tokens import job_token
from rendezvous.agent.bridges.knock import HEARD, KNOCK, STAY, Knocker
from tests.support.network import SUBNET, bridged_hosts, inside, ip
from tests.support.processes import BIN, python
from tests.support.service import unassignable_port
from tests.support.users import WITH_PYTHON, home_of_nobody

SECRET = "5ec2e7" * 10
# It does what PyTorch's client does first, and prints whether the store has answered.
PING = """
import os, socket, struct, sys
def answers(host, port):
    with socket.create_connection((host, int(port))) as store:
        try:
            store.sendall(struct.pack("=BIB4s", 0, 0x3C85F7CE, 13, b"ping"))
            return store.recv(4) == b"ping"
        except ConnectionError:
            return False
"""
STRANGER = python(PING + "print(answers(*sys.argv[1:]))")
WORKER = python(
    PING
    + """
master = os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]
while True:
    try:
        print("at", *master, answers(*master))
        break
    except ConnectionRefusedError:
        pass
sys.stdin.readline()
"""
)


def static(rank, host, port, nnodes=2):
    return f"--nnodes={nnodes}", f"--node-rank={rank}", f"--master-addr={host}", f"--master-port={port}"


def store_of(agent):
    host, port, has_answered = agent.expect(r"at (\S+) (\d+) (\w+)\n").groups()
    assert has_answered == "True", agent.stderr
    return host, port


def finish(agents):
    for agent in agents:
        agent.tell()
    assert [agent.wait() for agent in agents] == [0] * len(agents)


@pytest.fixture
def hosts():
    with bridged_hosts(3) as (_, namespaces):
        yield namespaces


def test_another_user_can_neither_read_nor_join_nor_end_it(processes, public):
    port = unassignable_port()
    agents = [processes.plain_agent(*static(rank, "127.0.0.1", port), worker=WORKER) for rank in (0, 1)]
    store_of(agents[1])
    _, job, *place = shlex.split(agents[0].expect("to look: rdzv (.*)\n", "stderr")[1])
    commands = [[command, job, *place] for command in ("status", "stacks", "restart", "abort")]
    commands += [["abort", job, *place, "--insecure"], ["run", f"--job={job}", *place, "--nnodes=2", "--spare", "true"]]
    others = [processes.start(*WITH_PYTHON, BIN / "rdzv", *each, env=home_of_nobody(public)) for each in commands]
    assert [(each.wait(), each.stdout) for each in others] == [(6, "")] * len(others)
    assert "running" in processes.start(BIN / "rdzv", "status", job, *place).succeeds()
    finish(agents)


def test_a_job_of_one_host_does_not_depend_on_another_users_agent_on_its_port(processes, public):
    flags = "--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{unassignable_port()}"
    theirs = processes.plain_agent(
        *flags, "--insecure", worker=shlex.join(WORKER), before=WITH_PYTHON, env=home_of_nobody(public)
    )
    store_of(theirs)
    mine = processes.plain_agent(*flags, worker="echo ran")
    assert (mine.succeeds(), "so this job runs one of its own" in mine.stderr) == ("ran\n", True)
    assert processes.plain_agent(*flags, "--nnodes=2", worker="true").wait() == 6
    finish([theirs])


@pytest.mark.parametrize(
    "flags", ["", "--store=relay", "--master-port={port}", "--insecure", "--insecure --store=relay"]
)
def test_the_workers_store_refuses_other_users(processes, public, flags):
    agent = processes.plain_agent(*flags.format(port=unassignable_port()).split(), worker=WORKER)
    is_open = "--insecure" in flags
    assert processes.start(*WITH_PYTHON, *STRANGER, *store_of(agent)).succeeds() == f"{is_open}\n"
    if not is_open:
        agent.expect("refused a connection of user 65534", "stderr")
    assert processes.start(*STRANGER, *store_of(agent)).succeeds() == "True\n"
    finish([agent])


@pytest.mark.long
def test_the_store_of_the_torchrun_backend_refuses_other_users(server, processes, public):
    agent = processes.start(BIN / "torchrun", "--rdzv-backend=rdzv", "--rdzv-id=job", "--no-python", *WORKER)
    answers = [processes.start(*user, *STRANGER, *store_of(agent)).succeeds() for user in ((), WITH_PYTHON)]
    assert answers == ["True\n", "False\n"]
    finish([agent])


@pytest.mark.parametrize("store", ["agent", "relay"])
def test_a_worker_that_runs_as_another_user_is_served(processes, public, store):
    agent = processes.plain_agent(f"--store={store}", worker=[*WITH_PYTHON, *WORKER])
    store_of(agent)
    finish([agent])


@pytest.mark.parametrize("flags", [[], ["--insecure"]], ids=["closed", "open"])
def test_the_servers_tcpstore_port_refuses_other_users(processes, public, flags):
    place = processes.server("--tcpstore-port=0", *flags).expect(r"TCPStore protocol on (\S+):(\d+)\n").groups()
    answers = [processes.start(*user, *STRANGER, *place).succeeds() for user in ((), WITH_PYTHON)]
    assert answers == ["True\n", f"{bool(flags)}\n"]


@pytest.mark.long
def test_the_relay_of_a_hand_off_refuses_other_users(server, processes, public):
    member = processes.python("""
        import rdzv, rdzv.handoff.torch
        rdzv.handoff.torch.init_process_group(rdzv.join("job", size=1), "gloo")
        input("ready")
    """)
    member.expect("ready")
    (relay,) = psutil.Process(member.pid).children()
    (place,) = [each.laddr for each in relay.net_connections() if each.status == "LISTEN"]
    assert [processes.start(*user, *STRANGER, *place).succeeds() for user in ((), WITH_PYTHON)] == ["True\n", "False\n"]


@pytest.mark.parametrize("flags", [(), static(0, f"{SUBNET}.10", 29500, 1), (f"--local-addr={SUBNET}.10",)], ids=len)
def test_one_host_listens_on_loopback_alone(processes, hosts, flags):
    agent = processes.plain_agent(*flags, worker=WORKER, before=inside(hosts[0]))
    assert store_of(agent)[0] == "127.0.0.1"
    listeners = processes.start(*inside(hosts[0]), "ss", "-Hltn").succeeds()
    assert set(re.findall(r"(\S+):\d+ ", listeners)) == {"127.0.0.1"}
    finish([agent])


def launch(processes, hosts, rank, *flags, worker=WORKER, **options):
    flags = flags or static(rank, f"{SUBNET}.10", 29500)
    return processes.plain_agent(*flags, worker=worker, before=inside(hosts[rank]), **options)


def from_outside(processes, hosts, agent):
    return processes.start(*inside(hosts[2]), *STRANGER, *store_of(agent)).succeeds().strip()


@pytest.mark.parametrize("flags", [(), ("--job=job", "--serve", f"--endpoint={SUBNET}.10", "--nnodes=2")], ids=len)
def test_hosts_with_a_shared_home_need_nothing_and_others_cannot_use_their_store(processes, hosts, tmp_path, flags):
    agents = [launch(processes, hosts, rank, *flags, env={"XDG_CONFIG_HOME": tmp_path / "new"}) for rank in (0, 1)]
    assert store_of(agents[0]) == store_of(agents[1])
    assert from_outside(processes, hosts, agents[0]) == "False"
    assert f"from {SUBNET}.12, where this job has no agent" in agents[0].stderr + agents[1].stderr
    finish(agents)


def test_on_the_jobs_other_hosts_too_the_store_serves_the_workers_user_and_no_other(processes, hosts, public):
    agents = [launch(processes, hosts, rank) for rank in (0, 1)]

    def answers():
        others = [
            processes.start(*inside(hosts[1]), *user, *STRANGER, *store_of(agents[1])) for user in ((), WITH_PYTHON)
        ]
        return [each.succeeds() for each in others]

    assert answers() == ["True\n", "False\n"]
    agents[0].expect(f"refused a connection of another user on {SUBNET}.11", "stderr")
    finish(agents)
    agents = [launch(processes, hosts, rank, worker=[*WITH_PYTHON, *WORKER]) for rank in (0, 1)]
    assert answers() == ["True\n", "True\n"]
    finish(agents)


async def test_an_agent_whose_connection_to_the_store_has_broken_knocks_again():
    knocks = asyncio.Queue()

    async def store(reader, writer):
        await knocks.put(KNOCK.unpack(await reader.readexactly(KNOCK.size))[1:3])
        writer.write(STAY if knocks.qsize() < 2 else HEARD)
        writer.close()

    async with await asyncio.start_server(store, "127.0.0.1", 0) as server:
        await Knocker(Endpoint(*server.sockets[0].getsockname()), bytes(16), 3, can_vouch=True).run()
    assert [knocks.get_nowait() for _ in range(knocks.qsize())] == [(bytes(16), 3)] * 2


def test_hosts_with_homes_of_their_own_are_both_told_and_either_remedy_works(processes, hosts, tmp_path):
    def start(rank, *flags, **variables):
        variables["XDG_CONFIG_HOME"] = tmp_path / f"home{rank}"
        return launch(processes, hosts, rank, *static(rank, f"{SUBNET}.10", 29500), *flags, env=variables)

    first, second = start(0), start(1)
    assert second.wait() == 6
    for agent in (first, second):
        agent.expect("another token .*: give both the same RDZV_TOKEN, or pass --insecure to both", "stderr")
    assert start(1, "--insecure").wait() == 6
    first.signal(signal.SIGTERM)
    first.wait()

    for flags, variables in (((), {"RDZV_TOKEN": SECRET}), (("--insecure",), {})):
        agents = [start(rank, *flags, **variables) for rank in (0, 1)]
        assert from_outside(processes, hosts, agents[1]) == str(bool(flags))
        finish(agents)


def test_a_host_whose_workers_come_from_another_address_than_its_own_is_served(processes, hosts):
    for rank in (0, 1):
        ip(hosts[rank], "address", "add", f"10.214.0.{10 + rank}/24", "dev", "eth0")
    flags = "--job=job", "--serve", f"--endpoint={SUBNET}.10", "--nnodes=2"
    agents = [launch(processes, hosts, 0, *flags, "--node-rank=0", "--address=10.214.0.10")]
    agents.append(launch(processes, hosts, 1, *flags, "--node-rank=1"))
    assert store_of(agents[1])[0] == "10.214.0.10"
    finish(agents)


def test_workers_in_containers_with_addresses_of_their_own_are_served(processes, hosts):
    agents = [launch(processes, hosts, rank, worker=[*inside(hosts[2]), *WORKER]) for rank in (0, 1)]
    assert store_of(agents[0]) == store_of(agents[1])
    agents[0].expect("is open to any host that can reach it: the workers run in containers", "stderr")
    finish(agents)


@pytest.mark.long
def test_hosts_that_come_through_a_forwarded_address_are_served(processes, hosts):
    forwarder = python(f"""
        import contextlib, socket, threading
        def copy(source, target):
            with contextlib.suppress(OSError):
                while data := source.recv(65536):
                    target.sendall(data)
                target.shutdown(socket.SHUT_WR)
        listener = socket.create_server(("", 29500))
        print("listening")
        while near := listener.accept()[0]:
            with contextlib.suppress(OSError):
                far = socket.create_connection(("{SUBNET}.10", 29500))
                threading.Thread(target=copy, args=(near, far)).start()
                threading.Thread(target=copy, args=(far, near)).start()
            near = None
    """)
    processes.start(*inside(hosts[2]), *forwarder).expect("listening")
    agents = [launch(processes, hosts, rank, *static(rank, f"{SUBNET}.12", 29500)) for rank in (0, 1)]
    assert store_of(agents[0]) == store_of(agents[1])
    agents[0].expect("is open to any host that can reach it: node rank . comes through NAT", "stderr")
    finish(agents)


@pytest.mark.parametrize("source", ["RDZV_TOKEN", "--token-file"])
def test_workers_get_only_their_jobs_token_and_no_token_is_kept(processes, tmp_path, source):
    (secret := tmp_path / "secret").write_text(SECRET)
    (out := tmp_path / "out").mkdir()
    server = processes.server("--token-file=secret", "--state-dir=out/state")
    flags = [f"--endpoint={server.endpoint}", *["--token-file=secret"] * (source != "RDZV_TOKEN")]
    variables = {"RDZV_TOKEN": SECRET if source == "RDZV_TOKEN" else "", "TORCHELASTIC_ERROR_FILE": out / "error"}
    prints = f"env; env | grep RDZV_TOKEN >&2; cat {secret}; cat {secret} >&2"
    check = f"--check=echo $RDZV_TOKEN >of-check; [ -e checked ] || {{ touch checked; {prints}; exit 1; }}"
    options = "--job=job", "--log-dir=out", "--redirects=3", check
    worker = f"echo $RDZV_TOKEN >of-worker; {prints}; env >$TORCHELASTIC_ERROR_FILE; exit 1"
    agent = processes.plain_agent(*flags, *options, worker=worker, env=variables)
    assert agent.wait() == 1
    token = job_token(SECRET, "job")
    assert [(tmp_path / name).read_text() for name in ("of-worker", "of-check")] == [f"{token}\n"] * 2

    status = processes.start(BIN / "rdzv", "status", "job", "--all", flags[0], env={"RDZV_TOKEN": token}).succeeds()
    kept = {path.name: path.read_text("latin-1") for path in out.rglob("*") if path.is_file()}
    kept |= {"status": status, "agent": agent.stdout + agent.stderr, "server": server.stderr}
    assert not [name for name, text in kept.items() if SECRET[:24] in text or token[-24:] in text]
    for name in ("stdout.log", "stderr.log", "record.txt", "record.json", "error.json", "error", "status"):
        assert "RDZV_TOKEN=[token]" in kept[name]


def test_a_launch_inside_a_worker_runs_with_the_outer_jobs_token(processes):
    agent = processes.plain_agent(worker=[BIN / "rdzv", "run", "echo", "inner"], env={"RDZV_TOKEN": SECRET})
    assert agent.succeeds() == "inner\n"


@pytest.mark.parametrize(
    ("command", "variables", "told"),
    [
        ("rdzv run --insecure true", {"RDZV_TOKEN": SECRET}, "RDZV_TOKEN has no effect with --insecure"),
        ("rdzv run --address=192.0.2.1 true", {}, "--address is not MASTER_ADDR here"),
        ("rdzv-server --port=0 --insecure", {"RDZV_TOKEN": SECRET}, "--insecure has no effect, since a token"),
        ("rdzv-server --port=0", {"RDZV_INSECURE": "1"}, "RDZV_INSECURE is for clients"),
    ],
)
def test_a_setting_that_has_no_effect_is_named(processes, command, variables, told):
    program, *arguments = command.split()
    processes.start(BIN / program, *arguments, env=variables).expect(told, "stderr")


@pytest.mark.long
@pytest.mark.needs_torch("2.6")
def test_torchruns_workers_can_join_when_it_has_only_the_jobs_token(processes):
    server = processes.server(env={"RDZV_TOKEN": SECRET})
    variables = {"RDZV_TOKEN": job_token(SECRET, "job"), "RDZV_ENDPOINT": server.endpoint}
    worker = python("import rdzv\nwith rdzv.join() as group: print(group.job, group.size)")
    agent = processes.start(
        BIN / "torchrun", "--rdzv-backend=rdzv", "--rdzv-id=job", "--no-python", *worker, env=variables
    )
    assert agent.succeeds() == "job 1\n"


@pytest.mark.long
@pytest.mark.needs_torch("2.6")
def test_torchruns_workers_get_only_their_jobs_token(processes):
    server = processes.server(env={"RDZV_TOKEN": SECRET})
    flags = "--rdzv-backend=rdzv", "--rdzv-id=job", f"--rdzv-endpoint={server.endpoint}", "--no-python"
    worker = shutil.which("sh"), "-c", f"echo $RDZV_TOKEN; {BIN}/rdzv kv add n 1 --endpoint {server.endpoint}"
    agent = processes.start(BIN / "torchrun", *flags, *worker, env={"RDZV_TOKEN": SECRET})
    assert agent.succeeds() == f"{job_token(SECRET, 'torchrun-job')}\n1\n"
