"""The handler in this process, under torchrun's own agent code."""

import os
import re
import socket

import pytest
from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import RendezvousConnectionError, RendezvousParameters
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

import rdzv
import rendezvous
from loadtest.torchrun_agents import IdleAgent
from rdzv.handoff.torchrun import register
from rendezvous.agent.bridges.hosted_store import HostedStore
from rendezvous.agent.torchrun.config import read_config
from tests.support.versions import torch_lacks
from tests.support.waiting import in_background, on_each, wait_until

AS_AN_AGENT = {"bench_hosts": True, "stop_timeout": 0}  # Members that stand in for agents need their restart rules.


@pytest.fixture(autouse=True)
def restored_environment():
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


def parameters(nodes=(1, 1), job="job", endpoint="", **conf):
    return RendezvousParameters("rdzv", endpoint, job, *nodes, timeout=900, **conf)


def handler(*arguments, **conf):
    if torch_lacks("2.6"):
        register()
    return get_rendezvous_handler(parameters(*arguments, **conf))


@pytest.mark.needs_torch("2.6")
def test_loading_the_entry_point_imports_neither_the_handler_nor_the_service(processes):
    child = processes.python("""
        import sys
        from torch.distributed.elastic.rendezvous import rendezvous_handler_registry as registry
        print("rdzv" in registry._registry, end=" ")
        print([name for name in sys.modules if name.startswith(("rdzv", "rendezvous"))])
    """)
    assert (child.succeeds(), child.stderr) == (
        "True ['rendezvous', 'rendezvous.agent', 'rendezvous.agent.torchrun']\n",
        "",
    )


def test_several_handlers_live_in_one_process(server):
    def run(arguments):
        job, index = arguments
        agent = IdleAgent(own := handler((3, 3), job, name=f"n{index}"), workers=index + 1)
        assert not agent.run().is_failed()
        assert (own.is_closed(), own.shutdown(), own.get_run_id()) == (True, True, job)
        return [worker.global_rank for worker in agent.get_worker_group().workers]

    assert on_each([(job, index) for job in "ab" for index in range(3)], run) == [[0], [1, 2], [3, 4, 5]] * 2


@pytest.mark.parametrize("survivor", ["a", "z"], ids=["rank 0", "another rank"])
def test_a_peer_lost_during_rank_assignment_means_a_restart_and_not_the_agents_end(server, survivor):
    own = handler((1, 2), name=survivor, last_call_timeout=600)
    agent = IdleAgent(own, workers=2)
    running = in_background(agent.start_up)
    peer = rdzv.join("job", size=(1, 2), name="m", last_call=600, **AS_AN_AGENT)
    wait_until(lambda: own._workers_running)  # It has had its ranks.
    peer.leave()
    running.result(60)
    assert wait_until(own.num_nodes_waiting) == 1
    agent.start_up()
    assert [(w.global_rank, w.world_size) for w in agent.get_worker_group().workers] == [(0, 2), (1, 2)]
    own.shutdown()


def test_polling_costs_no_round_trip_and_growth_waits_for_the_last_call(server):
    options = {"size": (1, 3), "last_call": 600} | AS_AN_AGENT
    first = rdzv.join("job", **options | {"last_call": 0})
    joining = in_background((own := handler((1, 3), last_call_timeout=600, ttl=600)).next_rendezvous)
    wait_until(lambda: first.waiting)
    first.leave()
    assert joining.result(60).world_size == 1

    newcomers = [in_background(rdzv.join, "job", **options)]
    wait_until(lambda: own._host.session.group.waiting)
    sent = own._host.session.group.traffic.messages_sent
    assert ([own.num_nodes_waiting() for _ in range(100)], own._host.session.group.traffic.messages_sent) == (
        [0] * 100,
        sent,
    )
    newcomers.append(in_background(rdzv.join, "job", **options))
    assert wait_until(own.num_nodes_waiting) == 1
    assert own.next_rendezvous().world_size == 3
    own.set_closed()
    own.shutdown()
    with pytest.raises(rdzv.JobClosed):
        newcomers[0].result(60).rejoin()


