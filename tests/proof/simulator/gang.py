"""A story of agents, in which one host is bad and an operator cordons hosts and restarts the job."""

import asyncio
from collections import defaultdict
from contextlib import suppress
from itertools import count

import rdzv
import rdzv.aio
from rdzv.aio.group import _join
from rdzv.aio.link import Link
from rdzv.protocol.messages import Fault
from rdzv.session.calls import Operation
from rdzv.session.join_config import JoinConfig
from rdzv.session.options import session_options
from rendezvous import operations
from tests.proof.simulator.guarantees import SIZES
from tests.proof.simulator.programs import take_part

BAD_HOST = "m1"
PATIENCE = 600


class GangWitness:
    def __init__(self):
        self.stopped_at = {}  # by generation
        self.went_past = defaultdict(int)  # by generation: the highest step at which a worker was told to go on
        self.cordons = {}  # by host: an object that stands for a cordon which has been acknowledged

    def told(self, generation, step, is_stop):
        if is_stop:
            assert self.stopped_at.setdefault(generation, step) == step, "workers stopped at different steps"
        else:
            self.went_past[generation] = max(self.went_past[generation], step)
        assert self.went_past[generation] < self.stopped_at.get(generation, 2**63), "a worker went past the agreed step"


async def agent(run, name):
    """The bad host fails for ever, so the job finishes only if that is benched."""
    options = {"size": SIZES, "name": name, "host": name, "slots": 1, "endpoint": run.endpoint, "last_call": 1}
    options |= {"bench_hosts": True, "restart_backoff": 0.2, "stop_timeout": 10, "timeout": 30}

    async def join(last):
        cordon = run.gang.cordons.get(name)
        group = await (last.rejoin() if last else rdzv.aio.join("job", **options))
        assert cordon is None or cordon is not run.gang.cordons.get(name), "a cordoned host got a seat"
        run.witness.seated(group, None)
        return group

    await take_part(run, name, join, _run_generation)


async def _run_generation(run, group):
    await _run_worker(run, group)
    run.witness.arrives(group, "exit")
    await group.close(timeout=PATIENCE)
    assert group.generation not in run.gang.stopped_at, "a planned stop finished the job"
    run.witness.finished(group)


async def _run_worker(run, group):
    ended = asyncio.get_running_loop().create_future()
    group.on_failure(lambda error: ended.done() or ended.set_result(error))
    group.on_waiting(lambda waiting: waiting and _grow(group))
    worker = asyncio.ensure_future(_worker(run, group))
    await asyncio.wait([worker, ended], return_when=asyncio.FIRST_COMPLETED)
    if not worker.done():
        worker.cancel()
    elif isinstance(error := worker.exception(), rdzv.Error | ValueError):
        fault = Fault("raised", repr(error), symptom=None if type(error) is ValueError else "lost_peer")
        with suppress(rdzv.GroupFailed, rdzv.JobClosed):
            await group._link.call(group._operations.abort(fault), PATIENCE)
    else:
        return worker.result()
    raise await ended


async def _grow(group):
    with suppress(rdzv.Error):
        await group._link.call(Operation("plan_stop", (group.generation, "resize", "more can join"), bool), PATIENCE)


async def _worker(run, agents):
    """The workers meet only at every third step, so they are at different ones."""
    place = {"size": agents.size, "rank": agents.rank, "name": agents.name, "host": agents.name}
    config = JoinConfig("job", **place, endpoint=run.endpoint, timeout=PATIENCE)
    config.options = config.options._replace(workers_of=agents.generation)
    async with await _join(config) as group:
        for step in count(2, 2):
            await asyncio.sleep(run.world.random.uniform(0, 0.3))
            run.gang.told(agents.generation, step, is_stop := await group.should_stop(step))
            if is_stop:
                return
            if agents.name == BAD_HOST and step == 4:
                raise ValueError
            if step % 6 == 0 and all(await group.all_gather(run.is_healed)):
                return


async def _operator_asks(run, operation):
    link = Link(session_options("job", run.endpoint, None, None, PATIENCE))
    try:
        with suppress(rdzv.InvalidRequest):  # The job is not running just now.
            await link.call(operation, None)
    finally:
        await link.close()


async def planned_restart(run, random):
    await _operator_asks(run, operations.restart_job(""))
    await asyncio.sleep(random.choice([0, 3]))


async def cordon(run, random):
    host = random.choice([each.name for each in run.members if each.name != BAD_HOST])
    await _operator_asks(run, operations.cordon(host, ""))
    run.gang.cordons[host] = object()
    await asyncio.sleep(random.choice([1, 5]))
    del run.gang.cordons[host]
    await _operator_asks(run, operations.uncordon(host))


OF_AN_OPERATOR = [planned_restart, planned_restart, cordon]
