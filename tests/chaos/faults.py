"""Each fault is a generator: it does its harm, yields how long that lasts, and mends it."""

import math
import signal
import time

import psutil

import rdzv
from rendezvous import operations
from tests.chaos.cluster import HUB, TTL, send


def _seconds(chance):
    """Within the grace, within the lease, around its end, or well past it."""
    return chance.choice((0.3, TTL / 2, TTL, 2 * TTL)) * chance.uniform(0.8, 1.2)


def _replace(cluster, index, number, seconds):
    life = cluster.agents[index]
    life.ended_at = time.time()
    life.child.signal(number)
    while life.child.process.poll() is None:
        yield 0.1
    yield seconds
    cluster.start_agent(index)


def kill_agent(cluster, chance, index):
    yield from _replace(cluster, index, signal.SIGKILL, _seconds(chance))


def stop_agent(cluster, chance, index):
    yield from _replace(cluster, index, signal.SIGTERM, _seconds(chance))


def lose_power(cluster, chance, index):
    life = cluster.agents[index]
    cluster.cut(ways := cluster.ways_of(index))
    life.ended_at = time.time()
    life.child.end()
    cluster.unclean.add(index)
    yield _seconds(chance)
    cluster.mend(ways)
    cluster.start_agent(index)


def freeze_agent(cluster, chance, index):
    (life := cluster.agents[index]).frozen.append(span := [time.time(), math.inf])
    life.child.signal(signal.SIGSTOP)
    yield _seconds(chance)
    life.child.signal(signal.SIGCONT)
    span[1] = time.time()


def freeze_host(cluster, chance, index):
    (life := cluster.agents[index]).frozen.append(span := [time.time(), math.inf])
    tree = [each for each in life.child.tree() if _is_running(each)]
    send(tree, signal.SIGSTOP)
    yield _seconds(chance)
    cluster.thaws.append((index, time.time()))
    send(reversed(tree))
    span[1] = time.time()


def _is_running(process):
    try:
        return process.status() != psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False


def _partition(cluster, chance, ways):
    cluster.cut(ways)
    yield _seconds(chance)
    cluster.mend(ways)


def cut_off(cluster, chance, index):
    yield from _partition(cluster, chance, cluster.ways_of(index))


def cut_one_way(cluster, chance, index):
    end = chance.randrange(2)
    yield from _partition(cluster, chance, [way for way in cluster.ways_of(index) if way[end] == index])


def cut_from_server(cluster, chance, index):
    ways = [way for way in cluster.ways_of(index) if cluster.server_host in way]
    yield from _partition(cluster, chance, ways)


def fail_worker(cluster, chance, index):
    (flag := cluster.folder / f"fail.h{index}").write_text("1\n")
    yield 0.5
    flag.unlink(missing_ok=True)


def cordon(cluster, chance, index):
    answer = cluster.ask(operations.cordon(f"h{index}", ""))
    began_at = time.time()
    yield _seconds(chance)
    if isinstance(answer, str):
        cluster.cordons.append((index, began_at, time.time()))
    while cluster.ask(operations.uncordon(f"h{index}")) is rdzv.Unavailable:
        yield 0.5


def restart_job(cluster, chance, _):
    cluster.ask(operations.restart_job(""))
    yield 0


def kill_server(cluster, chance, _):
    cluster.server.end()
    yield _seconds(chance)
    cluster.start_server()


def freeze_server(cluster, chance, _):
    cluster.server.signal(signal.SIGSTOP)
    yield _seconds(chance)
    cluster.server.signal(signal.SIGCONT)


def cut_off_server(cluster, chance, _):
    yield from _partition(cluster, chance, cluster.ways_of(HUB))


ENDINGS_OF_AN_AGENT = [kill_agent, stop_agent, lose_power]
OF_A_HOST = [*ENDINGS_OF_AN_AGENT, freeze_agent, freeze_host, cut_off, cut_one_way, cut_from_server, fail_worker]
OF_AN_OPERATOR = [cordon, restart_job]
OF_THE_SERVER = [kill_server, kill_server, freeze_server, cut_off_server]
