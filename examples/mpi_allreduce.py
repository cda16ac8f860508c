"""MPI with no mpirun. With a server running, start this in three terminals."""

import rdzv
from rdzv.handoff import mpi

with rdzv.join("mpi", size=3) as group:
    world = mpi.init(group)
    print(f"rank {world.Get_rank()} of {world.Get_size()}: the sum is {world.allreduce(world.Get_rank() + 1)}")
