import sys

import pytest

from tests.support.programs import MPI_WORKER


@pytest.mark.parametrize("flags", [(), ("--mpi",)])
def test_three_ranks_allreduce(processes, flags):
    library = f"{sys.prefix}/lib"
    env = {"I_MPI_ROOT": sys.prefix, "LD_LIBRARY_PATH": library, "FI_PROVIDER_PATH": f"{library}/libfabric"}
    agent = processes.agent(*flags, "--nproc-per-node=3", worker=MPI_WORKER, env=env)
    assert sorted(agent.succeeds().splitlines()) == [f"[{rank}] rank {rank} of 3: the sum is 6" for rank in range(3)]
