"""A gang of agents whose workers are an unmodified `env://` script on gloo."""

from tests.support.processes import python

# The start of its workers waits for a line on stdin.
RDZV_ON_A_SLOW_DISK = python("""
    from rendezvous.agent.workers.routing import Routing
    from rendezvous.cli.main import main
    Routing.attempt_folder = lambda *_: input("waiting for the disk") or None
    main()
""")
# Reduces until the file `finish` exists, so that a fault always finds it inside gloo.
GLOO_WORKER = python("""
    import os, time, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    try:
        dist.all_reduce(total := torch.tensor(dist.get_rank() + 1))
        generation, size = os.environ.get("RDZV_GENERATION", "?"), dist.get_world_size()
        assert total == size * (size + 1) // 2
        print(f"generation {generation}: rank {dist.get_rank()} of {size}, pid {os.getpid()}")
        finish = torch.tensor(0)
        while not finish:
            time.sleep(0.02)
            if os.path.exists(f"raise-{generation}-{dist.get_rank()}"):
                raise ValueError("bad batch")
            dist.all_reduce(finish := torch.tensor(int(os.path.exists("finish"))))
    finally:
        dist.destroy_process_group()
""")


def reduced(agent, generation, rank, size):
    """Waits until that worker has completed an all_reduce, and returns its pid."""
    return int(agent.expect(rf"generation {generation}: rank {rank} of {size}, pid (\d+)\n")[1])


def cause(agent, generation):
    return agent.expect(rf"^rdzv: generation {generation} of job 'job' ended: (.*)\n", "stderr")[1]


def finish(processes, agents):
    (processes.folder / "finish").touch()
    return [agent.wait() for agent in agents] == [0] * len(agents)