def test_the_agent_hosts_the_store_unless_pytorchs_variable_forbids_it(monkeypatch):
    assert handler().use_agent_store
    monkeypatch.setenv("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
    assert (handler().use_agent_store, handler(store="agent").use_agent_store) == (False, True)


def test_a_store_whose_port_is_taken_costs_a_generation_and_says_why(server, monkeypatch, caplog):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen, ports = HostedStore.listen, iter([taken.getsockname()[1]])
        monkeypatch.setattr(HostedStore, "listen", lambda it, at: listen(it, at._replace(port=next(ports, at.port))))
        place = (own := handler()).next_rendezvous().bootstrap_store_info
    assert TCPStore(place.master_addr, place.master_port).add("count", 2) == 2
    own.shutdown()
    assert re.search("generation 1 .* the workers' store could not be started: .* in use", caplog.text)


def test_c10ds_keys_are_understood(caplog, tmp_path):
    (tmp_path / "token").write_text("s3cret\r\n")
    conf = {"Join-Timeout": " 30 ", "last_call_timeout": "2", "keep_alive_interval": "2", "read_timeout": "9"}
    quiet = {"is_host": "0", "store_type": "tcp", "heartbeat_timeout": "5", "close_timeout": "7", "store": "Relay"}
    config = read_config(parameters(**conf, **quiet, token_file=str(tmp_path / "token")))
    assert [getattr(config.join, name) for name in ("timeout", "last_call", "ttl")] == [30, 2, 6]
    assert (config.read_timeout, config.close_timeout, config.store, caplog.text) == (9, 7, "relay", "")
    with rendezvous.serve(token="s3cret") as server:
        own = handler(endpoint=f"tcp://{server.endpoint}/", token_file=str(tmp_path / "token"))
        assert own.next_rendezvous().rank == 0
        assert "s3cret" not in os.environ.values()  # where another handler would find it
        own.shutdown()


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"job": "none", "nodes": (1, 2)}, "give every host the same --rdzv-id"),
        ({"join_timeout": "soon"}, "--rdzv-conf join_timeout: 'soon' is not a time"),
        ({"finish_timeout": "0"}, "--rdzv-conf finish_timeout: it must be above 0"),
        ({"store": "etcd"}, "not rank0, relay or agent"),
        ({"token_file": "absent"}, "cannot read the token file absent"),
        ({"endpoint": "host:0"}, "port must be a number from 1"),
    ],
)
def test_a_mistake_shows_before_anything_starts(options, advice):
    with pytest.raises(ValueError, match=advice):
        handler(**options)


@pytest.mark.parametrize("variables", [{}, {"SLURM_JOB_ID": "7"}, {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"}], ids=str)
def test_launches_on_one_host_with_no_id_never_meet(server, variables):
    os.environ.update(variables | {"RDZV_JOB": "outer", "RDZV_GENERATION": "3", "TORCHELASTIC_RUN_ID": "outer"})
    handlers = [handler(job="none") for _ in range(2)]
    assert on_each(handlers, lambda own: own.next_rendezvous().rank) == [0, 0]
    assert len({"outer", *(own.get_run_id() for own in handlers)}) == 3
    on_each(handlers, lambda own: own.shutdown())


@pytest.mark.parametrize("under_a_script", [False, True])
def test_the_hosts_of_a_slurm_step_need_no_id_and_are_warned_if_it_may_hold_other_launches(caplog, under_a_script):
    task = os.getppid() if under_a_script else os.getpid()
    os.environ.update(SLURM_JOB_ID="7", SLURM_STEP_ID="0", SLURM_TASK_PID=str(task), SLURM_PROCID="0", SLURM_NTASKS="2")
    assert handler((2, 2), "none").get_run_id() == "slurm-7.0"
    assert ("another launch beside this one must have a --rdzv-id" in caplog.text) == under_a_script


def test_no_server_is_torchruns_connection_error():
    with rendezvous.serve() as gone:
        pass
    own = handler(endpoint=gone.endpoint, join_timeout="0.2")
    with pytest.raises(RendezvousConnectionError, match="is rdzv-server running there"):
        own.next_rendezvous()
    assert own.shutdown()


def test_a_late_host_exits_with_the_outcome_and_an_old_one_runs_again(server, monkeypatch, caplog):
    monkeypatch.setenv("RDZV_LAUNCH_ID", "run-1")
    for _ in range(2):
        agent = IdleAgent(own := handler((1, 2), host="a", last_call_timeout=0), workers=1)
        assert (agent.run().is_failed(), own.shutdown()) == (False, True)
    with pytest.raises(SystemExit, match="0"):
        (late := handler((1, 2), host="b")).next_rendezvous()
    late.shutdown()
    assert "this host came too late" in caplog.text
