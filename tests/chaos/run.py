"""One seed: it chooses the job and the faults. Their timing is the real clock's, so a rerun is only alike."""

import heapq
import random
import time
from itertools import count

import rdzv
from rendezvous import operations
from tests.chaos import checks, faults
from tests.chaos.cluster import Cluster
from tests.support.network import bridged_hosts
from tests.support.processes import Processes
from tests.support.waiting import wait_until

SERVERS = ("lasting", "forgetful", "in agent")
_JOBS = (("2", 3), ("2:3", 3), ("2:3", 4), ("3", 4), ("1:2", 2), ("1", 2))  # --nnodes, and the hosts
_FAULTS, _FAULTS_AT_ONCE = 6, 3
_END_SECONDS = 20


def run(seed, folder):
    chance = random.Random(seed)
    size, hosts = chance.choice(_JOBS)
    with bridged_hosts(hosts) as namespaces, Processes(folder) as processes:
        cluster = Cluster(processes, *namespaces, SERVERS[seed % len(SERVERS)], size)
        cluster.note(f"seed {seed}: --nnodes {size} on {hosts} hosts, server {cluster.kind}")
        try:
            _play(cluster, chance)
        except AssertionError as error:
            logs = [f"--- h{life.index}\n{life.child.raw_stderr}" for life in cluster.lives]
            raise AssertionError("\n".join([str(error), *cluster.story, *logs])) from error


def _play(cluster, chance):
    if cluster.kind != "in agent":
        cluster.start_server()
    for index in cluster.hosts:
        cluster.start_agent(index)
    _wait_until_whole(cluster)
    _do_harm(cluster, chance)
    _wait_until_whole(cluster)
    _end(cluster, chance)
    work = checks.read_work(cluster)
    checks.check_no_overlap(cluster, work)
    checks.check_nothing_forgotten(cluster, work)
    checks.check_causes(cluster)
    checks.check_no_silence(cluster, work)
    checks.check_nothing_left(cluster)


def _do_harm(cluster, chance):
    """Faults overlap each other, and the recoveries from those before."""
    due, order, busy, left, next_at = [], count(), {}, _FAULTS, time.time()
    while left or due:
        if left and time.time() >= next_at and len(busy) < _FAULTS_AT_ONCE:
            fault, target = _choose(cluster, chance, busy)
            cluster.note(f"{fault.__name__} {target}")
            busy[target], left = fault, left - 1
            heapq.heappush(due, (0, next(order), target, time.time(), fault(cluster, chance, target)))
            next_at = time.time() + chance.choice((0, 0.2, 1, 2, 4))
        while due and due[0][0] <= time.time():
            _, _, target, since, steps = heapq.heappop(due)
            if (seconds := next(steps, None)) is not None:
                heapq.heappush(due, (time.time() + seconds, next(order), target, since, steps))
                continue
            cluster.note(f"mended {(fault := busy.pop(target)).__name__} {target}")
            cluster.outages += [time.time()] * (fault in faults.OF_THE_SERVER)
            parts_all = fault is faults.cut_off_server or (target == cluster.server_host and fault in faults.OF_A_HOST)
            if parts_all or fault in faults.OF_A_HOST:
                cluster.harmed.append(("all" if parts_all else target, since, time.time()))
        time.sleep(0.02)


def _choose(cluster, chance, busy):
    """The last host's agent is never ended, so that one always remembers the job."""
    while True:
        fault = chance.choice(faults.OF_A_HOST + faults.OF_AN_OPERATOR + faults.OF_THE_SERVER * bool(cluster.server))
        is_of_host = fault in faults.OF_A_HOST or fault is faults.cordon
        target = chance.choice(cluster.hosts) if is_of_host else "server" if fault in faults.OF_THE_SERVER else "job"
        if target not in busy and not (fault in faults.ENDINGS_OF_AN_AGENT and target == cluster.hosts[-1]):
            return fault, target


def _wait_until_whole(cluster):
    """All agents are in the job, it has grown as far as it can, and its workers take steps."""
    largest = min(int(cluster.size[-1]), len(cluster.hosts))

    def is_whole():
        for index, life in cluster.agents.items():
            assert life.child.process.poll() is None, f"the agent of h{index} has exited"
        if (job := cluster.ask(operations.get_overview())) is rdzv.Unavailable:
            return False
        for mark in job["standing"]:  # It was lifted on a server that had yet to be reminded of it.
            cluster.ask(operations.uncordon(mark["host"]))
        if (job["state"], job["size"], job["spares"]) != ("running", largest, len(cluster.hosts) - largest):
            return False
        work = [each for each in checks.read_work(cluster) if each.generation == job["generation"]]
        return sum(each.steps[-1] > time.time() - 0.5 for each in work) == largest

    wait_until(is_whole, pause=0.25)


def _end(cluster, chance):
    how, code = chance.choice((("finish", 0), ("finish", 0), ("abort", 1), ("final code", 42)))
    cluster.note(how)
    cluster.ended_at = time.time()
    if how == "finish":
        (cluster.folder / "finish").touch()
    elif how == "abort":
        cluster.ask(operations.abort_job(""))
    else:
        host = checks.read_work(cluster)[-1].host
        cluster.harmed.append((host, time.time(), time.time()))
        (cluster.folder / f"fail.h{host}").write_text("42\n")
    agents = [life.child.process for life in cluster.agents.values()]
    wait_until(lambda: None not in [each.poll() for each in agents], _END_SECONDS, 0.05)
    codes = [each.returncode for each in agents]
    assert codes == [code] * len(agents), f"the agents exited with {codes} after {how}"
