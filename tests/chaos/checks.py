"""What must hold of any run, judged from the workers' steps and the agents' own lines."""

import re
import time
from collections import defaultdict
from itertools import combinations, pairwise
from typing import NamedTuple

from tests.chaos.cluster import HUB, TTL
from tests.support.network import pids_in
from tests.support.waiting import wait_until

_THAW_SECONDS = 0.5
_SPEAK_SECONDS = TTL + 2  # The agents' lines have whole seconds.
_CAUSE_SECONDS = 3 * TTL + 15  # A server that has lost its state waits 15 s for a member.


class Work(NamedTuple):
    """Of one worker."""

    generation: int
    rank: int
    restarts: int
    host: int
    port: str  # It tells two generations apart that have one number.
    steps: list


def read_work(cluster):
    found = []
    for file in cluster.folder.glob("steps.*"):
        _, generation, rank, restarts, host, port = file.name.split(".")
        if steps := [float(line) for line in file.read_text().split("\n")[:-1]]:
            found.append(Work(int(generation), int(rank), int(restarts), int(host[1:]), port, steps))
    return sorted(found, key=lambda each: each.steps[0])


def lines_of(life):
    for stamp, text in re.findall(r"^rdzv: (\S+ \S+) (.*)", life.child.raw_stderr, re.MULTILINE):
        yield time.mktime(time.strptime(stamp, "%Y-%m-%d %H:%M:%S")), text


def check_no_overlap(cluster, work):
    began_at = {(each.generation, each.port): each.steps[0] for each in reversed(work)}
    for pair in combinations(work, 2):
        old, new = sorted(pair, key=lambda each: began_at[each.generation, each.port])
        if (old.generation, old.port) == (new.generation, new.port):
            assert old.rank != new.rank, f"generation {old.generation} had rank {old.rank} twice"
        else:
            thaws = [at for host, at in cluster.thaws if host == old.host]
            late = [at for at in old.steps if at > new.steps[0] and not any(0 < at - t < _THAW_SECONDS for t in thaws)]
            assert not late, f"{old[:4]} ran until {late[-1] - new.steps[0]:.2f} s after {new[:4]} began"


def check_nothing_forgotten(cluster, work):
    """Agents that are all new, in a job with no members, are a new launch and count their restarts afresh."""
    lives = [[each for each in work if _is_of(life, each)] for life in cluster.lives]
    continued = {each.port for life in lives for each in life[1:]}
    launches = [each.steps[0] for each in work if each.port not in continued]
    for story in [*lives, *[work] * (cluster.kind == "lasting")]:
        for old, new in pairwise(story):
            assert old.port == new.port or old.generation < new.generation, f"{new[:4]} came after {old[:4]}"
            is_afresh = any(old.steps[0] < at <= new.steps[0] for at in launches) and old.port != new.port
            assert old.restarts <= new.restarts or is_afresh, (
                f"the count of restarts went back from {old[:4]} to {new[:4]}"
            )
    for host, since, until in cluster.cordons:
        starts = [each[:4] for each in work if each.host == host and since + _SPEAK_SECONDS < each.steps[0] < until]
        assert not starts, f"a cordoned host started {starts}"


def _is_of(life, work):
    return work.host == life.index and life.began_at < work.steps[0] < life.ended_at


def check_causes(cluster):
    causes = defaultdict(dict)
    for life in cluster.lives:
        for at, text in lines_of(life):
            assert "fault in rdzv" not in text, text
            ended = re.match(r"generation (\d+) of job 'job' ended: (.*)", text)
            if ended and "the server lost track of it" not in text:  # That says that it cannot know.
                causes[int(ended[1])].setdefault(ended[2], at)
        assert "Traceback" not in life.child.stderr
    for generation, texts in causes.items():
        assert len(texts) == 1 or cluster.kind != "lasting", f"generation {generation} had the causes {[*texts]}"
        for text, at in texts.items():
            if named := re.match(r"host h(\d+) \(node rank \d+\) (failed|left)", text):
                ends = [
                    until for host, since, until in cluster.harmed if host in (int(named[1]), "all") and since - 1 < at
                ]
                is_true = ends and at < max(ends + [each for each in cluster.outages if each < at]) + _CAUSE_SECONDS
                assert is_true, f"nothing had happened to the host in: {text}"


def check_no_silence(cluster, work):
    """An agent whose workers take no step says something about that, unless it is frozen."""
    for life in cluster.lives:
        end = min(life.ended_at, cluster.ended_at)
        steps = sorted(at for each in work if each.host == life.index for at in each.steps if life.began_at < at < end)
        said = [at for at, _ in lines_of(life)]
        assert said or end - life.began_at < 3 * _SPEAK_SECONDS, f"h{life.index} never said a word"
        for since, until in pairwise([*steps, end]):
            due = since + _SPEAK_SECONDS
            for frozen_at, thawed_at in life.frozen:
                due = thawed_at + _SPEAK_SECONDS if frozen_at < due and thawed_at > since else due
            has_spoken = until < due or any(since - 3 <= at <= due for at in said)
            assert has_spoken, f"h{life.index} was silent from {time.ctime(since)} for {until - since:.0f} s"


def check_nothing_left(cluster):
    if cluster.server is not None:
        cluster.server.end()
    wait_until(lambda: not any(map(pids_in, cluster.namespaces.values())), 10, 0.1)
    for index in set(cluster.namespaces) - cluster.unclean - {HUB}:
        assert not [*(cluster.folder / f"tmp{index}").iterdir()], f"h{index} has left files behind"
